"""Reads a run's JSON Lines files, whose last lines a crash may have damaged."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from umbel.errors import InputError
from umbel.files import RECORD, check_size
from umbel.formats import check_json_size, parse_json
from umbel.memory import check_memory, refusing_memory_errors
from umbel.units import MB

_COPIES_OF_A_LINE = 3  # in memory beside its chunks: joined, decoded and parsed
_FIELD_TYPES = {"event": str, "message_type": str, "round": int}


class JsonLine(NamedTuple):
    """One record, and where it stands in its file."""

    number: int
    end: int | None
    """The byte offset just after the line, or None if the line has no line end."""
    record: dict[str, Any]


def read_lines(path: Path, *, stops_at_crash: bool = False) -> Iterator[JsonLine]:
    """Read each record. A truncated last line is skipped, and any other damaged line is refused.

    With `stops_at_crash`, reading ends quietly at the first line that a crash could have left:
    the start of an object, or the zeros that follow a power cut.
    """
    for number, end, text in split_lines(path):
        is_ended = text.endswith((b"\n", b"\r"))
        try:
            record = parse_json(text.decode("utf-8", "replace").removeprefix("\ufeff"))
        except ValueError:
            if not is_ended or (stops_at_crash and text.startswith((b"{", b"\0"))):
                return
            fault: str | None = "this is not JSON"
        else:
            fault = _fault_in(record)
        if fault:
            raise InputError(f"{path}, line {number}: {fault}; mend or delete the line")
        yield JsonLine(number, end if is_ended else None, record)


def split_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Yield (line number, end offset, bytes) for each non-blank line. A missing file has none."""
    try:
        with path.open("rb") as file, refusing_memory_errors(path):
            end = 0
            for number, text in enumerate(_lines(file, path), start=1):
                end += len(text)
                if not text.isspace():
                    if len(text) > MB:
                        check_json_size(text, RECORD, f"line {number} of {path}")
                    yield number, end, text
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _lines(file: BinaryIO, path: Path) -> Iterator[bytes]:
    """Yield each line with its line end. An endless line is refused once it passes a limit."""
    while chunk := file.readline(MB):
        pieces = [chunk]
        while len(pieces[-1]) == MB and not pieces[-1].endswith(b"\n"):
            check_size(len(pieces) * MB, RECORD, f"a line of {path}")
            check_memory(_COPIES_OF_A_LINE * len(pieces) * MB, f"a line of {path}")
            pieces.append(file.readline(MB))
        yield from b"".join(pieces).splitlines(keepends=True)


def _fault_in(record: object) -> str | None:
    if not isinstance(record, dict):
        return "this is not an object"
    for key, expected in _FIELD_TYPES.items():
        if key in record and not isinstance(record[key], expected):
            return f'"{key}" is {reprlib.repr(record[key])}'
    return None
