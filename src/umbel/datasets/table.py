"""A table whose cells are parsed: its columns' names, and their values as numbers or as texts."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.datasets.cells import is_missing_mark, parse_both_ways
from umbel.datasets.dataset import BrokenRows, Dataset, TableColumn, TableSchema
from umbel.datasets.rows import CellGrid
from umbel.spelling import fold_case, suggest
from umbel.units import format_some

MAX_TYPO_SHARE = 0.05
"""If more of a column's cells are unreadable, the fault lies with the column, not with its rows."""
_FAILED_READING = re.compile(
    r"none|nil|unknown|missing|err(or)?|[-+]?inf(inity)?|n\.[ad]\.|\.|#[A-Z/0]+[!?]", re.IGNORECASE
)


class ParsedTable:
    """The cells of a table. Columns are given by their index, from 0.

    Attributes:
        columns: The name and the number of each column.
        is_empty, is_numeric: For each column, whether it has no value, or mostly numbers.
        is_missing: For each of `grid.texts`, whether it stands for a missing value.
        rough_values: For each of `grid.texts`, its number with either decimal mark, or NaN.
    """

    def __init__(self, grid: CellGrid) -> None:
        pairs = chain.from_iterable(map(parse_both_ways, grid.texts))
        self._both = np.fromiter(pairs, float).reshape(-1, 2)
        self.rough_values: Floats = np.fmin(*self._both.T)
        self.grid = grid = _without_total(grid, self.rough_values)
        self.is_missing = np.fromiter(map(is_missing_mark, grid.texts), bool)
        if "+" in grid.texts and "-" in grid.texts:  # two classes, so "-" is no missing value
            self.is_missing[grid.texts.index("-")] = False
        numbers = (~np.isnan(self.rough_values))[grid.codes].sum(axis=0)
        filled = len(grid.codes) - self.is_missing[grid.codes].sum(axis=0)
        self.is_empty, self.is_numeric = filled == 0, 2 * numbers > filled
        self._names = _column_names(grid, self.is_empty, self.rough_values[grid.codes[:, 0]])
        self.columns = [TableColumn(name, n) for n, name in enumerate(self._names, start=1)]

    def find(self, wanted: str, purpose: str) -> int:
        """Return the column that has this name, or this number from 1. `purpose` is a flag."""
        names = self._names
        if len(found := self.named(wanted)) > 1:
            raise ValueError(
                f'{len(found)} columns are named "{wanted}"; give {purpose} a column\'s number'
            )
        if found:
            return found[0]
        if wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        hint = f"it has no header, so give a number from 1 to {len(names)}"
        if any(names):
            hint = suggest(wanted, [name for name in names if name], "it has")
        raise ValueError(f'it has no column "{wanted}" for {purpose}; {hint}')

    def named(self, wanted: str) -> list[int]:
        """Return the columns with this name, or if there are none, with it in another case."""
        wanted, folded = wanted.strip(), fold_case(wanted.strip())
        exact = [index for index, name in enumerate(self._names) if name == wanted]
        return exact or [i for i, name in enumerate(self._names) if fold_case(name) == folded]

    def texts_in(self, column: int) -> dict[str, int]:
        """Count a column's cells that are neither numbers nor missing."""
        codes = self.grid.codes[:, column]
        codes = codes[np.isnan(self.rough_values[codes]) & ~self.is_missing[codes]]
        found, counts = np.unique(codes, return_counts=True)
        return {self.grid.texts[code]: int(n) for code, n in zip(found, counts, strict=True)}

    def gap_words(self, column: int) -> list[str]:
        """Return the words that stand for a failed reading in a column of numbers, such as ERR.

        A word that occurs only once may be a typo, so it counts only if it is a usual one.
        """
        return [
            text
            for text, count in self.texts_in(column).items()
            if is_missing_mark(text)
            or _FAILED_READING.fullmatch(text)
            or (count > 1 and not any(map(str.isdigit, text)))
        ]

    def dataset(
        self,
        numeric: Sequence[int],
        categorical: Sequence[int],
        label: int | None,
        *,
        is_label_numeric: bool,
        allows_gaps: bool,
        decimal: str | None,
        broken: BrokenRows,
    ) -> Dataset:
        """Return these columns' values. A row with a cell that cannot be read goes to `broken`."""
        grid, texts = self.grid, np.array(self.grid.texts, object)
        checked = [*numeric, label] if label is not None else list(numeric)
        parsed = checked if is_label_numeric else numeric
        values = _choose_decimal_mark(grid, self._both, parsed, decimal)
        is_bad = np.isnan(values)[grid.codes[:, checked]]
        remarks = list(grid.remarks)
        if label is not None and not is_label_numeric:
            is_bad[:, -1] = self.is_missing[grid.codes[:, label]]
        for place, column in enumerate(numeric):
            if allows_gaps and is_bad[:, place].any():
                codes, words = grid.codes[:, column], self.gap_words(column)
                is_bad[:, place] &= ~(self.is_missing[codes] | np.isin(texts[codes], words))
                if words:
                    listed = format_some([f'"{word[:40]}"' for word in words])
                    remarks.append(f"took {listed} for a gap in column {self.columns[column]}")
        self._report(is_bad, checked, label, broken)
        codes = grid.codes[is_good := ~is_bad.any(axis=1)]
        labels: NDArray[Any] = values if is_label_numeric else texts
        return Dataset(
            features=values[codes[:, numeric]],
            categories=texts[codes[:, categorical]] if categorical else None,
            labels=np.empty(0) if label is None else labels[codes[:, label]],
            lines=grid.lines[is_good],
            feature_names=tuple(self.columns[c].title for c in numeric) if grid.header else None,
            schema=TableSchema(
                numeric=tuple(self.columns[c] for c in numeric),
                categorical=tuple(self.columns[c] for c in categorical),
                label=None if label is None else self.columns[label],
                width=len(self.columns),
            ),
            remarks=tuple(remarks),
        )

    def _report(
        self,
        is_bad: NDArray[np.bool_],
        columns: Sequence[int],
        label: int | None,
        broken: BrokenRows,
    ) -> None:
        """Report each row's first bad cell. Skipping is advised only if it loses few rows."""
        grid, counts = self.grid, is_bad.sum(axis=0)
        for row in np.flatnonzero(is_bad.any(axis=1)):
            place = is_bad[row].argmax()
            column, advice = columns[place], None
            if counts[place] > max(MAX_TYPO_SHARE * len(is_bad), 1) and label is not None:
                other_way = (
                    "name another column with --label, or if they have no label, add "
                    "--skip-broken-rows"
                    if column == label
                    else "leave the column out with --drop"
                )
                advice = f"{counts[place]:,} rows are like that, so mend them, or {other_way}"
            cell = grid.texts[grid.codes[row, column]]
            fault = "no value" if is_missing_mark(cell) else f'"{cell[:40]}", which is no number,'
            broken.add(
                int(grid.lines[row]), f"has {fault} in column {self.columns[column]}", advice
            )


def _without_total(grid: CellGrid, values: Floats) -> CellGrid:
    """Leave out a last row that adds up the others, whatever it is called."""
    if len(grid.codes) < 4 or not np.isnan(last := values[grid.codes[-1]]).any():
        return grid
    is_filled = ~np.isnan(last)
    above = values[grid.codes[:-1, is_filled]]
    is_sum = np.isclose(above.sum(axis=0), last[is_filled], rtol=1e-6)
    if not is_sum.all() or not (np.count_nonzero(above, axis=0) > 2).any():
        return grid
    remark = f"skipped line {grid.lines[-1]}, which holds the totals"
    return grid._replace(
        codes=grid.codes[:-1], lines=grid.lines[:-1], remarks=[*grid.remarks, remark]
    )


def _column_names(grid: CellGrid, is_empty: NDArray[np.bool_], first_values: Floats) -> list[str]:
    """The name of each column, or "" for none.

    A header that is one name short belongs to unnamed row ids, as R writes them, or to an empty
    last column.
    """
    if grid.header is None:
        return [""] * len(is_empty)
    has_ids = _is_distinct(grid.codes[:, 0]) and not (first_values % 1 > 0).any()
    if len(grid.header) == len(is_empty):
        has_ids &= not grid.header[0] and all(grid.header[1:])
        return ["row id", *grid.header[1:]] if has_ids else grid.header
    if is_empty[-1]:
        return [*grid.header, ""]
    if has_ids:
        return ["row id", *grid.header]
    raise ValueError(
        f"line {grid.lines[0]} has {len(is_empty)} values under {len(grid.header)} names, and its "
        "first is no row id; name every column"
    )


def _is_distinct(values: NDArray[Any]) -> bool:
    return len(np.unique(values)) == len(values)


def _choose_decimal_mark(
    grid: CellGrid, both: Floats, columns: Sequence[int], decimal: str | None
) -> Floats:
    """The number in each distinct cell, from `both`: its values with a point and with a comma.

    The mark in 1,234 is for decimals if the file's other numbers all have that mark. It is for
    thousands only if most of its own column shows the other, since one typo must not decide that.
    """
    if decimal:
        return both[:, ".,".index(decimal)]
    point, comma = both.T
    is_ambiguous = abs(point - comma) > 0
    shows = np.column_stack(
        [np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)]
    )
    is_used = np.zeros(len(both), bool)
    is_used[grid.codes[:, columns]] = True
    has_point, has_comma = (bool(shown.any()) for shown in shows[is_used].T)
    is_clear = has_point != has_comma or not (has_point or grid.separator == ";")
    values: Floats = np.where(is_ambiguous, both[:, int(has_comma)], np.fmin(point, comma))
    is_thousands = abs(values) > np.fmin(abs(point), abs(comma))
    for column in columns if (is_ambiguous & is_used).any() else ():
        codes = grid.codes[:, column]
        is_backed = shows[codes, int(has_comma)].sum() >= is_thousands[codes].sum()
        refused = is_thousands[codes] & ~is_backed if is_clear else is_ambiguous[codes]
        if refused.any():
            row = refused.argmax()
            raise ValueError(
                f'line {grid.lines[row]} has "{grid.texts[grid.codes[row, column]]}", whose mark '
                'could be for thousands or for decimals; add --decimal "." or --decimal ","'
            )
    return values
