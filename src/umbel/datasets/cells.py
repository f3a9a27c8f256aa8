"""Parses one cell of a dataset: a number with either decimal mark, or a missing value."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MISSING_MARKS = {
    "",
    "?",
    "-",
    "--",
    "\N{EN DASH}",
    "\N{EM DASH}",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_MINUS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SPACE = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[+-]?)(?=\{mark}?\d)(?P<whole>\d*|[1-9]\d{{0,2}}([{other}{_SPACE}]\d{{3}})+)"
        rf"(\{mark}(?P<part>\d*))?(?P<power>[eE][+-]?\d+)?(?P<percent>\s?%)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
# The fast path, for most cells of a large file: a point that cannot be a thousands separator.
_PLAIN = re.compile(r"-?(\d+\.(\d{1,2}|\d{4,})|0\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


def is_missing_mark(cell: str) -> bool:
    """Whether the cell stands for a missing value."""
    return cell.lower() in _MISSING_MARKS


def fold_spelling(text: str) -> str:
    """Normalise a category, so that its case, its Unicode form and a final stop do not matter."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


@lru_cache(4096)
def is_number(cell: str) -> bool:
    """Whether the cell is a number, with a decimal point or a decimal comma."""
    return not all(map(math.isnan, parse_both_ways(cell)))


def parse_both_ways(cell: str) -> tuple[float, float]:
    """The cell's value with a decimal point, and with a decimal comma. NaN if it is no number."""
    if len(cell) < 100 and _PLAIN.fullmatch(cell):
        return float(cell), math.nan
    return _number(cell, "."), _number(cell, ",")


def _number(cell: str, mark: str) -> float:
    match = _NUMBERS[mark].fullmatch(cell.translate(_MINUS))
    if not match:
        return _BOOLEANS.get(cell.lower(), math.nan)
    whole = re.sub(r"\D", "", match["whole"])
    if match["power"] and whole != match["whole"]:
        return math.nan
    value = float(f"{match['sign']}0{whole}.{match['part'] or 0}{match['power'] or ''}")
    return value / (100 if match["percent"] else 1) if math.isfinite(value) else math.nan


def as_labels(texts: Sequence[str], codes: NDArray[Any]) -> NDArray[Any]:
    """Look up each code in `texts`. The labels are floats if all of those used are numbers."""
    numbers = np.array([_number(text, ".") for text in texts])[codes]
    labels: NDArray[Any] = np.array(texts, object)[codes] if np.isnan(numbers).any() else numbers
    return labels
