"""Examples with their labels, as a reader returns them."""

from bisect import insort
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from umbel.units import format_count

_MAX_LISTED = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Dataset:
    """Features and labels, with one example in each row."""

    features: Any
    """A float64 array, or a SciPy CSR matrix."""
    labels: NDArray[Any]
    """Floats if all of them are numbers, and else texts."""
    lines: NDArray[Any]
    """The line number of each example in its file."""
    feature_names: tuple[str, ...] | None
    """None if the file does not name its columns."""
    is_from_one: bool = False
    """Whether the file is LIBSVM with no index 0, so that its indices were counted from 1."""
    remarks: tuple[str, ...] = ()
    """Notes for the user on what was left out or assumed."""


class BrokenRows:
    """Handles unusable rows: refuses the first one, or with `skip`, counts them all."""

    def __init__(self, *, skip: bool) -> None:
        self._skip = skip
        self._first: list[tuple[int, str]] = []
        self.count = 0

    def add(self, line: int, cause: str) -> None:
        """Report what is wrong with a line. The caller reports each line at most once."""
        if not self._skip:
            raise ValueError(f"line {line} {cause}; mend it, or add --skip-broken-rows")
        self.count += 1
        insort(self._first, (line, cause))
        del self._first[_MAX_LISTED:]

    def remark(self) -> str:
        """A note on how many rows were skipped, with the causes for the first few."""
        causes = ", ".join(f"line {line} {cause}" for line, cause in self._first)
        more = f" and {self.count - _MAX_LISTED:,} more" if self.count > _MAX_LISTED else ""
        return f"skipped {format_count(self.count, 'broken row')}: {causes}{more}"
