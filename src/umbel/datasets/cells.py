"""What the text of one cell means."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GAPS = {"", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null"}
_TRUTHS = {"true": 1.0, "false": 0.0}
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
# Most cells of a large file: a point that cannot mark thousands.
_PLAIN = re.compile(r"-?(\d+\.(\d{1,2}|\d{4,})|0\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


def is_gap(cell: str) -> bool:
    """Whether it says that the value is missing."""
    return cell.lower() in _GAPS


@lru_cache(4096)
def is_number(cell: str) -> bool:
    """Whether it is one with either decimal mark."""
    return not all(map(math.isnan, readings(cell)))


def readings(cell: str) -> tuple[float, float]:
    """Its value if a point marks decimals, and if a comma does. NaN where it has none."""
    if len(cell) < 100 and _PLAIN.fullmatch(cell):
        return float(cell), math.nan
    return _number(cell, "."), _number(cell, ",")


def _number(cell: str, mark: str) -> float:
    match = _NUMBERS[mark].fullmatch(cell.translate(_MINUS))
    if not match:
        return _TRUTHS.get(cell.lower(), math.nan)
    whole = re.sub(r"\D", "", match["whole"])
    if match["power"] and whole != match["whole"]:
        return math.nan
    value = float(f"{match['sign']}0{whole}.{match['part'] or 0}{match['power'] or ''}")
    return value / (100 if match["percent"] else 1) if math.isfinite(value) else math.nan


def as_labels(texts: Sequence[str], codes: NDArray[Any]) -> NDArray[Any]:
    """The text that each code stands for, or its number if all that are used are numbers."""
    numbers = np.array([_number(text, ".") for text in texts])[codes]
    labels: NDArray[Any] = np.array(texts, object)[codes] if np.isnan(numbers).any() else numbers
    return labels
