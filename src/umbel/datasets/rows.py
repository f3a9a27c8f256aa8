"""Splits a table into cells, and finds its examples among titles, blank lines and notes."""

import contextlib
import csv
import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.datasets.cells import is_number
from umbel.datasets.dataset import BrokenRows
from umbel.datasets.header import Row, find_top, is_note, trimmed
from umbel.units import format_count, format_some

_SEPARATORS = "\t;|, "
_SAMPLE_ROWS = 200
_MEANS = {"mean", "average"}


class Grid(NamedTuple):
    """A table's cells. Each distinct text is kept once, so that it is read once."""

    header: list[str] | None
    texts: list[str]
    codes: NDArray[np.intc]
    """For each row and column, an index into `texts`."""
    lines: NDArray[np.intp]
    separator: str
    remarks: list[str]


def find_grid(
    lines: Sequence[str], label: str | None, has_header: bool | None, broken: BrokenRows
) -> Grid:
    """Split the lines into cells, and keep the rows that are examples."""
    separator = max(_SEPARATORS, key=lambda separator: _fit(lines, separator))
    rows = _split(lines, separator)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    width = _usual_width(sample)
    if width < 2:
        raise ValueError(
            "it holds no table of numbers; give a row for each example, with its label and its "
            "features in columns, and write categories as numbers"
        )
    top, first = find_top(sample, width, label, has_header)
    header = trimmed(top.cells, width) if top else None
    titles = [row.line for row in sample[:first] if row is not top]
    codes: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    cells, kept = array("i"), []
    for line, row in _examples(
        itertools.chain(sample[first:], rows), header, width, titles, broken
    ):
        cells.extend(map(codes.__getitem__, row))
        kept.append(line)
    texts, matrix = list(codes), np.frombuffer(cells, np.intc).reshape(len(kept), width)
    # "average" can be a class too, but then it is not only in the last row.
    if kept and texts[last := matrix[-1, 0]].lower() in _MEANS and last not in matrix[:-1, 0]:
        matrix = matrix[:-1]
        titles.append(kept.pop())
    remarks = [f"skipped text that is no example, on line {format_some(titles)}"] * bool(titles)
    names = header and [header[0].removeprefix("# "), *header[1:]]
    return Grid(names, texts, matrix, np.array(kept, np.intp), separator, remarks)


def _split(lines: Sequence[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank. A quoted cell may span lines."""
    texts = (" ".join(line.split()) for line in lines) if separator == " " else lines
    reader = csv.reader(itertools.chain(texts, [""]), delimiter=separator, skipinitialspace=True)
    line = 1
    with contextlib.suppress(csv.Error):  # a cell of 128 kB
        for cells in reader:
            if reader.line_num > len(lines):
                if cells:
                    break
                return
            # Two stray quotes make one cell of all between them, though each line is a whole row.
            ends = (lines[line - 1], lines[reader.line_num - 1]) if reader.line_num > line else ()
            if ends and all(end.count(separator) + 1 >= len(cells) for end in ends):
                break
            if any(cells := list(map(str.strip, cells))):
                yield Row(line, cells)
            line = reader.line_num + 1
    raise ValueError(f"line {line} opens a quote that it does not close, or has a cell over 128 kB")


def _fit(lines: Sequence[str], separator: str) -> tuple[float, int, int]:
    """How well a separator splits the first rows into equally many numbers."""
    rows: list[Row] = []
    with contextlib.suppress(ValueError):
        rows.extend(itertools.islice(_split(lines, separator), _SAMPLE_ROWS // 4))
    width = _usual_width(rows)
    regular = [cells for _, cells in rows if len(cells) == width > 1]
    # Split at its decimal commas, "1,5;2,5" leaves a cell with the true separator in it.
    stronger = _SEPARATORS[: _SEPARATORS.index(separator)].replace(",", "")
    torn = re.compile(rf"\d\s*[{stronger}\0]|[{stronger}\0]\s*-?\d")
    clean = [cells for cells in regular if not any(map(torn.search, cells))]
    numbers = sum(is_number(cell) for cells in clean for cell in cells[:50])
    return round(len(clean) / max(len(rows), 1), 1) * bool(numbers), numbers, -width


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows if any(map(is_number, cells)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _examples(
    rows: Iterable[Row], header: list[str] | None, width: int, notes: list[int], broken: BrokenRows
) -> Iterator[Row]:
    """Leave out repeated headers, and add the lines of titles and sums to `notes`."""
    for line, cells in rows:
        cells = trimmed(cells, width)
        if cells == header:
            continue
        if not (len(cells) == width and cells[0].lstrip("-")[:1].isdigit()) and is_note(
            cells, width
        ):
            notes.append(line)
        elif len(cells) == width - 1 and header and len(header) == width and not header[-1]:
            yield Row(line, [*cells, ""])
        elif len(cells) != width:
            broken.add(line, f"has {format_count(len(cells), 'value')}, and other rows {width}")
        else:
            yield Row(line, cells)
