"""Reads a file of examples, in whichever format it has."""

from collections.abc import Sequence
from dataclasses import replace

from umbel.datasets.columns import read_table
from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.datasets.libsvm import is_libsvm, read_libsvm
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
) -> Dataset:
    """Read LIBSVM or a table. docs/data.md gives the rules.

    `label` and `drop` are columns, by name or by number from 1. The label is by default the last.
    """
    file = user_path(source, "the data")
    if decimal not in (None, ".", ","):
        raise InputError(f'--decimal is "{decimal}"; give "." or ","')
    text, broken = read_text(file, EXAMPLES), BrokenRows(skip=skip_broken_rows)
    try:
        with refusing_memory_errors("it"):
            if not is_libsvm(text):
                dataset = read_table(text, label, drop, decimal, header, broken)
            elif label is not None or drop or decimal or header:
                raise ValueError(
                    "it is in LIBSVM's format, where --label and the flags for tables have no use"
                )
            else:
                dataset = read_libsvm(text, broken)
    except (ValueError, InputError) as error:
        raise InputError(f"{file}: {error}") from None
    if broken.count:
        if not len(dataset.labels):
            raise InputError(f"{file} has no example left; {broken.remark()}")
        dataset = replace(dataset, remarks=(*dataset.remarks, broken.remark()))
    return replace(dataset, remarks=tuple(f"{file.name}: {each}" for each in dataset.remarks))
