"""Reads a table whose columns are known from training, so that nothing is inferred anew."""

import numpy as np

from umbel.datasets.dataset import BrokenRows, Dataset, TableColumn, TableSchema
from umbel.datasets.rows import CellGrid, split_table
from umbel.datasets.table import ParsedTable
from umbel.scanning import SEPARATORS, nonblank_lines
from umbel.spelling import fold_case, suggest
from umbel.units import format_count

_NO_HEADER = "give --no-header if its first row is an example; that row has"


def read_by_schema(
    text: str, schema: TableSchema, decimal: str | None, has_header: bool | None, broken: BrokenRows
) -> Dataset:
    """Read the schema's features, by name if both tables have a header, and else by place.

    The label is not read, and the table need not have it.
    """
    if has_header is None:
        has_header = schema.has_header
    features = [*schema.numeric, *schema.categorical]
    grid = _single_column(text, features[0], has_header, decimal) if len(features) == 1 else None
    table = ParsedTable(grid or split_table(text, features[0].name or None, has_header, broken))
    locate = _by_name if has_header and schema.has_header else _by_place
    places = [0] if grid else [locate(table, column, schema) for column in features]
    return table.dataset(
        places[: len(schema.numeric)],
        places[len(schema.numeric) :],
        None,
        is_label_numeric=False,
        allows_gaps=True,
        decimal=decimal,
        broken=broken,
    )


def _by_name(table: ParsedTable, column: TableColumn, schema: TableSchema) -> int:
    if table.columns[column.number - 1 : column.number] == [column]:
        return column.number - 1
    if len(found := table.named(column.name)) > 1:
        raise ValueError(f"{len(found)} columns are named {column}; leave only the model's one")
    if not found:
        hint = suggest(column.name, [other.name for other in table.columns], _NO_HEADER)
        raise ValueError(f"it lacks column {column}, which the model needs; {hint}")
    return found[0]


def _by_place(table: ParsedTable, column: TableColumn, schema: TableSchema) -> int:
    width = len(table.columns)
    if width == schema.width:
        return column.number - 1
    if width == schema.width - 1 and schema.label:
        return column.number - 1 - (column.number > schema.label.number)
    raise ValueError(
        f"it has {format_count(width, 'column')}; give the {schema.width:,} that the model's "
        "table had, in the same order, with or without the label"
    )


def _single_column(
    text: str, column: TableColumn, has_header: bool, decimal: str | None
) -> CellGrid | None:
    """Return the cells of a file that has only this column, and so no separator. Else None."""
    cells = ((number, line.strip().strip('"')) for number, line in nonblank_lines(text))
    first_line, top = next(cells, (0, ""))
    has_separator = bool(set(top) & (set(SEPARATORS) - {decimal}))
    if not top or (fold_case(top) != fold_case(column.name) if has_header else has_separator):
        return None
    rows = list(cells) if has_header else [(first_line, top), *cells]
    if not rows:
        raise ValueError("it holds no rows under its header")
    lines, texts = zip(*rows, strict=True)
    codes = np.arange(len(rows), dtype=np.intc)[:, None]
    return CellGrid([top] if has_header else None, list(texts), codes, np.array(lines), ",", [])
