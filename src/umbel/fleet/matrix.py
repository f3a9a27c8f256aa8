"""Reads a latency matrix from a text file, in the forms that people publish and save."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.files import MATRIX, read_text
from umbel.fleet.links import MAX_TABLE_NODES
from umbel.fleet.matrix_cells import UNITS, is_value, parse_cell
from umbel.fleet.matrix_layout import MatrixLayout, MatrixRow, find_layout, node_names
from umbel.memory import check_memory
from umbel.scanning import SEPARATORS, NumberedLine, has_more_cells, nonblank_lines
from umbel.units import format_count, format_seconds

MAX_LINES = 100_000
MAX_COLUMNS = 20_000
MAX_CELLS = 12_000_000
"""These limits leave room for comments, and for the empty cells that a spreadsheet saves."""

_BYTES_PER_CELL = 110
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}(\s*m?s)?")
_UNIT_WORDS = {
    "ms": re.compile(r"(?<![a-z])(ms|msec|milliseconds)(?![a-z-])"),
    "s": re.compile(r"(?<![a-z])(sec|secs|seconds)(?![a-z-])|[(\[]s[)\]]"),
}
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z]+(/0)?[!?])|sep=.$")  # but not #N/A, #DIV/0! and so on
_SAMPLE_ROWS = 20


class LatencyMatrix(NamedTuple):
    """Round trips in seconds, with NaN for those that were not measured."""

    names: tuple[str, ...] | None
    rtt_seconds: Floats
    remarks: tuple[str, ...] = ()


def read_matrix(file: Path, unit: str | None = None) -> LatencyMatrix:
    """Read a matrix. `unit` is the unit of its bare numbers; without it, the unit is inferred."""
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
    # Try the likeliest separator first, and report its error if no separator works.
    sample, causes = lines[-_SAMPLE_ROWS:], []
    for separator in sorted(SEPARATORS, key=lambda s: -_separator_score(list(_split(sample, s)))):
        try:
            return _to_matrix(find_layout(_all_rows(lines, separator, file)), file, unit, hints)
        except (ValueError, csv.Error) as error:
            causes.append(str(error))
    raise InputError(f"{file}: {causes[0]}")


def _lines(file: Path) -> list[NumberedLine]:
    lines = list(islice(nonblank_lines(read_text(file, MATRIX)), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise InputError(
            f"{file} has over {MAX_LINES:,} lines; a latency matrix has a row for each node, "
            f"and the most is {MAX_TABLE_NODES:,} nodes"
        )
    return lines


def _all_rows(lines: list[NumberedLine], separator: str, file: Path) -> list[MatrixRow]:
    cells = sum(
        len(line.split()) if separator == " " else line.count(separator) for _, line in lines
    )
    # A cell such as "5 ms" is two words.
    if cells > MAX_CELLS * (2 if separator == " " else 1):
        raise ValueError(f"it has over {MAX_CELLS:,} cells; the most is {MAX_TABLE_NODES:,} nodes")
    check_memory(cells * _BYTES_PER_CELL + sum(len(line) for _, line in lines), file)
    return list(_split(lines, separator))


def _split(lines: list[NumberedLine], separator: str) -> Iterator[MatrixRow]:
    for number, line in lines:
        if separator == " ":
            line = re.sub(r" (?=m?s\b)(?<=\d )", "", " ".join(line.split()))
        try:
            (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except csv.Error:
            cells = [line]
        if any(cells := [cell.strip() for cell in cells]):
            yield MatrixRow(number, cells)


def _separator_score(rows: list[MatrixRow]) -> float:
    """How well a separator splits these rows into numbers."""
    return sum(sum(map(is_value, row[1:])) / (len(row) - 1) for _, row in rows if len(row) > 1)


def _to_matrix(layout: MatrixLayout, file: Path, unit: str | None, hints: str) -> LatencyMatrix:
    size = len(layout.rows)
    if size > MAX_TABLE_NODES:
        raise ValueError(f"it has {size:,} rows; the most is {MAX_TABLE_NODES:,} nodes")
    rows = _square(layout.rows)
    table = np.empty((size, size, 2))
    for values, (line, cells) in zip(table, rows, strict=True):
        values.reshape(-1)[:] = list(
            chain.from_iterable([parse_cell(cell, line) for cell in cells])
        )
    _refuse_ambiguous_marks(rows)
    numbers, own_units = table[..., 0], table[..., 1]
    names, columns = node_names(layout)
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
    return LatencyMatrix(names, numbers * np.nan_to_num(own_units, nan=UNITS[unit or "s"]), remarks)


def _refuse_large_diagonal(numbers: Floats, line: int) -> None:
    """Refuse nodes that are far from themselves.

    Such a file is a list of pairs or a triangle without its diagonal, or its columns are other
    nodes than its rows.
    """
    own = np.nan_to_num(numbers.diagonal())
    others = numbers[~np.eye(len(numbers), dtype=bool) & (numbers > 0)]
    if others.size and np.median(own) > np.median(others) / 4:
        raise ValueError(
            f"from line {line} on, nodes are as far from themselves as from each other; give the "
            "columns the same nodes as the rows, with 0 or a blank on the diagonal"
        )


def _square(rows: list[MatrixRow]) -> list[MatrixRow]:
    """Give each row as many cells as there are rows."""
    size = len(rows)
    if [len(cells) for _, cells in rows] == list(range(1, size + 1)):  # a lower triangle
        return [MatrixRow(line, cells + [""] * (size - len(cells))) for line, cells in rows]
    for line, cells in rows:
        if len(cells) < size or any(cells[size:]):
            raise ValueError(
                f"line {line} has {format_count(len(cells), 'value')}, but there are "
                f"{format_count(size, 'row')}; give each node a row and a column, "
                'and write "-" for a pair that was not measured'
            )
    return [MatrixRow(line, cells[:size]) for line, cells in rows]


def _refuse_ambiguous_marks(rows: list[MatrixRow]) -> None:
    """Refuse a number whose mark could be for thousands or for decimals.

    `1,234` is a decimal only if another cell has a decimal comma, and `1.234` only if none has.
    """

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
