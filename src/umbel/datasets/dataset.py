"""Examples with their labels, as a reader returns them."""

from bisect import insort
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from umbel.units import format_count

_MAX_LISTED = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Dataset:
    """One example a row."""

    features: Any
    """A float64 array, or a SciPy CSR matrix."""
    labels: NDArray[Any]
    """Floats if all of them are numbers, and else texts."""
    lines: NDArray[Any]
    """The line of the file that each example stands on."""
    feature_names: tuple[str, ...] | None
    """None if the file does not name its columns."""
    is_from_one: bool = False
    """Whether it is LIBSVM with no index 0, whose indices were therefore taken to count from 1."""
    remarks: tuple[str, ...] = ()
    """What was left out or assumed, for the user to hear."""


class BrokenRows:
    """Refuses the first row that cannot be used, or counts all if they are to be skipped."""

    def __init__(self, *, skip: bool) -> None:
        self._skip = skip
        self._first: list[tuple[int, str]] = []
        self.count = 0

    def add(self, line: int, cause: str) -> None:
        """Note what is wrong with a line. Each line is added once at most."""
        if not self._skip:
            raise ValueError(f"line {line} {cause}; mend it, or add --skip-broken-rows")
        self.count += 1
        insort(self._first, (line, cause))
        del self._first[_MAX_LISTED:]

    def remark(self) -> str:
        """How many were skipped, and why the first few were."""
        causes = ", ".join(f"line {line} {cause}" for line, cause in self._first)
        more = f" and {self.count - _MAX_LISTED:,} more" if self.count > _MAX_LISTED else ""
        return f"skipped {format_count(self.count, 'broken row')}: {causes}{more}"
