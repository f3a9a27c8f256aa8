"""Checks the paths that users give, reads their files within a size limit, and writes new files.

docs/formats.md lists the limits. `umbel.formats` parses TOML and JSON.
"""

import io
import os
import stat
from pathlib import Path
from typing import NamedTuple

from umbel.errors import InputError
from umbel.memory import check_memory, refusing_memory_errors
from umbel.units import MB, format_bytes

File = str | os.PathLike[str]


class FileLimit(NamedTuple):
    """The largest file of one kind that Umbel reads, and what to advise for a larger one."""

    kind: str
    max_bytes: int
    advice: str = "check that it is the right file"
    max_items: int | None = None
    """For TOML and JSON: the limit on the number of values, lists and tables together."""


SETTINGS = FileLimit("a file of settings", 20 * MB, max_items=1_000_000)
CREDENTIAL = FileLimit("a certificate, a key or a roster", 20 * MB)
FLEET = FileLimit("a fleet file", 250 * MB)
MATRIX = FileLimit("a latency matrix", 500 * MB)
TRACE = FileLimit("a trace", 500 * MB, "give a part of it")
PINGS = FileLimit("the output of ping", 500 * MB, "give a part of it")
EXAMPLES = FileLimit("a file of examples", 4000 * MB, "load it in Python, and use umbel.estimators")
NETWORK = FileLimit("a model", 200 * MB, "use a smaller network")
PLAN = FileLimit("a plan", 500 * MB, max_items=10_000_000)
LINEAR_MODEL = FileLimit("a linear model", 500 * MB, "use fewer features", max_items=10_000_000)
RECORD = FileLimit("a record of a run", 1000 * MB)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_COPIES_WHILE_DECODING = 3  # how many copies of a file's content are in memory at the peak
_MAX_DEVICE_BYTES = MB  # a terminal gives less than this, and /dev/zero never ends


def user_path(given: object, name: str) -> Path:
    """Check the path that was given for the flag or key `name`, and expand `~` in it.

    The path need not exist, but `exists()` and `is_file()` on the result will not raise.
    """
    if not isinstance(given, str | os.PathLike) or not isinstance(text := os.fspath(given), str):
        raise InputError(f"{name} is {given!r}; give a path")
    try:
        # `Path.expanduser` raises for a name such as "~$data.csv", which is no user's home.
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"cannot use {text} for {name}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{name} is {text!r}; no path can hold those characters") from None
    return path


def check_size(size_bytes: int, limit: FileLimit, owner: object) -> None:
    """Refuse a size that is over the limit. `owner` names what has that size in the error."""
    if size_bytes > limit.max_bytes:
        raise InputError(
            f"{owner} is over {format_bytes(limit.max_bytes)}, the most for {limit.kind}; "
            + limit.advice
        )


def read_bytes(file: Path, limit: FileLimit) -> bytes:
    """Read a file or a pipe. A file that is too large is refused before any of it is read."""
    try:
        with file.open("rb") as stream, refusing_memory_errors(file):
            status = os.fstat(stream.fileno())
            check_size(status.st_size, limit, file)
            check_memory(_COPIES_WHILE_DECODING * status.st_size, file)
            content = io.BytesIO()
            while chunk := stream.read(MB):
                content.write(chunk)
                if (size_bytes := content.tell()) > status.st_size:  # a pipe states no size
                    if stat.S_ISCHR(status.st_mode) and size_bytes > _MAX_DEVICE_BYTES:
                        raise InputError(f"{file} is a device; give a file or a pipe")
                    check_size(size_bytes, limit, file)
                    check_memory((_COPIES_WHILE_DECODING - 1) * size_bytes, file)
            return content.getvalue()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def read_text(file: Path, limit: FileLimit) -> str:
    """Read text as an editor, a spreadsheet or a shell saves it, and end every line with LF."""
    from charset_normalizer import from_bytes

    with refusing_memory_errors(file):
        # With an empty sample, the library takes the first encoding that decodes the whole file.
        # Its scoring of samples is made for prose, and would take short UTF-8 for cp1252.
        match = from_bytes(
            read_bytes(file, limit),
            cp_isolation=_ENCODINGS,
            steps=1,
            chunk_size=0,
            preemptive_behaviour=False,
        ).best()
        if match is None or "\0" in (text := str(match)):
            raise InputError(f"{file} is not text; save it as plain text or CSV, in UTF-8")
        del match  # it holds the file's bytes
        # Some DOS and Windows programs end a file with Ctrl-Z.
        return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def check_new(file: File, flag: str, suffix: str) -> None:
    """Check an output path before the work begins, so that `write_new` will not refuse it.

    The suffix is checked because the command that later reads the file depends on it.
    """
    path = user_path(file, flag)
    if path.suffix.lower() != suffix:
        raise InputError(f"{flag} is {file}; give a name that ends in {suffix}")
    if os.path.lexists(path):
        raise InputError(f"{file} exists already; give {flag} a new name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {file}: {path.parent} is no folder that can be written")


def write_new(file: File, text: str, flag: str = "--out") -> None:
    """Write a file that does not exist yet. If the write fails, no file is left."""
    path = user_path(file, flag)
    try:
        stream = path.open("x", encoding="utf-8", errors="backslashreplace")
        try:
            with stream:
                stream.write(text)
        except BaseException:
            path.unlink()  # a partial file would block the next try
            raise
    except FileExistsError:
        raise InputError(f"{file} exists already; give {flag} a new name") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
