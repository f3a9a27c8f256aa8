"""Finds the header and the rows of a table among titles, blank lines and notes."""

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

from umbel.datasets.cells import is_gap, is_number
from umbel.datasets.dataset import BrokenRows
from umbel.units import format_count, format_some

_SEPARATORS = "\t;|, "
_SAMPLE_ROWS = 200
_SUMS = {"total", "totals", "grand total", "sum", "mean", "average"}
_COMMENT = re.compile(r'"?sep=.?"?$|#(?![A-Z/0]+[!?]|N/A)')  # but not a spreadsheet's error


class Grid(NamedTuple):
    """A table's cells. Each distinct text is kept once, so that it is read once."""

    header: list[str] | None
    texts: list[str]
    codes: NDArray[np.intc]
    """For each row and column, an index into `texts`."""
    lines: NDArray[np.intp]
    separator: str
    remarks: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def find_grid(lines: Sequence[str], broken: BrokenRows) -> Grid:
    """Split the lines into cells, and keep the rows that are examples."""
    separator = max(_SEPARATORS, key=lambda separator: _fit(lines, separator))
    rows = _split(lines, separator)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    width = _usual_width(sample)
    if width < 2:
        raise ValueError(
            "it holds no table of numbers; give a row for each example, with its features and its "
            "label in columns"
        )
    first = _first_example(sample, width)
    header, titles = _header(sample[:first], width)
    codes: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    cells, kept = array("i"), []
    for line, row in _examples(
        itertools.chain(sample[first:], rows), header, width, titles, broken
    ):
        cells.extend(map(codes.__getitem__, row))
        kept.append(line)
    remarks = [f"skipped text that is no example, on line {format_some(titles)}"] * bool(titles)
    matrix = np.frombuffer(cells, np.intc).reshape(len(kept), width)
    return Grid(header, list(codes), matrix, np.array(kept, np.intp), separator, remarks)


def _split(lines: Sequence[str], separator: str) -> Iterator[_Row]:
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
            if any(cells := list(map(str.strip, cells))):
                yield _Row(line, cells)
            line = reader.line_num + 1
    raise ValueError(f"line {line} opens a quote that is never closed, or has a cell over 128 kB")


def _fit(lines: Sequence[str], separator: str) -> tuple[float, int]:
    """How well a separator splits the first rows into equally many numbers."""
    rows: list[_Row] = []
    with contextlib.suppress(ValueError):
        rows.extend(itertools.islice(_split(lines, separator), _SAMPLE_ROWS // 4))
    width = _usual_width(rows)
    regular = [cells for _, cells in rows if len(cells) == width > 1]
    # Split at its decimal commas, "1,5;2,5" leaves a cell with the true separator in it.
    stronger = _SEPARATORS[: _SEPARATORS.index(separator)].replace(",", "")
    clean = [cells for cells in regular if not any(s in "".join(cells) for s in stronger)]
    numbers = sum(is_number(cell) for cells in clean for cell in cells[:50])
    return round(len(clean) / max(len(rows), 1), 1) * bool(numbers), numbers


def _usual_width(rows: Sequence[_Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows if any(map(is_number, cells)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _first_example(rows: Sequence[_Row], width: int) -> int:
    """The index of the first row that has numbers where most rows have them."""
    shown = [[is_number(cell) for cell in cells] for _, cells in rows if len(cells) == width]
    is_numeric = 2 * np.sum(shown, axis=0) >= len(shown)
    for index, (_, cells) in enumerate(rows):
        wanted = [cell for cell, numeric in zip(cells, is_numeric, strict=False) if numeric]
        numbers, gaps = sum(map(is_number, wanted)), sum(map(is_gap, wanted))
        is_like = numbers > len(wanted) - numbers - gaps and not _is_note(cells, width)
        if is_like and not (index + 1 < len(rows) and _numbers_columns(cells, rows[index + 1 :])):
            return index
    raise ValueError("it holds no rows of numbers under its header")


def _numbers_columns(cells: list[str], below: Sequence[_Row]) -> bool:
    """Whether this is a header whose names are numbers: 0, 1, 2... as pandas writes them."""
    names = [cell for cell in cells if is_number(cell)]
    counts = [[str(number + start) for number in range(len(names))] for start in (0, 1)]
    ends_in_name = not is_number(cells[-1]) and all(cells[-1] != row[-1] for _, row in below)
    is_unlike = ends_in_name and all(is_number(row[-1]) for _, row in below[:5])
    return is_unlike or (len(names) > 3 and names in counts) or (not cells[0] and names in counts)


def _header(above: Sequence[_Row], width: int) -> tuple[list[str] | None, list[int]]:
    """The names of the columns, and the lines of the other text above the examples."""
    named = [row for row in above if 2 * sum(map(bool, row.cells)) >= width]
    fitting = [row for row in named if len(_trimmed(row.cells, width)) in (width - 1, width)]
    fitting = [row for row in fitting if len(row.cells) > 1 and not _is_units(row.cells)]
    if not fitting:
        if wrong := [row for row in named if len(row.cells) > 1 and row is above[-1]]:
            raise ValueError(
                f"line {wrong[0].line} names {len(wrong[0].cells)} columns, but the rows have "
                f"{width} values; if commas mark decimals, separate the columns with semicolons"
            )
        return None, [row.line for row in above]
    header = max(fitting, key=lambda row: len(set(row.cells) - {""}))
    names = [header.cells[0].lstrip("# "), *_trimmed(header.cells, width)[1:]]
    return names, [row.line for row in above if row is not header]


def _is_units(cells: list[str]) -> bool:
    return all(re.fullmatch(r"|[(\[].*[)\]]", cell) for cell in cells)


def _trimmed(cells: list[str], width: int) -> list[str]:
    return cells if any(cells[width:]) else cells[:width]


def _is_note(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    is_short = 2 * len(filled) <= width and not any(map(is_number, filled))
    return is_short or bool(_COMMENT.match(cells[0])) or cells[0].lower().rstrip(":") in _SUMS


def _examples(
    rows: Iterable[_Row], header: list[str] | None, width: int, notes: list[int], broken: BrokenRows
) -> Iterator[_Row]:
    """Leave out repeated headers, and add the lines of titles and sums to `notes`."""
    for line, cells in rows:
        cells = _trimmed(cells, width)
        if cells == header:
            continue
        if not (cells[0][:1].isdigit() and len(cells) == width) and _is_note(cells, width):
            notes.append(line)
        elif len(cells) == width - 1 and header and len(header) == width and not header[-1]:
            yield _Row(line, [*cells, ""])
        elif len(cells) != width:
            broken.add(line, f"has {format_count(len(cells), 'value')}, and other rows {width}")
        else:
            yield _Row(line, cells)
