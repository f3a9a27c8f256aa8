"""Reads a run's files of JSON lines, whose end a crash may have spoilt."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.files import RECORD, check_size, parse_json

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
        with path.open("rb") as file:
            chunks, end = iter(partial(file.readline, RECORD.most_bytes + 1), b""), 0
            lines = (line for chunk in chunks for line in chunk.splitlines(keepends=True))
            for number, text in enumerate(lines, start=1):
                check_size(len(text), RECORD, f"line {number} of {path}")
                end += len(text)
                if text.strip():
                    yield number, end, text
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _fault_in(record: object) -> str | None:
    if not isinstance(record, dict):
        return "this is not an object"
    wrong = (key for key, kind in _KINDS.items() if not isinstance(record.get(key, kind()), kind))
    return next((f'"{key}" is {record[key]!r}' for key in wrong), None)
