"""Reads a file of examples, in whichever format it has."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from umbel.datasets.columns import choose_columns
from umbel.datasets.dataset import BrokenRows, Dataset, TableSchema
from umbel.datasets.libsvm import is_libsvm, read_libsvm
from umbel.datasets.rows import split_table
from umbel.datasets.schema import read_by_schema
from umbel.datasets.table import ParsedTable
from umbel.errors import InputError
from umbel.files import EXAMPLES, File, read_text, user_path
from umbel.memory import refusing_memory_errors


def read_dataset(
    source: File,
    label: str | None = None,
    *,
    drop: Sequence[str] = (),
    decimal: str | None = None,
    header: bool | None = None,
    skip_broken_rows: bool = False,
    is_mixed: bool = False,
) -> Dataset:
    """Read LIBSVM or a table. docs/data.md gives the rules.

    `label` and `drop` are columns, by name or by number from 1. The label is by default the last.
    With `is_mixed`, a table's categories and gaps are kept, for a caller that can encode them.
    """

    def parse(text: str, broken: BrokenRows) -> Dataset:
        if is_libsvm(text):
            return _read_libsvm(text, broken, label is not None or any((drop, decimal, header)))
        table = ParsedTable(split_table(text, label, header, broken))
        return choose_columns(table, label, drop, is_mixed=is_mixed, decimal=decimal, broken=broken)

    return _read(source, parse, decimal, skip_broken_rows)


def read_new_rows(
    source: File,
    schema: TableSchema | None,
    *,
    decimal: str | None = None,
    header: bool | None = None,
    skip_broken_rows: bool = False,
) -> Dataset:
    """Read rows for a model that was trained on a table with `schema`, or with None, on LIBSVM."""

    def parse(text: str, broken: BrokenRows) -> Dataset:
        if is_libsvm(text) != (schema is None):
            trained_on = "a table" if schema else "a LIBSVM file"
            raise ValueError(f"the model was trained on {trained_on}, so give it {trained_on}")
        if schema is None:
            return _read_libsvm(text, broken, any((decimal, header)))
        return read_by_schema(text, schema, decimal, header, broken)

    return _read(source, parse, decimal, skip_broken_rows)


def _read_libsvm(text: str, broken: BrokenRows, has_table_flags: bool) -> Dataset:
    if has_table_flags:
        raise ValueError(
            "it is in LIBSVM's format, where --label and the flags for tables have no use"
        )
    return read_libsvm(text, broken)


def _read(
    source: File,
    parse: Callable[[str, BrokenRows], Dataset],
    decimal: str | None,
    skip_broken_rows: bool,
) -> Dataset:
    """Parse a file, and name it in every error and remark."""
    file = user_path(source, "the data")
    if decimal not in (None, ".", ","):
        raise InputError(f'--decimal is "{decimal}"; give "." or ","')
    text, broken = read_text(file, EXAMPLES), BrokenRows(skip=skip_broken_rows)
    try:
        with refusing_memory_errors("it"):
            dataset = parse(text, broken)
    except (ValueError, InputError) as error:
        raise InputError(f"{file}: {error}") from None
    if broken.count:
        if not len(dataset.lines):
            raise InputError(f"{file} has no example left; {broken.remark()}")
        dataset = replace(dataset, remarks=(*dataset.remarks, broken.remark()))
    return replace(dataset, remarks=tuple(f"{file.name}: {each}" for each in dataset.remarks))
