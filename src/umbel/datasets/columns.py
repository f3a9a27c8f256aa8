"""Decides what each column of a table is: a feature, the label, or neither."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.datasets.cells import is_gap, readings
from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.datasets.rows import Grid, find_grid
from umbel.files import suggest

Floats = NDArray[np.float64]

_ID = re.compile(r"#|no\.?|nr\.?|idx|index|row|unnamed: ?0|(.*[ _.-])?id|(?-i:.*[a-z]I[dD])", re.I)


def read_table(
    lines: Sequence[str],
    label: str | None,
    drop: Sequence[str],
    decimal: str | None,
    broken: BrokenRows,
) -> Dataset:
    """Read CSV or the like. Every column that is left out gets a remark."""
    grid = find_grid(lines, broken)
    both = np.array([readings(text) for text in grid.texts]).reshape(-1, 2)
    is_number = ~np.isnan(both).all(axis=1)
    is_missing = np.array([is_gap(text) for text in grid.texts], bool)
    numbers, gaps = is_number[grid.codes].sum(axis=0), is_missing[grid.codes].sum(axis=0)
    is_empty, is_numeric = gaps == len(grid.codes), 2 * numbers > len(grid.codes) - gaps
    names = _names(grid, is_empty)
    shown = [f'"{name}"' if name else str(index + 1) for index, name in enumerate(names)]
    dropped = {_find(name, names, "--drop") for name in drop}
    usable = [c for c in range(len(names)) if c not in dropped and (names[c] or not is_empty[c])]
    if not usable:
        raise ValueError("no column is left for the label")
    target = usable[-1] if label is None else _find(label, names, "--label")
    remarks = [f"the label is the last column, {shown[target]}"] * (label is None)
    columns = []
    for column in (column for column in usable if column != target):
        if is_empty[column] or not is_numeric[column]:
            reason = "it is empty" if is_empty[column] else "it holds text"
        elif _holds_ids(names[column], both[grid.codes[:, column], 0], column == usable[0]):
            reason = "it holds row ids"
        else:
            columns.append(column)
            continue
        remarks.append(f"left out column {shown[column]}: {reason}")
    if not columns:
        raise ValueError(f"it has no column of numbers beside the label, column {shown[target]}")
    numeric = [*columns, target] if is_numeric[target] else columns
    values = _values(grid, both, numeric, decimal)
    is_bad = np.isnan(values)[grid.codes[:, [*columns, target]]]
    if not is_numeric[target]:
        is_bad[:, -1] = is_missing[grid.codes[:, target]]
    for row in np.flatnonzero(is_bad.any(axis=1)):
        column = [*columns, target][is_bad[row].argmax()]
        cell = grid.texts[grid.codes[row, column]]
        fault = "no value" if is_gap(cell) else f'"{cell[:40]}", which is no number,'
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


def _names(grid: Grid, is_empty: NDArray[np.bool_]) -> list[str]:
    """A header that is one short leaves row ids unnamed, as R does, or an empty last column."""
    if grid.header is None:
        return [""] * len(is_empty)
    if len(grid.header) == len(is_empty):
        has_ids = not grid.header[0] and all(grid.header[1:]) and _is_distinct(grid.codes[:, 0])
        return ["row id", *grid.header[1:]] if has_ids else grid.header
    if is_empty[-1]:
        return [*grid.header, ""]
    if _is_distinct(grid.codes[:, 0]):
        return ["row id", *grid.header]
    raise ValueError(
        f"line {grid.lines[0]} has {len(is_empty)} values under {len(grid.header)} names, and its "
        "first is no row id; name every column"
    )


def _is_distinct(values: NDArray[Any]) -> bool:
    return len(np.unique(values)) == len(values)


def _find(wanted: str, names: Sequence[str], flag: str) -> int:
    exact = [index for index, name in enumerate(names) if name == wanted.strip()]
    loose = [i for i, name in enumerate(names) if name.casefold() == wanted.strip().casefold()]
    if len(found := exact or loose) > 1:
        raise ValueError(
            f'{len(found)} columns are named "{wanted}"; give {flag} a column\'s number'
        )
    if found:
        return found[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    hint = f"it has no header, so give a number from 1 to {len(names)}"
    if any(names):
        hint = suggest(wanted, [name for name in names if name], "it has")
    raise ValueError(f'it has no column "{wanted}" for {flag}; {hint}')


def _holds_ids(name: str, values: Floats, is_first: bool) -> bool:
    """Distinct whole numbers under a name such as "id", or a first, unnamed column of them."""
    if not (_ID.fullmatch(name) or (is_first and not name)):
        return False
    if (values % 1 != 0).any() or not _is_distinct(values):
        return False
    counts_rows = len(values) > 4 and values[0] in (0, 1) and (np.diff(values) == 1).mean() > 0.9
    return bool(name) or bool(counts_rows)


def _values(grid: Grid, both: Floats, columns: Sequence[int], decimal: str | None) -> Floats:
    """The number in each distinct cell. One such as 1,234 is read as the others show."""
    if decimal:
        return both[:, ".,".index(decimal)]
    point, comma = both.T
    is_used = np.zeros(len(both), bool)
    is_used[grid.codes[:, columns]] = True
    has_point = (is_used & np.isnan(comma) & ~np.isnan(point)).any()
    has_comma = (is_used & np.isnan(point) & ~np.isnan(comma)).any()
    is_doubtful = is_used & (abs(point - comma) > 0)
    if not (has_point or has_comma) and grid.separator != ";":
        is_doubtful &= np.array(["," in text for text in grid.texts], bool)
    if has_point == has_comma and is_doubtful.any():
        row, column = np.argwhere(is_doubtful[grid.codes[:, columns]])[0]
        raise ValueError(
            f'line {grid.lines[row]} has "{grid.texts[grid.codes[row, columns[column]]]}", whose '
            'mark could be for thousands or for decimals; add --decimal "." or --decimal ","'
        )
    first, second = (comma, point) if has_comma else (point, comma)
    values: Floats = np.where(np.isnan(first), second, first)
    return values
