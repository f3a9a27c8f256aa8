"""Reads a run's files of JSON lines, whose end a crash may have spoilt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from umbel.errors import InputError
from umbel.files import RECORD, check_json_size, check_size, parse_json
from umbel.memory import check_memory, refusing_memory_errors
from umbel.units import MB

_COPIES = 3  # of a line, beside its pieces: joined, decoded and parsed
_KINDS = {"event": str, "message_type": str, "round": int}


class Line(NamedTuple):
    """One record."""

    number: int
    end: int | None
    """The offset at which another line could follow. None if this one lacks its line end."""
    record: dict[str, Any]


def read_lines(path: Path, *, stops_at_crash: bool = False) -> Iterator[Line]:
    """Each record. A last line that is cut short is left out, and any other spoilt one refused.

    With `stops_at_crash`, the records end at the first line that looks like a crash's work: a
    part of an object, or the zeros that a power cut leaves.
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
        yield Line(number, end if is_ended else None, record)


def split_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The number, the end's offset and the bytes of each line that is not blank."""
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
    """Each line with its end. One that never ends is refused once it passes a limit."""
    while chunk := file.readline(MB):
        pieces = [chunk]
        while len(pieces[-1]) == MB and not pieces[-1].endswith(b"\n"):
            check_size(len(pieces) * MB, RECORD, f"a line of {path}")
            check_memory(_COPIES * len(pieces) * MB, f"a line of {path}")
            pieces.append(file.readline(MB))
        yield from b"".join(pieces).splitlines(keepends=True)


def _fault_in(record: object) -> str | None:
    if not isinstance(record, dict):
        return "this is not an object"
    wrong = (key for key, kind in _KINDS.items() if not isinstance(record.get(key, kind()), kind))
    return next((f'"{key}" is {record[key]!r}' for key in wrong), None)
