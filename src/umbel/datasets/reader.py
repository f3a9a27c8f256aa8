"""Reads a file of examples, in whichever format it has."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from umbel.datasets.columns import read_table
from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.datasets.libsvm import is_libsvm, read_libsvm
from umbel.errors import InputError
from umbel.files import read_text
from umbel.units import format_count, format_some

MOST_BYTES = 4 * 10**9


def read_dataset(
    file: Path,
    label: str | None = None,
    *,
    drop: Sequence[str] = (),
    decimal: str | None = None,
    skip_broken_rows: bool = False,
) -> Dataset:
    """Read LIBSVM or a table. docs/data.md gives the rules.

    `label` and `drop` are columns, by name or by number from 1. The label is by default the last.
    """
    file = file.expanduser()
    if decimal not in (None, ".", ","):
        raise InputError(f'--decimal is "{decimal}"; give "." or ","')
    if file.is_file() and file.stat().st_size > MOST_BYTES:
        raise InputError(f"{file} is over 4 GB; load it in Python, and use umbel.estimators")
    lines = re.split(r"\r\n|\r|\n", read_text(file))
    broken = BrokenRows(skip=skip_broken_rows)
    try:
        if not is_libsvm(lines):
            dataset = read_table(lines, label, drop, decimal, broken)
        elif label is not None or drop or decimal:
            raise ValueError(
                "it is in LIBSVM's format, where --label, --drop and --decimal have no use"
            )
        else:
            dataset = read_libsvm(lines, broken)
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None
    if broken.causes:
        causes = [f"line {line} {cause}" for line, cause in sorted(broken.causes.items())]
        skipped = f"skipped {format_count(len(causes), 'broken row')}: {format_some(causes, 3)}"
        if not len(dataset.labels):
            raise InputError(f"{file} has no example left; {skipped}")
        dataset = replace(dataset, remarks=(*dataset.remarks, skipped))
    return replace(dataset, remarks=tuple(f"{file.name}: {text}" for text in dataset.remarks))
