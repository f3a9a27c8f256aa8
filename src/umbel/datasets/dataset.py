"""Examples with their labels, as a reader returns them."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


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
    remarks: tuple[str, ...] = ()
    """What was left out or assumed, for the user to hear."""


class BrokenRows:
    """Refuses the first row that cannot be used, or collects all if they are to be skipped."""

    def __init__(self, *, skip: bool) -> None:
        self._skip = skip
        self.causes: dict[int, str] = {}

    def add(self, line: int, cause: str) -> None:
        """Note what is wrong with a line."""
        if not self._skip:
            raise ValueError(f"line {line} {cause}; mend it, or add --skip-broken-rows")
        self.causes.setdefault(line, cause)
