"""Parses one cell of a latency matrix: a round trip, or a mark for a missing one."""

import math
import re

UNITS = {"ms": 1e-3, "s": 1.0}

_MISSING_MARKS = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "-1", "-1.0", "?", "*", "x"}
_MISSING_MARKS |= {"n/a", "#n/a", "na", "nan", "none", "null", "inf", "timeout"}
_NUMBER = re.compile(r"(?P<number>\+?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d{1,3})?)\s*(?P<unit>m?s)?")
_PLAIN = re.compile(r"[0-9]{1,20}+(?:[.,][0-9]*+)?")  # most cells of a large table
_GROUPED = re.compile(
    r"^([1-9]\d{0,2})(?:,(?=\d{3}\.\d)|\.(?=\d{3},\d)|['\u2019\u00a0\u202f](?=\d{3}(?!\d)))"
)


def is_value(cell: str) -> bool:
    """Whether the cell is a number, or marks a missing one."""
    return cell.lower() in _MISSING_MARKS or is_number(cell)


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with or without a unit."""
    return not cell[:1].isalpha() and bool(_match_number(cell))


def _match_number(cell: str) -> re.Match[str] | None:
    """Match a number. A thousands separator is dropped where it cannot be a decimal mark."""
    text = cell.lower()
    return _NUMBER.fullmatch(text) or _NUMBER.fullmatch(_GROUPED.sub(r"\1", text))


def parse_cell(cell: str, line: int) -> tuple[float, float]:
    """A cell's number, and its unit in seconds. Either is NaN if the cell does not give it."""
    if _PLAIN.fullmatch(cell):
        return float(cell.replace(",", ".")), math.nan
    if cell.lower() in _MISSING_MARKS:
        return math.nan, math.nan
    match = _match_number(cell)
    if not match or (number := float(match["number"].replace(",", "."))) == math.inf:
        raise ValueError(
            f'line {line}: "{cell[:40]}" is not a latency; give a number from 0 up, '
            'or "-" for a pair that was not measured'
        )
    return number, UNITS.get(match["unit"], math.nan)
