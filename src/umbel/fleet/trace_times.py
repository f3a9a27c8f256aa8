"""Parses the times of a trace: seconds, times with units, or dates, as people save them."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.datasets.cells import is_number, parse_both_ways

UNITS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86400}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "ms": "ms msec millis milliseconds",
        "s": "s sec secs second seconds",
        "min": "min mins minute minutes",
        "h": "h hr hrs hour hours",
        "d": "d day days",
    }.items()
    for word in words.split()
}

_MIN_UNIX_SECONDS = 1e9  # in 2001
_DAY_NUMBERS = 36_526, 73_050  # the years 2000 to 2099 in a spreadsheet
_QUANTITY = re.compile(rf"(.{{1,40}}?)\s?({'|'.join(UNIT_WORDS)})?", re.IGNORECASE)
_CLOCK = re.compile(r"(\d{1,5}):([0-5]\d)(?::([0-5]\d(?:[.,]\d{1,9})?))?(?:\s?([ap])m)?", re.I)
_DATE = re.compile(r"(\d{1,4}([-/.])\d{1,2}\2\d{1,4})(?:,?[ T]\s*(.{1,40}))?")
_DAY_FIRST, _MONTH_FIRST = (
    ("%Y-%m-%d", "%d-%m-%Y", "%d-%m-%y"),
    ("%Y-%m-%d", "%m-%d-%Y", "%m-%d-%y"),
)


class CellError(ValueError):
    """The cell at `index` cannot be read. The message is the rest of a sentence about it."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class TraceTimes(NamedTuple):
    """Times in seconds: since 1970 if they are dates, and else since the simulation's start."""

    seconds: Floats
    are_dates: bool


def is_time(cell: str) -> bool:
    """Whether a cell looks like a time in any of the forms."""
    quantity = _QUANTITY.fullmatch(cell)
    is_quantity = quantity and not cell[0].isalpha() and is_number(quantity[1])
    return bool(is_quantity or _CLOCK.fullmatch(cell) or _DATE.fullmatch(cell))


def parse_times(cells: Sequence[str], unit: str | None, zone: tzinfo, separator: str) -> TraceTimes:
    """Parse all times of a file, which must be in one style. `unit` is that of a bare number."""
    if _DATE.fullmatch(cells[0]):
        orders = [_DAY_FIRST] if "." in cells[0][:3] else [_DAY_FIRST, _MONTH_FIRST]
        readers = [partial(_date_seconds, order, zone) for order in orders]
        fix = "write dates as in 2025-01-31 18:00"
        return TraceTimes(_read_one_way(cells, readers, fix), are_dates=True)
    # Where semicolons separate the columns, a point may separate thousands.
    marks = ".," if separator == ";" or any("," in cell for cell in cells) else "."
    readers = [partial(_seconds, mark, UNITS[unit or "s"]) for mark in marks]
    fix = "write times as in 5400, 1.5h, 1:30 or 2025-01-31 18:00, with no mark for thousands"
    seconds = _read_one_way(cells, readers, fix)
    if not unit and _look_like_day_numbers(seconds):
        cause = "could be a spreadsheet's number for a date"
        raise CellError(0, f'{cause}; save it as a date, or give the trace unit = "s"')
    is_unix = seconds.max() >= _MIN_UNIX_SECONDS and not seconds[seconds < _MIN_UNIX_SECONDS].any()
    return TraceTimes(seconds, is_unix)


def _look_like_day_numbers(times: Floats) -> bool:
    first, last = times.min(), times.max()
    return bool(
        _DAY_NUMBERS[0] < first < _DAY_NUMBERS[1] and last - first < 1000 and (times % 1).any()
    )


def _read_one_way(
    cells: Sequence[str], readers: Sequence[Callable[[str], float]], fix: str
) -> Floats:
    """Read the cells in each way. Those ways that can read all of them must agree."""
    readings = [np.fromiter(map(read, cells), float, len(cells)) for read in readers]
    whole = [reading for reading in readings if (reading >= 0).all()]
    if not whole:
        index = max(int(np.argmin(reading >= 0)) for reading in readings)
        raise CellError(index, f"is not a time like the others; {fix}")
    if (differs := whole[0] != whole[-1]).any():
        raise CellError(int(differs.argmax()), f"can be read in two ways; {fix}")
    return whole[0]


def _seconds(mark: str, unit_seconds: float, cell: str) -> float:
    if cell.isdecimal() and len(cell) < 20:
        return float(cell) * unit_seconds
    if ":" in cell:
        return _clock_seconds(cell)
    if not (match := _QUANTITY.fullmatch(cell)) or cell[0].isalpha() or "%" in cell:
        return math.nan
    factor = UNITS[UNIT_WORDS[match[2].lower()]] if match[2] else unit_seconds
    return parse_both_ways(match[1])[mark == ","] * factor


def _clock_seconds(text: str) -> float:
    """Read hours and minutes, as in `26:30`, `8:05:30` or `8:05 PM`."""
    if not (match := _CLOCK.fullmatch(text)) or (match[4] and int(match[1]) > 12):
        return math.nan
    hours = int(match[1]) % 12 + 12 * (match[4].lower() == "p") if match[4] else int(match[1])
    return hours * 3600 + int(match[2]) * 60 + float((match[3] or "0").replace(",", "."))


def _date_seconds(formats: tuple[str, ...], zone: tzinfo, cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell.replace(" UTC", "Z")) if "-" in cell[4:5] else None
    except ValueError:
        moment = None
    if not moment:
        if not (match := _DATE.fullmatch(cell)):
            return math.nan
        day, seconds = _day(match[1], formats), _clock_seconds(match[3] or "0:00")
        if not day or not seconds <= UNITS["d"]:
            return math.nan
        moment = datetime.combine(day, time()) + timedelta(seconds=seconds)
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()


@lru_cache(4096)
def _day(text: str, formats: tuple[str, ...]) -> date | None:
    for form in formats:
        with suppress(ValueError):
            day = datetime.strptime(re.sub(r"[/.]", "-", text), form).date()
            return day if day < date.max else None
    return None
