"""Examples with their labels, as a reader returns them."""

from bisect import insort
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from umbel.units import format_count

_MAX_LISTED = 3
_ADVICE = "mend it, or add --skip-broken-rows"


class TableColumn(NamedTuple):
    """A column as its file has it."""

    name: str
    """Empty if the file gives it none."""
    number: int
    """Its place in the file, from 1."""

    @property
    def title(self) -> str:
        """Its name, or else its number."""
        return self.name or str(self.number)

    def __str__(self) -> str:
        return f'"{self.name}"' if self.name else str(self.number)


class TableSchema(NamedTuple):
    """Which of a table's columns hold what."""

    numeric: tuple[TableColumn, ...]
    categorical: tuple[TableColumn, ...]
    label: TableColumn | None
    width: int
    """How many columns the table has, including those that are left out."""

    @property
    def has_header(self) -> bool:
        """Whether the file names its columns."""
        return any(column.name for column in (*self.numeric, *self.categorical))


@dataclass(frozen=True, slots=True, kw_only=True)
class Dataset:
    """Features and labels, with one example in each row."""

    features: Any
    """A float64 array, or a SciPy CSR matrix. In a table that may have gaps, those are NaN."""
    categories: NDArray[Any] | None = None
    """The texts in a table's categorical columns, or None if it has no such column."""
    labels: NDArray[Any]
    """Floats if all of them are numbers, and else texts. Empty if a table has no labels."""
    lines: NDArray[Any]
    """The line number of each example in its file."""
    feature_names: tuple[str, ...] | None
    """None if the file does not name its columns."""
    schema: TableSchema | None = None
    """None for LIBSVM."""
    is_from_one: bool = False
    """Whether the file is LIBSVM with no index 0, so that its indices were counted from 1."""
    remarks: tuple[str, ...] = ()
    """Notes for the user on what was left out or assumed."""

    def take(self, rows: NDArray[Any]) -> Self:
        """Return some of the examples."""
        return replace(
            self,
            features=self.features[rows],
            categories=None if self.categories is None else self.categories[rows],
            labels=self.labels[rows],
            lines=self.lines[rows],
        )


class BrokenRows:
    """Handles unusable rows: refuses the first one, or with `skip`, counts them all."""

    def __init__(self, *, skip: bool) -> None:
        self._skip = skip
        self._first: list[tuple[int, str]] = []
        self.count = 0

    def add(self, line: int, cause: str, advice: str | None = None) -> None:
        """Report what is wrong with a line. The caller reports each line at most once."""
        if not self._skip:
            raise ValueError(f"line {line} {cause}; {advice or _ADVICE}")
        self.count += 1
        insort(self._first, (line, cause))
        del self._first[_MAX_LISTED:]

    def remark(self) -> str:
        """A note on how many rows were skipped, with the causes for the first few."""
        causes = ", ".join(f"line {line} {cause}" for line, cause in self._first)
        more = f" and {self.count - _MAX_LISTED:,} more" if self.count > _MAX_LISTED else ""
        return f"skipped {format_count(self.count, 'broken row')}: {causes}{more}"
