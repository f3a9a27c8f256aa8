"""Splits a table into cells, and finds its examples among titles, blank lines and notes."""

import contextlib
import csv
import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.datasets.cells import is_number
from umbel.datasets.dataset import BrokenRows
from umbel.datasets.header import TableRow, find_start, is_note, trimmed
from umbel.errors import InputError
from umbel.memory import check_memory
from umbel.scanning import (
    SAMPLE_LINES,
    SEPARATORS,
    NumberedLine,
    blocks,
    has_more_cells,
    nonblank_lines,
)
from umbel.units import format_count, format_some

MAX_COLUMNS = 1_000_000

_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 200, 5
_SAMPLE_CELLS, _SAMPLE_COLUMNS = 10**6, 1000
_CELLS_PER_MEMORY_CHECK = 10**6
_BYTES_PER_CELL, _BYTES_PER_ROW, _BYTES_PER_TEXT = 20, 30, 100  # memory for the split cells
_MEANS = {"mean", "average"}


class CellGrid(NamedTuple):
    """A table's cells. Each distinct text is stored once, so that it is parsed only once."""

    header: list[str] | None
    texts: list[str]
    codes: NDArray[np.intc]
    """For each row and column, an index into `texts`."""
    lines: NDArray[np.intp]
    separator: str
    remarks: list[str]


class _TableFormat(NamedTuple):
    separator: str
    header: list[str] | None
    width: int
    first_line: int
    """The number of the line with the first example."""
    has_numbers: bool


def split_table(
    text: str, label: str | None, has_header: bool | None, broken: BrokenRows
) -> CellGrid:
    """Split the lines into cells, and keep the rows that are examples."""
    separator = max(SEPARATORS, key=lambda separator: _separator_score(text, separator))
    sample = list(_sample(_split(nonblank_lines(text), separator), _SAMPLE_ROWS))
    width = _usual_width(sample)
    if width < 2:
        raise ValueError(
            "it holds no table of numbers or categories; give a row for each example, with its "
            "label and its features in columns"
        )
    top, first, has_numbers = find_start(sample, width, label, has_header)
    header = trimmed(top.cells, width) if top else None
    height = min(text.count("\n") + 1, text.count(separator) // (width - 1))
    check_memory(height * (width * _BYTES_PER_CELL + _BYTES_PER_ROW), "it")
    titles = array("q", [row.line for row in sample[:first] if row is not top])
    table = _TableFormat(separator, header, width, sample[first].line, has_numbers)
    codes: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    cells, kept, next_check = array("i"), array("q"), _CELLS_PER_MEMORY_CHECK
    for lines, own_cells in _example_cells(text, table, titles, broken):
        cells.extend(map(codes.__getitem__, own_cells))
        kept.extend(lines)
        if len(cells) > next_check:  # the number of distinct cells is not known in advance
            check_memory(len(cells) * _BYTES_PER_CELL + len(codes) * _BYTES_PER_TEXT, "it")
            next_check += _CELLS_PER_MEMORY_CHECK
    texts, matrix = list(codes), np.frombuffer(cells, np.intc).reshape(len(kept), width)
    # "average" can be a class too, but then it is not only in the last row.
    if kept and texts[last := matrix[-1, 0]].lower() in _MEANS and last not in matrix[:-1, 0]:
        matrix = matrix[:-1]
        titles.append(kept.pop())
    remarks = [f"skipped text that is no example, on line {format_some(titles)}"] if titles else []
    names = header and [header[0].removeprefix("# "), *header[1:]]
    return CellGrid(names, texts, matrix, np.array(kept, np.intp), separator, remarks)


def _example_cells(
    text: str, table: _TableFormat, notes: MutableSequence[int], broken: BrokenRows
) -> Iterator[tuple[Iterable[int], Iterable[str]]]:
    """Yield batches of examples, each as its line numbers and a flat sequence of its cells."""
    separator, header, width, first_line, _ = table
    # Most of a large file is blocks of plain rows, which are split at once.
    cell = r"\S{1,1000}+" if separator == " " else rf"[^{separator}\n]{{0,1000}}+"
    row = rf"(?=-?[0-9]){cell}(?:[{separator}]{cell}){{{width - 1}}}"
    plain_rows = re.compile(rf"{row}(?:\n{row})*+")
    has_quotes = '"' in text and text.count("\n", 0, text.rfind('"')) + 1 >= first_line
    # A quoted cell may span two blocks, and a repeated header of years looks like a plain row.
    is_by_blocks = not (has_quotes or (header and _begins_like_a_number(header[0])))
    for first, block in blocks(text) if is_by_blocks else [(1, text)]:
        if is_by_blocks and first >= first_line and plain_rows.fullmatch(block):
            cells = block.replace("\n", separator).split(separator)
            yield range(first, first + len(cells) // width), map(str.strip, cells)
            continue
        lines = itertools.dropwhile(lambda line: line[0] < first_line, nonblank_lines(block, first))
        for line, cells in _examples(_split(lines, separator), table, notes, broken):
            yield (line,), cells


def _begins_like_a_number(cell: str) -> bool:
    return cell.lstrip("-")[:1].isdigit()


def _split(lines: Iterable[NumberedLine], separator: str) -> Iterator[TableRow]:
    """Split lines into cells, and skip the empty rows. A quoted cell may span lines."""
    row_lines: list[NumberedLine] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            if has_more_cells(line, MAX_COLUMNS):
                raise InputError(
                    f"line {number} has over {MAX_COLUMNS:,} values; give each example a line of "
                    "its own, and use LIBSVM's format for more features than that"
                )
            row_lines.append((number, line))
            if len(row_lines) > SAMPLE_LINES:
                break
            yield " ".join(line.split()) if separator == " " else line
        if row_lines:
            raise csv.Error("the row does not end")

    with contextlib.suppress(csv.Error):  # a row that does not end, or a cell over 128 kB
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True):
            # Two stray quotes make one cell of all between them, though each line is a whole row.
            ends = (row_lines[0], row_lines[-1]) if len(row_lines) > 1 else ()
            if ends and all(line.count(separator) + 1 >= len(cells) for _, line in ends):
                break
            if any(cells := list(map(str.strip, cells))):
                yield TableRow(row_lines[0][0], cells)
            row_lines.clear()
        else:
            return
    raise ValueError(
        f"line {row_lines[0][0]} opens a quote that it does not close, or has a cell over 128 kB"
    )


def _sample(rows: Iterable[TableRow], count: int) -> Iterator[TableRow]:
    """The first rows: `count` of them, or fewer if they are very wide."""
    cells = 0
    for taken, row in enumerate(itertools.islice(rows, count), start=1):
        yield row
        if (cells := cells + len(row.cells)) > _SAMPLE_CELLS and taken >= _MIN_SAMPLE_ROWS:
            return


def _separator_score(text: str, separator: str) -> tuple[float, int, int]:
    """How well a separator splits the first rows into equally many cells, numbers at best."""
    rows: list[TableRow] = []
    lines = itertools.islice(nonblank_lines(text), SAMPLE_LINES)
    with contextlib.suppress(ValueError):
        rows.extend(_sample(_split(lines, separator), _SAMPLE_ROWS // 4))
    width = _usual_width(rows)
    regular = [cells for _, cells in rows if len(cells) == width > 1]
    # Split at its decimal commas, "1,5;2,5" leaves a cell with the true separator in it.
    stronger = SEPARATORS[: SEPARATORS.index(separator)].replace(",", "")
    inner_separator = re.compile(rf"\d\s{{,20}}[{stronger}\0]|[{stronger}\0]\s{{,20}}-?\d")
    clean = [
        cells for cells in regular if not any(map(inner_separator.search, cells[:_SAMPLE_COLUMNS]))
    ]
    numbers = sum(is_number(cell) for cells in clean for cell in cells[:50])
    clean_share = round(len(clean) / len(rows), 1) if clean else 0.0
    return clean_share, numbers, -width if numbers else 0


def _usual_width(rows: Sequence[TableRow]) -> int:
    """The most common number of cells, among the rows that have numbers.

    If most rows are equally wide and have no number, they are a table of categories.
    """
    widths = Counter(len(cells) for _, cells in rows if any(map(is_number, cells)))
    for width, count in Counter(len(cells) for _, cells in rows).most_common(1):
        if width > 1 and count > max(len(rows) / 2, 2 * widths.total(), 1):
            return width
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _examples(
    rows: Iterable[TableRow], table: _TableFormat, notes: MutableSequence[int], broken: BrokenRows
) -> Iterator[TableRow]:
    """Yield the rows that are examples. The line numbers of titles and totals go into `notes`."""
    _, header, width, _, has_numbers = table
    for line, cells in rows:
        cells = trimmed(cells, width)
        if cells == header:
            continue
        is_plain = len(cells) == width and _begins_like_a_number(cells[0])
        if not is_plain and is_note(cells, width, has_numbers):
            notes.append(line)
        elif len(cells) == width - 1 and header and len(header) == width and not header[-1]:
            yield TableRow(line, [*cells, ""])
        elif len(cells) != width:
            broken.add(line, f"has {format_count(len(cells), 'value')}, and other rows {width}")
        else:
            yield TableRow(line, cells)
