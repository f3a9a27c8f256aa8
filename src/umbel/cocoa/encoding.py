"""Turns a table's rows into numbers: fills the gaps, and gives each category a column."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from umbel.arrays import Floats
from umbel.datasets.cells import fold_spelling, is_missing_mark
from umbel.datasets.dataset import Dataset, TableSchema
from umbel.units import format_count, format_some

GAP = ""
"""The category of a cell that has no value."""
_MANY_CODES = 10


@dataclass(frozen=True, slots=True)
class TableEncoding:
    """What was learned from the training rows, so that any other row is encoded as they were."""

    schema: TableSchema
    fills: tuple[float, ...]
    """For each numeric column, the value for a gap: its median."""
    categories: tuple[tuple[str, ...], ...]
    """For each categorical column, the categories that have a weight."""

    @classmethod
    def fit(cls, dataset: Dataset) -> Self | None:
        """Learn the encoding of a table. Return None for LIBSVM, which needs none."""
        if dataset.schema is None:
            return None
        fills = _imputer().fit(dataset.features).statistics_ if dataset.schema.numeric else ()
        columns = () if dataset.categories is None else dataset.categories.T
        return cls(dataset.schema, tuple(map(float, fills)), tuple(map(_categories_in, columns)))

    def transform(self, dataset: Dataset) -> tuple[Floats, Any]:
        """Return the numbers without gaps, and the categories' sparse 0/1 columns or None."""
        numbers, indicators = dataset.features, None
        if np.isnan(numbers).any():
            numbers = _imputer().fit([self.fills]).transform(numbers)
        if dataset.categories is not None:
            encoder = OneHotEncoder(
                categories=[list(known) for known in self.categories], handle_unknown="ignore"
            )
            indicators = encoder.fit_transform(np.array(self._respelled(dataset), object).T)
        return numbers, indicators

    def feature_names(self) -> tuple[str, ...]:
        """Name the columns that `transform` returns, as in `age` and `sex=female`."""
        indicators = (
            f"{column.title}={category or '(no value)'}"
            for column, known in zip(self.schema.categorical, self.categories, strict=True)
            for category in known
        )
        return (*(column.title for column in self.schema.numeric), *indicators)

    def describe_gaps(self, dataset: Dataset) -> list[str]:
        """Return a remark for each numeric column that has gaps in these rows."""
        gaps = np.isnan(dataset.features).sum(axis=0).tolist()
        return [
            f"filled {format_count(count, 'gap')} in column {column} with the median, {fill:.6g}"
            for column, count, fill in zip(self.schema.numeric, gaps, self.fills, strict=True)
            if count
        ]

    def describe_categories(self) -> list[str]:
        """Return a remark for each categorical column."""
        return [
            f"encoded column {column} as {len(known):,} categories"
            + (", of which one is for its gaps" if GAP in known else "")
            for column, known in zip(self.schema.categorical, self.categories, strict=True)
        ]

    def describe_unknown(self, dataset: Dataset) -> list[str]:
        """Return a remark for each column in which these rows have a category without a weight."""
        remarks, columns = [], self._respelled(dataset)
        for column, known, cells in zip(
            self.schema.categorical, self.categories, columns, strict=True
        ):
            if unknown := sorted(set(cells) - set(known)):
                listed = format_some([f'"{cell[:40]}"' if cell else "a gap" for cell in unknown])
                remarks.append(
                    f"column {column} has values that training never saw, and that add nothing "
                    f"to the score: {listed}"
                )
        return remarks

    def _respelled(self, dataset: Dataset) -> list[list[str]]:
        """Return each categorical column, with its cells spelled as the known categories are."""
        columns = () if dataset.categories is None else dataset.categories.T
        return [_respell(*pair) for pair in zip(columns, self.categories, strict=True)]


def _imputer() -> Any:
    return SimpleImputer(strategy="median", keep_empty_features=True)


def _categories_in(cells: NDArray[Any]) -> tuple[str, ...]:
    """Return the commonest spelling of each category.

    If many texts differ only in case, they are codes such as aB and Ab, and all are kept.
    """
    spellings = [_gap_or(cell) for cell, _ in Counter(cells).most_common()]
    commonest = {fold_spelling(spelling): spelling for spelling in reversed(spellings)}
    are_codes = len(set(spellings)) - len(commonest) > _MANY_CODES
    return tuple(sorted(set(spellings) if are_codes else commonest.values()))


def _respell(cells: NDArray[Any], known: Sequence[str]) -> list[str]:
    exact, by_folded = set(known), {fold_spelling(category): category for category in known}
    texts = {cell: _gap_or(cell) for cell in set(cells)}
    spelled = {
        cell: text if text in exact else by_folded.get(fold_spelling(text), text)
        for cell, text in texts.items()
    }
    return [spelled[cell] for cell in cells]


def _gap_or(cell: str) -> str:
    """Write all marks for a missing value alike. "-" stays, since it may be the opposite of "+"."""
    return GAP if is_missing_mark(cell) and cell != "-" else cell
