"""Decides what each column of a table is: numbers, categories, the label, or of no use."""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

import numpy as np

from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.datasets.table import MAX_TYPO_SHARE, ParsedTable

_ID = re.compile(
    r"#|(s\.? ?)?(?-i:[Nn]o)\.?|nr\.?|idx|index|row|unnamed: ?0|(?-i:.*[a-z]I[dD])"
    r"|(.*[ _.-]|user|customer|patient|sample|row)?id",
    re.IGNORECASE,
)
_SERIAL_NUMBER = re.compile(
    r"ticket|serial|invoice|(ticket|serial|invoice|order|account|record|case|phone|customer"
    r"|patient|row|sample)[ _.-]?(number|num|no|nr|code)\.?",
    re.IGNORECASE,
)
_MONTH = r"(\d{1,2}|[^\W\d]{3,9}\.?)"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]{_MONTH}[-/.]\d{{1,2}}|\d{{1,2}}[-/. ]{_MONTH}[-/. ](\d\d){{1,2}}"
    rf"|{_MONTH} \d{{1,2}}, \d{{4}})([T ,].*)?"
)
_MAX_NUMBERED_CATEGORIES = 20  # as in 0, 1, 2, 3+
_MAX_MARKERS = 3  # a column of readings may have a few texts such as ERR or <5
_ALWAYS_FEW = 10  # so many different texts are categories if any of them repeats


class ColumnKind(Enum):
    """What a column holds. The value ends the sentence that says why it is left out."""

    NUMBERS = "holds numbers"
    CATEGORIES = "holds categories"
    EMPTY = "is empty"
    CONSTANT = "has only one value"
    ROW_IDS = "holds row ids"
    DATES = "holds dates"
    TEXT = "holds text"
    UNIQUE_TEXT = "holds ids or free text"


def choose_columns(
    table: ParsedTable,
    label: str | None,
    drop: Sequence[str],
    *,
    is_mixed: bool,
    decimal: str | None,
    broken: BrokenRows,
) -> Dataset:
    """Return the label and the useful columns. Each column that is left out gets a remark.

    With `is_mixed`, columns may hold categories and have gaps. Otherwise only numbers are used.
    """
    columns, dropped = table.columns, {table.find(name, "--drop") for name in drop}
    usable = [
        index
        for index, column in enumerate(columns)
        if index not in dropped and (column.name or not table.is_empty[index])
    ]
    if not (filled := [index for index in usable if not table.is_empty[index]]):
        raise ValueError("no column is left for the label")
    target = filled[-1] if label is None else table.find(label, "--label")
    kind_of = _mixed_kind if is_mixed else _plain_kind
    kinds = {index: kind_of(table, index) for index in usable if index != target}

    def having(*wanted: ColumnKind) -> list[int]:
        return [index for index, kind in kinds.items() if kind in wanted]

    ids = [c for c in having(ColumnKind.NUMBERS) if _holds_ids(table, c, c == usable[0], is_mixed)]
    if len(ids) < len(having(ColumnKind.NUMBERS, ColumnKind.CATEGORIES)):  # a lone one may count up
        kinds |= dict.fromkeys(ids, ColumnKind.ROW_IDS)
    numeric, categorical = having(ColumnKind.NUMBERS), having(ColumnKind.CATEGORIES)
    if not (numeric or categorical):
        wanted = "numbers or categories" if is_mixed else "numbers"
        raise ValueError(f"it has no column of {wanted} beside the label, column {columns[target]}")
    remarks = []
    if label is None:
        last = columns[target] if columns[target].name else f"number {columns[target]}"
        remarks.append(f"the label is the last column, {last}")
    remarks += [
        f"left out column {columns[index]}: it {kinds[index].value}"
        for index in sorted(kinds.keys() - {*numeric, *categorical})
    ]
    dataset = table.dataset(
        numeric,
        categorical,
        target,
        is_label_numeric=table.is_numeric[target] and kind_of(table, target) is ColumnKind.NUMBERS,
        allows_gaps=is_mixed,
        decimal=decimal,
        broken=broken,
    )
    return replace(dataset, remarks=(*dataset.remarks, *remarks))


def _plain_kind(table: ParsedTable, column: int) -> ColumnKind:
    if table.is_empty[column]:
        return ColumnKind.EMPTY
    return ColumnKind.NUMBERS if table.is_numeric[column] else ColumnKind.TEXT


def _mixed_kind(table: ParsedTable, column: int) -> ColumnKind:
    if table.is_empty[column]:
        return ColumnKind.EMPTY
    texts = table.texts_in(column)
    if not texts or _holds_readings(table, column, texts):
        return ColumnKind.NUMBERS
    codes = table.grid.codes[:, column]
    filled = codes[~table.is_missing[codes]]
    if 2 * sum(n for text, n in texts.items() if _DATE.fullmatch(text)) > len(filled):
        return ColumnKind.DATES
    if len(np.unique(codes)) == 1:
        return ColumnKind.CONSTANT
    distinct = len(np.unique(filled))
    is_unique = distinct == len(filled) or distinct > max(len(filled) / 2, _ALWAYS_FEW)
    return ColumnKind.UNIQUE_TEXT if is_unique else ColumnKind.CATEGORIES


def _holds_readings(table: ParsedTable, column: int, texts: dict[str, int]) -> bool:
    """Whether a column with these texts is one of numbers, with typos or failed readings in it.

    The alternative is that its numbers are only names, as in 1, 2, 3+ or in 333960, PC 17000.
    """
    values = table.rough_values[table.grid.codes[:, column]]
    if not len(numbers := np.unique(values[~np.isnan(values)])):
        return False
    are_whole = not (numbers % 1).any()
    if are_whole and len(numbers) <= _MAX_NUMBERED_CATEGORIES and min(texts.values()) > 1:
        return False
    if len(texts) <= _MAX_MARKERS and len(table.gap_words(column)) == len(texts):
        return True
    has_few_typos = sum(texts.values()) <= MAX_TYPO_SHARE * len(values)
    return bool(table.is_numeric[column]) and (
        has_few_typos or not are_whole or len(texts) <= _MAX_MARKERS
    )


def _holds_ids(table: ParsedTable, column: int, is_first: bool, is_mixed: bool) -> bool:
    """Whether a column of numbers holds row ids.

    Those are distinct whole numbers under a name such as "id", or an unnamed first column that
    counts the rows.
    """
    name = table.columns[column].name
    is_named = _ID.fullmatch(name) or (is_mixed and _SERIAL_NUMBER.fullmatch(name))
    if not (is_named or (is_first and not name)):
        return False
    values = table.rough_values[table.grid.codes[:, column]]
    if is_mixed:
        values = values[~np.isnan(values)]
    if (values % 1 != 0).any() or len(np.unique(values)) < 0.9 * len(values):
        return False
    counts_rows = len(values) > 4 and values[0] in (0, 1) and (np.diff(values) == 1).mean() > 0.9
    return bool(name) or bool(counts_rows)
