"""Content-addressed storage: documents in files that are named by their SHA-256."""

import hashlib
import io
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

from umbel.runs.disk import PARTIAL_SUFFIX, write_atomically, writing

_SUFFIX = ".blob"


class Document(NamedTuple):
    """A JSON value, `tree`, with the binary `parts` that it refers to by their index."""

    tree: Any
    parts: Sequence[bytes] = ()

    def serialise(self) -> list[bytes]:
        """The stored form: one line of JSON with the tree and the parts' sizes, then the parts."""
        head = {"sizes": [len(part) for part in self.parts], "tree": self.tree}
        return [json.dumps(head, separators=(",", ":")).encode() + b"\n", *self.parts]

    def sha256(self) -> str:
        """The hash of the stored form."""
        return _sha256(self.serialise())

    def write(self, path: Path) -> int:
        """Write the stored form to a temporary file, without syncing. Returns the file's size."""
        with writing(path), path.open("wb") as file:
            file.writelines(self.serialise())
            return file.tell()

    @classmethod
    def read(cls, file: BinaryIO, max_json_bytes: int = -1) -> Self:
        """Read a document in its stored form."""
        head = json.loads(file.readline(max_json_bytes))
        sizes, start = head["sizes"], file.tell()
        # A read allocates what it is asked for, and a reply's sizes are a client's claim.
        if min(sizes, default=0) < 0 or sum(sizes) > file.seek(0, io.SEEK_END) - start:
            raise ValueError("a document's parts do not fit in its file")
        file.seek(start)
        return cls(head["tree"], [file.read(size) for size in sizes])


def _sha256(parts: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def sha256_of(file: BinaryIO) -> str:
    """Hash the whole of an open file, and seek back to its start."""
    file.seek(0)
    digest = hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256")
    file.seek(0)
    return digest.hexdigest()


class Blobs:
    """A folder of blobs. A blob's name is the SHA-256 of its content."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def path(self, name: str) -> Path:
        """The path of a blob's file."""
        return self._directory / f"{name}{_SUFFIX}"

    def put(self, document: Document) -> str:
        """Store a document, and return its name."""
        return self.put_bytes(document.serialise())

    def put_bytes(self, parts: Sequence[bytes]) -> str:
        """Store any bytes, and return their name."""
        name = _sha256(parts)
        write_atomically(self.path(name), parts)
        return name

    def get(self, name: str) -> Document:
        """Load a document. The caller has checked it with `is_intact`."""
        with self.path(name).open("rb") as file:
            return Document.read(file)

    def tree_of(self, name: str) -> Any:
        """Load a document's tree, without its parts."""
        with self.path(name).open("rb") as file:
            return json.loads(file.readline())["tree"]

    def is_intact(self, name: str) -> bool:
        """Whether a blob exists, and its content has the hash in its name."""
        try:
            with self.path(name).open("rb") as file:
                return sha256_of(file) == name
        except FileNotFoundError:
            return False

    def keep_only(self, names: Collection[str]) -> None:
        """Delete all other blobs, and the partial files of interrupted writes."""
        for path in self._directory.iterdir():
            if path.suffix == PARTIAL_SUFFIX or (path.suffix == _SUFFIX and path.stem not in names):
                path.unlink()
