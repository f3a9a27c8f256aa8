"""Finds a table's header, between the titles above it and the examples below it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from umbel.datasets.cells import is_missing_mark, is_number

_TOTAL_WORDS = {"total", "totals", "subtotal", "grand total", "sum"}
_COMMENT = re.compile(r'"?sep=.?"?$|#(\s|#|$)')


class TableRow(NamedTuple):
    """The cells of a line that is not blank."""

    line: int
    cells: list[str]


class TableStart(NamedTuple):
    """A table's header, if it has one, and where its examples begin."""

    header: TableRow | None
    first: int
    """The index of the first row that is an example."""
    has_numbers: bool = True
    """Whether any column holds mostly numbers."""


def is_note(cells: list[str], width: int, has_numbers: bool = True) -> bool:
    """Whether a row is a title, a comment or a total, in a table with or without numbers."""
    filled = [cell for cell in cells if cell]
    if len(cells) != width and cells[0].startswith("#"):
        return True
    if not "".join(filled).strip("-="):  # a rule, or a row of units where there are none
        return True
    is_short = 2 * len(filled) <= width and not any(map(is_number, filled))
    is_short &= (bool(cells[0]) or len(cells) != width) and (has_numbers or len(filled) == 1)
    return (
        is_short or bool(_COMMENT.match(cells[0])) or cells[0].lower().rstrip(":") in _TOTAL_WORDS
    )


def trimmed(cells: list[str], width: int) -> list[str]:
    """The row without its cells beyond `width`, if those are all empty."""
    return cells if any(cells[width:]) else cells[:width]


def find_start(
    rows: Sequence[TableRow], width: int, label: str | None, has_header: bool | None
) -> TableStart:
    """Find the header among the first rows. `label` is a column name that it should have."""
    are_numbers = [[is_number(cell) for cell in cells] for _, cells in rows if len(cells) == width]
    columns = np.flatnonzero(2 * np.sum(are_numbers, axis=0) >= len(are_numbers)).tolist()
    if not columns:
        return _find_start_among_words(rows, width, label, has_header)

    def numbers(row: TableRow) -> list[str]:
        return [row.cells[c] for c in columns if c < len(row.cells) and is_number(row.cells[c])]

    def is_example(row: TableRow) -> bool:
        is_full_row = len(trimmed(row.cells, width)) == width and not is_note(row.cells, width)
        return is_full_row and all(
            is_number(row.cells[c]) or is_missing_mark(row.cells[c]) for c in columns
        )

    first_valid = next((index for index, row in enumerate(rows) if is_example(row)), len(rows))
    fitting = [
        i for i in range(min(first_valid + 1, len(rows))) if _could_be_header(rows[i].cells, width)
    ]
    names = [i for i in fitting if i < first_valid and not numbers(rows[i])]
    index = max(reversed(names), key=lambda i: _name_score(rows[i].cells, label), default=None)
    if index is None and fitting and has_header is not False:
        row, below = rows[fitting[0]], rows[fitting[0] + 1 :]
        if has_header or _is_numeric_header(row, numbers(row), len(columns), below, label):
            index = fitting[0]
    if index is None and first_valid and not numbers(last := rows[first_valid - 1]):
        _refuse_header_of_other_width(last, width)
    # A row between the header and the first valid example is a broken example, if it has numbers.
    later = range(0 if index is None else index + 1, first_valid)
    broken = (i for i in later if numbers(rows[i]) and (index is not None or i in fitting))
    first = next(broken, first_valid + 1 if index == first_valid else first_valid)
    if first >= len(rows):
        raise ValueError("it holds no rows of numbers under its header")
    return TableStart(None if index is None or has_header is False else rows[index], first)


def _find_start_among_words(
    rows: Sequence[TableRow], width: int, label: str | None, has_header: bool | None
) -> TableStart:
    """Find the header of a table without numbers. Categories recur in a column; names do not."""
    full = {i: tuple(row.cells) for i, row in enumerate(rows) if _could_be_header(row.cells, width)}
    counts = Counter[tuple[int, str]]()
    for cells, copies in Counter(full.values()).items():
        # Two equal rows may be a header and its repeat.
        counts.update({cell: max(copies - 1, 1) for cell in enumerate(cells) if cell[1]})
    recurring = {i: sum(counts[cell] > 1 for cell in enumerate(full[i])) for i in full}
    usual = max(recurring.values(), default=0)
    first = next((i for i in full if 2 * recurring[i] >= usual), 0)
    names = [i for i in full if i < first] or ([first] if has_header or not usual else [])
    index = max(reversed(names), key=lambda i: _name_score(rows[i].cells, label), default=None)
    if index is None or has_header is False:
        return TableStart(None, 0, has_numbers=False)
    if index + 1 >= len(rows):
        raise ValueError("it holds no rows under its header")
    return TableStart(rows[index], index + 1, has_numbers=False)


def _could_be_header(cells: list[str], width: int) -> bool:
    """Whether a row has enough cells to be the header, which may lack a name for the row ids."""
    is_full = len(cells) > 1 and 2 * sum(map(bool, cells)) >= width + (width > 2)
    return (
        is_full
        and not cells[0].startswith("@")
        and len(trimmed(cells, width)) in (width - 1, width)
    )


def _name_score(cells: list[str], label: str | None) -> tuple[bool, int]:
    """How much a row looks like a header. A row of units has signs and brackets, not words."""
    return label in cells, len({cell for cell in cells if re.match(r"#? ?[^\W\d][^/]*$", cell)})


def _is_numeric_header(
    row: TableRow, numbers: list[str], columns: int, below: Sequence[TableRow], label: str | None
) -> bool:
    """Whether a first row that has numbers is a header, as one of years or of wavelengths is."""
    others = {cell for _, cells in below for cell in cells}
    words = [
        cell
        for cell in row.cells
        if not (is_number(cell) or is_missing_mark(cell) or cell in others)
    ]
    if label in words:
        return True
    if not all(number.isdecimal() and len(number) < 10 for number in numbers):
        return False
    if words and 2 * len(numbers) < columns:
        return True
    if not _is_series(numbers) or any(_is_series(cells[-len(numbers) :]) for _, cells in below[:2]):
        return False
    is_from_pandas = numbers[:2] == ["0", "1"] and (len(numbers) > 3 or bool(words))
    if is_from_pandas or (words and len(numbers) < columns) or not row.cells[0]:
        return True
    is_unlike = not any(cell.isdecimal() for _, cells in below for cell in cells)
    if len(numbers) < 3 and not (numbers == ["0", "1"] and is_unlike):
        return False
    raise ValueError(
        f"line {row.line} could be a header or an example; add --header or --no-header"
    )


def _is_series(cells: list[str]) -> bool:
    """Whether the cells are whole numbers that rise by equal steps."""
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return False
    steps = set(np.diff([int(cell) for cell in cells]))
    return len(steps) == 1 and steps.pop() > 0


def _refuse_header_of_other_width(row: TableRow, width: int) -> None:
    if (
        len(row.cells) > 1
        and 2 * sum(map(bool, row.cells)) >= width
        and not is_note(row.cells, width)
    ):
        raise ValueError(
            f"line {row.line} names {len(row.cells)} columns, but the rows have {width} values; "
            "if commas mark decimals, separate the columns with semicolons"
        )
