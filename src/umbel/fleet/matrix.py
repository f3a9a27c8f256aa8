"""Reads a bare matrix of round trips, as people publish and save one."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.files import MATRIX, folded, read_text
from umbel.fleet.links import MAX_TABLE_NODES
from umbel.memory import check_memory
from umbel.scanning import SEPARATORS, NumberedLine, filled_lines, has_more_cells
from umbel.units import format_count, format_seconds

UNITS = {"ms": 1e-3, "s": 1.0}

MAX_LINES = 100_000
MAX_COLUMNS = 20_000
MAX_CELLS = 12_000_000
"""These leave room for comments, and for the empty cells that a spreadsheet saves."""

_BYTES_A_CELL = 110
_GAPS = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "-1", "-1.0", "?", "*", "x"}
_GAPS |= {"n/a", "#n/a", "na", "nan", "none", "null", "inf", "timeout"}
_NUMBER = re.compile(r"(?P<number>\+?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d{1,3})?)\s*(?P<unit>m?s)?")
_PLAIN = re.compile(r"[0-9]{1,20}+(?:[.,][0-9]*+)?")  # most cells of a large table
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}(\s*m?s)?")
_GROUPED = re.compile(
    r"^([1-9]\d{0,2})(?:,(?=\d{3}\.\d)|\.(?=\d{3},\d)|['\u2019\u00a0\u202f](?=\d{3}(?!\d)))"
)
_UNIT_WORDS = {
    "ms": re.compile(r"(?<![a-z])(ms|msec|milliseconds)(?![a-z-])"),
    "s": re.compile(r"(?<![a-z])(sec|secs|seconds)(?![a-z-])|[(\[]s[)\]]"),
}
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z]+(/0)?[!?])|sep=.$")  # but not a spreadsheet's error
_PAIR_HEADINGS = (["from", "to"], ["src", "dst"], ["source", "target"], ["source", "destination"])
_SUMS = {"mean", "average", "avg", "median", "total", "sum"}
_SAMPLE_ROWS = 20


class Matrix(NamedTuple):
    """Round trips in seconds, with NaN for those that were not measured."""

    names: tuple[str, ...] | None
    rtt_seconds: Floats
    remarks: tuple[str, ...] = ()


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Layout(NamedTuple):
    title: str
    header: list[str] | None
    labels: list[str] | None
    rows: list[_Row]


def read_matrix(file: Path, unit: str | None = None) -> Matrix:
    """Read the file. `unit` is that of its bare numbers; without one it is inferred."""
    filled = _lines(file)
    lines = [(number, line) for number, line in filled if not _COMMENT.match(line)]
    hints = " ".join([file.stem, *(line for _, line in filled if _COMMENT.match(line))])
    if len(lines) > 2 * MAX_TABLE_NODES:
        raise InputError(f"{file} has {len(lines):,} rows; the most is {MAX_TABLE_NODES:,} nodes")
    for number in (number for number, line in lines if has_more_cells(line, MAX_COLUMNS)):
        raise InputError(
            f"{file}: line {number} has over {MAX_COLUMNS:,} values; give each node a line of "
            f"its own, for up to {MAX_TABLE_NODES:,} nodes"
        )
    sample, causes = lines[-_SAMPLE_ROWS:], []
    for separator in sorted(SEPARATORS, key=lambda s: -_fit(list(_split(sample, s)))):
        try:
            return _to_matrix(_lay_out(_all_rows(lines, separator, file)), file, unit, hints)
        except (ValueError, csv.Error) as error:
            causes.append(str(error))
    raise InputError(f"{file}: {causes[0]}")


def _lines(file: Path) -> list[NumberedLine]:
    lines = list(islice(filled_lines(read_text(file, MATRIX)), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise InputError(
            f"{file} has over {MAX_LINES:,} lines; a latency matrix has a row for each node, "
            f"and the most is {MAX_TABLE_NODES:,} nodes"
        )
    return lines


def _all_rows(lines: list[NumberedLine], separator: str, file: Path) -> list[_Row]:
    cells = sum(
        len(line.split()) if separator == " " else line.count(separator) for _, line in lines
    )
    # A cell such as "5 ms" is two words.
    if cells > MAX_CELLS * (2 if separator == " " else 1):
        raise ValueError(f"it has over {MAX_CELLS:,} cells; the most is {MAX_TABLE_NODES:,} nodes")
    check_memory(cells * _BYTES_A_CELL + sum(len(line) for _, line in lines), file)
    return list(_split(lines, separator))


def _split(lines: list[NumberedLine], separator: str) -> Iterator[_Row]:
    for number, line in lines:
        if separator == " ":
            line = re.sub(r" (?=m?s\b)(?<=\d )", "", " ".join(line.split()))
        try:
            (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except csv.Error:
            cells = [line]
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(number, cells)


def _fit(rows: list[_Row]) -> float:
    """How well a separator splits these rows into numbers."""
    return sum(sum(map(_is_value, row[1:])) / (len(row) - 1) for _, row in rows if len(row) > 1)


def _is_value(cell: str) -> bool:
    return cell.lower() in _GAPS or _is_number(cell)


def _is_number(cell: str) -> bool:
    return not cell[:1].isalpha() and bool(_as_number(cell))


def _as_number(cell: str) -> re.Match[str] | None:
    """A mark between thousands is dropped where it can be nothing else."""
    text = cell.lower()
    return _NUMBER.fullmatch(text) or _NUMBER.fullmatch(_GROUPED.sub(r"\1", text))


def _holds_numbers(row: _Row) -> bool:
    filled = [cell for cell in row.cells[1:] if cell]
    has_number = any(map(_is_number, row.cells[1:])) or _is_value(row.cells[0] or "text")
    return has_number and 2 * sum(map(_is_value, filled)) >= len(filled)


def _counts_nodes(cells: list[str]) -> bool:
    """Whether these are 0, 1, 2... or 1, 2, 3..., as programs label rows and columns."""
    numbers = [str(number) for number in range(len(cells) + 1)]
    return len(cells) > 1 and cells in (numbers[:-1], numbers[1:])


def _lay_out(rows: list[_Row]) -> _Layout:
    """Tell the titles, the header and the row labels from the numbers."""
    units = [row for row in rows if _is_row_of_units(row)]
    skipped = {row.line for row in units}
    rows = [row for row in rows if row.line not in skipped and not _is_row_of_sums(row, rows[0])]
    first = next((index for index, row in enumerate(rows) if _holds_numbers(row)), None)
    if rows and [cell.lower() for cell in rows[0].cells[:2]] in _PAIR_HEADINGS:
        raise ValueError("it is a list of pairs; give a square table, or [[link]]s in a fleet file")
    if first is None or len(rows) < 2:
        raise ValueError("it holds no table of latencies; give a row and a column for each node")
    titles = (i for i in reversed(range(first)) if sum(not _is_value(c) for c in rows[i].cells) > 1)
    title = next(titles, None)
    if title is not None and len(rows[title].cells) >= len(rows[first].cells) - 1:
        first = title + 1  # the rows between may be of nodes that measured nothing
    above, rows = rows[:first], rows[first:]
    while len(rows[-1].cells) == 1 and not _is_value(rows[-1].cells[0]):
        rows.pop()  # a note under the table
    header = [cell for cell in above[-1].cells if cell] if above else None
    if _is_numbered_header(rows[0].cells, rows[1:]):
        header, rows = [cell for cell in rows[0].cells if cell], rows[1:]
    if (margin := min(_margin(cells, len(rows)) for _, cells in rows)) > 0:
        rows = [_Row(line, cells[margin:]) for line, cells in rows]
    labels: list[str] | None = [cells[0] for _, cells in rows]
    assert labels is not None
    is_wide = all(len(cells) > len(rows) for _, cells in rows) and any(r.cells[-1] for r in rows)
    is_listed = header is not None and header[-len(labels) :] == labels
    is_text = 2 * sum(map(_is_value, labels)) < len(labels)
    if is_text or (is_wide and (is_listed or _counts_nodes(labels))):
        rows = [_Row(line, cells[1:]) for line, cells in rows]
    else:
        labels = None
    if header and (header[-1].lower() in _SUMS or _ends_in_notes(header, labels, rows)):
        header, rows = header[:-1], [_Row(line, cells[: len(rows)]) for line, cells in rows]
    names = set(labels or (header if header and len(header) == len(rows) else ()))
    words = (cell for row in above + units for cell in row.cells if cell not in names)
    return _Layout(" ".join(words), header, labels, rows)


def _margin(cells: list[str], size: int) -> int:
    """How many empty cells a row begins with, of those that it has beyond `size`."""
    return min(next(index for index, cell in enumerate(cells) if cell), len(cells) - size)


def _ends_in_notes(header: list[str], labels: list[str] | None, rows: list[_Row]) -> bool:
    is_extra = labels is not None and header[-1] not in labels and set(labels) <= set(header)
    return is_extra and not any(_is_number(cell) for r in rows for cell in r.cells[len(rows) :])


def _is_row_of_units(row: _Row) -> bool:
    cells = [cell.strip("()[]") for cell in row.cells[1:] if cell]
    return len(cells) > 1 and len(set(cells)) == 1 and cells[0] in UNITS


def _is_row_of_sums(row: _Row, first: _Row) -> bool:
    return row is not first and row.cells[0].lower() in _SUMS


def _is_numbered_header(cells: list[str], rows: list[_Row]) -> bool:
    top = [cell for cell in cells if cell]
    names = top[-len(rows) :]
    if len(names) != len(rows) or not rows:
        return False
    are_ids = names == [row.cells[0] for row in rows]
    if len(top) > len(names):
        return are_ids and not _is_value(top[0])
    # A symmetric table with a blank diagonal also begins with its first column.
    return _counts_nodes(names) or (are_ids and not cells[0] and any(rows[0].cells[1:2]))


def _to_matrix(layout: _Layout, file: Path, unit: str | None, hints: str) -> Matrix:
    size = len(layout.rows)
    if size > MAX_TABLE_NODES:
        raise ValueError(f"it has {size:,} rows; the most is {MAX_TABLE_NODES:,} nodes")
    rows = _square(layout.rows)
    table = np.empty((size, size, 2))
    for values, (line, cells) in zip(table, rows, strict=True):
        values.reshape(-1)[:] = list(chain.from_iterable([_value(cell, line) for cell in cells]))
    _refuse_doubtful_marks(rows)
    numbers, own_units = table[..., 0], table[..., 1]
    names, columns = _names(layout)
    numbers, own_units = numbers[:, columns], own_units[:, columns]
    _refuse_large_diagonal(numbers, rows[0].line)
    numbers[(numbers == 0) | np.eye(size, dtype=bool)] = np.nan
    if np.isnan(numbers).all():
        raise ValueError("it has no measurement between two nodes")
    bare = numbers[np.isnan(own_units) & ~np.isnan(numbers)]
    remarks: tuple[str, ...] = ()
    text = f"{hints} {layout.title}".lower()
    unit = unit or next((name for name, words in _UNIT_WORDS.items() if words.search(text)), None)
    if unit is None and bare.size:
        median = float(np.median(bare))
        unit, other = ("s", "ms") if median < 1 else ("ms", "s")
        remarks = (
            f"{file} names no unit, so its median of {median:g} is taken as "
            f"{format_seconds(median * UNITS[unit])}; if that is wrong, give the unit {other}",
        )
    return Matrix(names, numbers * np.nan_to_num(own_units, nan=UNITS[unit or "s"]), remarks)


def _refuse_large_diagonal(numbers: Floats, line: int) -> None:
    """That is the sign of a list of pairs, a bare triangle, or columns that are other nodes."""
    own = np.nan_to_num(numbers.diagonal())
    others = numbers[~np.eye(len(numbers), dtype=bool) & (numbers > 0)]
    if others.size and np.median(own) > np.median(others) / 4:
        raise ValueError(
            f"from line {line} on, nodes are as far from themselves as from each other; give the "
            "columns the same nodes as the rows, with 0 or a blank on the diagonal"
        )


def _square(rows: list[_Row]) -> list[_Row]:
    size = len(rows)
    if [len(cells) for _, cells in rows] == list(range(1, size + 1)):  # a lower triangle
        return [_Row(line, cells + [""] * (size - len(cells))) for line, cells in rows]
    for line, cells in rows:
        if len(cells) < size or any(cells[size:]):
            raise ValueError(
                f"line {line} has {format_count(len(cells), 'value')}, but there are "
                f"{format_count(size, 'row')}; give each node a row and a column, "
                'and write "-" for a pair that was not measured'
            )
    return [_Row(line, cells[:size]) for line, cells in rows]


def _value(cell: str, line: int) -> tuple[float, float]:
    """A cell's number, and its own unit in seconds."""
    if _PLAIN.fullmatch(cell):
        return float(cell.replace(",", ".")), math.nan
    if cell.lower() in _GAPS:
        return math.nan, math.nan
    match = _as_number(cell)
    if not match or (number := float(match["number"].replace(",", "."))) == math.inf:
        raise ValueError(
            f'line {line}: "{cell[:40]}" is not a latency; give a number from 0 up, '
            'or "-" for a pair that was not measured'
        )
    return number, UNITS.get(match["unit"], math.nan)


def _refuse_doubtful_marks(rows: list[_Row]) -> None:
    """`1,234` needs another cell with a decimal comma, and `1.234` needs there to be none."""

    def cells_with(mark: str) -> Iterator[tuple[int, str]]:
        return ((line, cell) for line, cells in rows for cell in cells if mark in cell)

    has_commas = any(
        re.search(r",\d*+(?!\.)", cell) and not _THOUSANDS.fullmatch(cell)
        for _, cell in cells_with(",")
    )
    mark, word = (".", "point") if has_commas else (",", "comma")
    for line, cell in (found for found in cells_with(mark) if _THOUSANDS.fullmatch(found[1])):
        raise ValueError(
            f'line {line}: the {word} in "{cell}" could mark thousands or decimals; '
            "write decimals with a point, and thousands with nothing"
        )


def _names(layout: _Layout) -> tuple[tuple[str, ...] | None, list[int]]:
    """The nodes' names, and the column of each."""
    size, labels = len(layout.rows), layout.labels
    fits = layout.header is not None and len(layout.header) in (size, size + bool(labels))
    header = layout.header[-size:] if layout.header and fits else None
    names = labels or header
    for index, name in enumerate(names or ()):
        if not name or (names and name in names[:index]):
            problem = f'two nodes are named "{name}"' if name else "a node has no name"
            raise ValueError(f"line {layout.rows[index].line}: {problem}")
    columns = list(range(size))
    known = {folded(name): column for column, name in enumerate(header or ())}
    if labels and any(folded(label) in known for label in labels):
        for row, label in zip(layout.rows, labels, strict=True):
            if folded(label) not in known:
                raise ValueError(f'line {row.line}: "{label}" has a row, but no column')
        exact = {name: column for column, name in enumerate(header or ())}
        columns = [exact.get(label, known[folded(label)]) for label in labels]
    return (tuple(names) if names else None), columns
