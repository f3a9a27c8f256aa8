"""Reads a run's files of JSON lines, whose end a crash may have spoilt."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.files import RECORD, check_size, parse_json

_KINDS = {"event": str, "message_type": str, "round": int}


class Line(NamedTuple):
    """One record, with the offset of its end."""

    number: int
    end: int
    record: dict[str, Any]


def read_lines(path: Path) -> Iterator[Line]:
    """Each record. Only the last line may be spoilt, and only by being cut short."""
    for number, end, text in _texts(path):
        try:
            yield Line(number, end, _record(text))
        except ValueError as error:
            if text.endswith(b"\n"):
                raise InputError(
                    f"{path}, line {number}: {error}; mend or delete the line"
                ) from None


def whole_lines(path: Path) -> Iterator[Line]:
    """Each record up to the first that is spoilt. More lines can be added after any of them."""
    with suppress(ValueError):
        for number, end, text in _texts(path):
            if text.endswith(b"\n"):
                yield Line(number, end, _record(text))


def _texts(path: Path) -> Iterator[tuple[int, int, bytes]]:
    try:
        with path.open("rb") as file:
            lines, end = iter(partial(file.readline, RECORD.most_bytes + 1), b""), 0
            for number, text in enumerate(lines, start=1):
                check_size(len(text), RECORD, f"line {number} of {path}")
                end += len(text)
                if text.strip():
                    yield number, end, text
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _record(text: bytes) -> dict[str, Any]:
    try:
        record = parse_json(text.decode("utf-8", "replace").removeprefix("\N{BYTE ORDER MARK}"))
    except ValueError:
        raise ValueError("this is not JSON") from None
    if not isinstance(record, dict):
        raise ValueError("this is not an object")
    for key, kind in _KINDS.items():
        if key in record and not isinstance(record[key], kind):
            raise ValueError(f'"{key}" is {record[key]!r}')
    return record
