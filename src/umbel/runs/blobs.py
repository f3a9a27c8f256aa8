"""Documents in files that are named by their SHA-256."""

import hashlib
import io
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

from umbel.runs.disk import PARTIAL_SUFFIX, write_whole, writing

_SUFFIX = ".blob"


class Document(NamedTuple):
    """A tree of JSON, and the runs of bytes that it refers to by their index."""

    tree: Any
    parts: Sequence[bytes] = ()

    def serialise(self) -> list[bytes]:
        """One line of JSON, with the tree and the parts' sizes, and then the parts."""
        head = {"sizes": [len(part) for part in self.parts], "tree": self.tree}
        return [json.dumps(head, separators=(",", ":")).encode() + b"\n", *self.parts]

    def sha256(self) -> str:
        """The hash of what `serialise` gives."""
        return _sha256(self.serialise())

    def write(self, path: Path) -> int:
        """Write a file that is only on its way, and so is not synced. Returns its size."""
        with writing(path), path.open("wb") as file:
            file.writelines(self.serialise())
            return file.tell()

    @classmethod
    def read(cls, file: BinaryIO, max_json_bytes: int = -1) -> Self:
        """Read what `serialise` gave."""
        head = json.loads(file.readline(max_json_bytes))
        return cls(head["tree"], [file.read(size) for size in head["sizes"]])


def _sha256(parts: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def sha256_of(file: BinaryIO) -> str:
    """The hash of all of an open file, which is left at its start."""
    file.seek(0)
    digest = hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256")
    file.seek(0)
    return digest.hexdigest()


class Blobs:
    """A folder of them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def path(self, name: str) -> Path:
        """Where a blob is."""
        return self._directory / f"{name}{_SUFFIX}"

    def put(self, document: Document) -> str:
        """Store a document, and return its name."""
        return self.put_bytes(document.serialise())

    def put_bytes(self, parts: Sequence[bytes]) -> str:
        """Store any bytes, and return their name."""
        name = _sha256(parts)
        write_whole(self.path(name), parts)
        return name

    def get(self, name: str) -> Document:
        """Load a document that `is_intact` has passed."""
        with self.path(name).open("rb") as file:
            return Document.read(file)

    def is_intact(self, name: str) -> bool:
        """Whether a blob is there, with the bytes that its name promises."""
        try:
            with self.path(name).open("rb") as file:
                return sha256_of(file) == name
        except FileNotFoundError:
            return False

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the other blobs, and what a write that was cut short has left."""
        for path in self._directory.iterdir():
            if path.suffix == PARTIAL_SUFFIX or (path.suffix == _SUFFIX and path.stem not in names):
                path.unlink()
