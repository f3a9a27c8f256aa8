"""Decides what each column of a table is: a feature, the label, or neither."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.datasets.cells import is_missing_mark, parse_both_ways
from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.datasets.rows import CellGrid, split_table
from umbel.spelling import fold_case, suggest

_ID = re.compile(
    r"#|(s\.? ?)?(?-i:[Nn]o)\.?|nr\.?|idx|index|row|unnamed: ?0|(?-i:.*[a-z]I[dD])"
    r"|(.*[ _.-]|user|customer|patient|sample|row)?id",
    re.IGNORECASE,
)


def read_table(
    text: str,
    label: str | None,
    drop: Sequence[str],
    decimal: str | None,
    has_header: bool | None,
    broken: BrokenRows,
) -> Dataset:
    """Read a CSV file or a similar table. Each column that is left out gets a remark."""
    grid = split_table(text, label, has_header, broken)
    both = np.fromiter(chain.from_iterable(map(parse_both_ways, grid.texts)), float).reshape(-1, 2)
    grid = _without_total(grid, np.fmin(*both.T))
    is_number = ~np.isnan(both).all(axis=1)
    is_missing = np.fromiter(map(is_missing_mark, grid.texts), bool)
    if "+" in grid.texts and "-" in grid.texts:  # they are two classes, so "-" is no missing value
        is_missing[grid.texts.index("-")] = False
    numbers, gaps = is_number[grid.codes].sum(axis=0), is_missing[grid.codes].sum(axis=0)
    is_empty, is_numeric = gaps == len(grid.codes), 2 * numbers > len(grid.codes) - gaps
    names = _column_names(grid, is_empty, np.fmin(*both[grid.codes[:, 0]].T))
    shown = [f'"{name}"' if name else str(index + 1) for index, name in enumerate(names)]
    dropped = {_find_column(name, names, "--drop") for name in drop}
    usable = [c for c in range(len(names)) if c not in dropped and (names[c] or not is_empty[c])]
    if not (filled := [column for column in usable if not is_empty[column]]):
        raise ValueError("no column is left for the label")
    target = filled[-1] if label is None else _find_column(label, names, "--label")
    reasons = {c: "it is empty" if is_empty[c] else "it holds text" for c in usable if c != target}
    columns = [column for column in reasons if is_numeric[column]]
    ids = [c for c in columns if _holds_ids(names[c], both[grid.codes[:, c], 0], c == usable[0])]
    if len(ids) < len(columns):  # a lone feature may well count up
        reasons |= dict.fromkeys(ids, "it holds row ids")
        columns = sorted(set(columns) - set(ids))
    remarks = []
    if label is None:
        last = shown[target] if names[target] else f"number {shown[target]}"
        remarks.append(f"the label is the last column, {last}")
    remarks += [
        f"left out column {shown[c]}: {reasons[c]}" for c in sorted(reasons.keys() - columns)
    ]
    if not columns:
        raise ValueError(f"it has no column of numbers beside the label, column {shown[target]}")
    numeric = [*columns, target] if is_numeric[target] else columns
    values = _choose_decimal_mark(grid, both, numeric, decimal)
    is_bad = np.isnan(values)[grid.codes[:, [*columns, target]]]
    if not is_numeric[target]:
        is_bad[:, -1] = is_missing[grid.codes[:, target]]
    checked = [*columns, target]
    for row in np.flatnonzero(is_bad.any(axis=1)):
        column = checked[is_bad[row].argmax()]
        cell = grid.texts[grid.codes[row, column]]
        fault = "no value" if is_missing_mark(cell) else f'"{cell[:40]}", which is no number,'
        broken.add(int(grid.lines[row]), f"has {fault} in column {shown[column]}")
    codes = grid.codes[is_good := ~is_bad.any(axis=1)]
    labels: NDArray[Any] = values if is_numeric[target] else np.array(grid.texts, object)
    return Dataset(
        features=values[codes[:, columns]],
        labels=labels[codes[:, target]],
        lines=grid.lines[is_good],
        feature_names=tuple(names[c] or str(c + 1) for c in columns) if grid.header else None,
        remarks=(*grid.remarks, *remarks),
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


def _find_column(wanted: str, names: Sequence[str], flag: str) -> int:
    """The index of the column that the user gave for `flag`, by name or by number from 1."""
    exact = [index for index, name in enumerate(names) if name == wanted.strip()]
    loose = [i for i, name in enumerate(names) if fold_case(name) == fold_case(wanted.strip())]
    if len(found := exact or loose) > 1:
        raise ValueError(
            f'{len(found)} columns are named "{wanted}"; give {flag} a column\'s number'
        )
    if found:
        return found[0]
    if wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    hint = f"it has no header, so give a number from 1 to {len(names)}"
    if any(names):
        hint = suggest(wanted, [name for name in names if name], "it has")
    raise ValueError(f'it has no column "{wanted}" for {flag}; {hint}')


def _holds_ids(name: str, values: Floats, is_first: bool) -> bool:
    """Whether a column holds row ids.

    Those are distinct whole numbers under a name such as "id", or an unnamed first column that
    counts the rows.
    """
    if not (_ID.fullmatch(name) or (is_first and not name)):
        return False
    if (values % 1 != 0).any() or len(np.unique(values)) < 0.9 * len(values):
        return False
    counts_rows = len(values) > 4 and values[0] in (0, 1) and (np.diff(values) == 1).mean() > 0.9
    return bool(name) or bool(counts_rows)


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
