"""Finds the header, the row labels and the round trips among the rows of a latency matrix."""

from typing import NamedTuple

from umbel.fleet.matrix_cells import UNITS, is_number, is_value
from umbel.spelling import fold_case

_PAIR_HEADINGS = (["from", "to"], ["src", "dst"], ["source", "target"], ["source", "destination"])
_SUMMARY_WORDS = {"mean", "average", "avg", "median", "total", "sum"}


class MatrixRow(NamedTuple):
    """A line's number and its cells."""

    line: int
    cells: list[str]


class MatrixLayout(NamedTuple):
    """The parts of a matrix file."""

    title: str
    """The words above the numbers, other than nodes' names. They may state the unit."""
    header: list[str] | None
    labels: list[str] | None
    """The first cell of each row, if the rows begin with names."""
    rows: list[MatrixRow]
    """The round trips, without the labels."""


def find_layout(rows: list[MatrixRow]) -> MatrixLayout:
    """Separate the titles, the header and the row labels from the numbers, or raise ValueError."""
    units = [row for row in rows if _is_row_of_units(row)]
    skipped = {row.line for row in units}
    rows = [row for row in rows if row.line not in skipped and not _is_summary_row(row, rows[0])]
    first = next((index for index, row in enumerate(rows) if _holds_numbers(row)), None)
    if rows and [cell.lower() for cell in rows[0].cells[:2]] in _PAIR_HEADINGS:
        raise ValueError("it is a list of pairs; give a square table, or [[link]]s in a fleet file")
    if first is None or len(rows) < 2:
        raise ValueError("it holds no table of latencies; give a row and a column for each node")
    titles = (i for i in reversed(range(first)) if sum(not is_value(c) for c in rows[i].cells) > 1)
    title = next(titles, None)
    if title is not None and len(rows[title].cells) >= len(rows[first].cells) - 1:
        first = title + 1  # the rows between may be of nodes that measured nothing
    above, rows = rows[:first], rows[first:]
    while len(rows[-1].cells) == 1 and not is_value(rows[-1].cells[0]):
        rows.pop()  # a note under the table
    header = [cell for cell in above[-1].cells if cell] if above else None
    if _is_numbered_header(rows[0].cells, rows[1:]):
        header, rows = [cell for cell in rows[0].cells if cell], rows[1:]
    if (margin := min(_left_margin(cells, len(rows)) for _, cells in rows)) > 0:
        rows = [MatrixRow(line, cells[margin:]) for line, cells in rows]
    labels: list[str] | None = [cells[0] for _, cells in rows]
    assert labels is not None
    is_wide = all(len(cells) > len(rows) for _, cells in rows) and any(r.cells[-1] for r in rows)
    is_listed = header is not None and header[-len(labels) :] == labels
    is_text = 2 * sum(map(is_value, labels)) < len(labels)
    if is_text or (is_wide and (is_listed or _is_index_sequence(labels))):
        rows = [MatrixRow(line, cells[1:]) for line, cells in rows]
    else:
        labels = None
    if header and (header[-1].lower() in _SUMMARY_WORDS or _ends_in_notes(header, labels, rows)):
        header, rows = header[:-1], [MatrixRow(line, cells[: len(rows)]) for line, cells in rows]
    names = set(labels or (header if header and len(header) == len(rows) else ()))
    words = (cell for row in above + units for cell in row.cells if cell not in names)
    return MatrixLayout(" ".join(words), header, labels, rows)


def node_names(layout: MatrixLayout) -> tuple[tuple[str, ...] | None, list[int]]:
    """The nodes' names, if there are any, and the index of the column for each row's node."""
    size, labels = len(layout.rows), layout.labels
    fits = layout.header is not None and len(layout.header) in (size, size + bool(labels))
    header = layout.header[-size:] if layout.header and fits else None
    names = labels or header
    for index, name in enumerate(names or ()):
        if not name or (names and name in names[:index]):
            problem = f'two nodes are named "{name}"' if name else "a node has no name"
            raise ValueError(f"line {layout.rows[index].line}: {problem}")
    columns = list(range(size))
    known = {fold_case(name): column for column, name in enumerate(header or ())}
    if labels and any(fold_case(label) in known for label in labels):
        for row, label in zip(layout.rows, labels, strict=True):
            if fold_case(label) not in known:
                raise ValueError(f'line {row.line}: "{label}" has a row, but no column')
        exact = {name: column for column, name in enumerate(header or ())}
        columns = [exact.get(label, known[fold_case(label)]) for label in labels]
    return (tuple(names) if names else None), columns


def _holds_numbers(row: MatrixRow) -> bool:
    """Whether a row has round trips, and is not a title or a header."""
    filled = [cell for cell in row.cells[1:] if cell]
    has_number = any(map(is_number, row.cells[1:])) or is_value(row.cells[0] or "text")
    return has_number and 2 * sum(map(is_value, filled)) >= len(filled)


def _is_index_sequence(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2... or 1, 2, 3..., as programs label rows and columns."""
    numbers = [str(number) for number in range(len(cells) + 1)]
    return len(cells) > 1 and cells in (numbers[:-1], numbers[1:])


def _left_margin(cells: list[str], size: int) -> int:
    """How many empty cells can be cut from the start of a row, leaving at least `size` cells."""
    return min(next(index for index, cell in enumerate(cells) if cell), len(cells) - size)


def _ends_in_notes(header: list[str], labels: list[str] | None, rows: list[MatrixRow]) -> bool:
    """Whether the last column is no node's, and holds no numbers."""
    is_extra = labels is not None and header[-1] not in labels and set(labels) <= set(header)
    return is_extra and not any(is_number(cell) for r in rows for cell in r.cells[len(rows) :])


def _is_row_of_units(row: MatrixRow) -> bool:
    cells = [cell.strip("()[]") for cell in row.cells[1:] if cell]
    return len(cells) > 1 and len(set(cells)) == 1 and cells[0] in UNITS


def _is_summary_row(row: MatrixRow, first: MatrixRow) -> bool:
    return row is not first and row.cells[0].lower() in _SUMMARY_WORDS


def _is_numbered_header(cells: list[str], rows: list[MatrixRow]) -> bool:
    """Whether a row of numbers is the header of `rows`, with nodes that are named by numbers."""
    top = [cell for cell in cells if cell]
    names = top[-len(rows) :]
    if len(names) != len(rows) or not rows:
        return False
    are_ids = names == [row.cells[0] for row in rows]
    if len(top) > len(names):
        return are_ids and not is_value(top[0])
    # A symmetric table with a blank diagonal also begins with its first column.
    return _is_index_sequence(names) or (are_ids and not cells[0] and any(rows[0].cells[1:2]))
