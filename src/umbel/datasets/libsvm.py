"""LIBSVM's format: a label, and then `index:value` for each feature that is not zero."""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from umbel.datasets.cells import as_labels
from umbel.datasets.dataset import BrokenRows, Dataset

MOST_FEATURES = 100_000_000

_PAIR = r"\s+(qid|\d+):[^\s:,;]+"
_EXAMPLE = re.compile(rf"\s*[^\s:]+({_PAIR})+\s*")
_Row = tuple[int, str, str]
"""A line's number, its label and its pairs."""


def is_libsvm(lines: Sequence[str]) -> bool:
    """Whether most of the first lines with more than a label look like it."""
    sample = [
        f"{label} {pairs}" for _, label, pairs in islice((r for r in _rows(lines) if r[2]), 20)
    ]
    return 2 * sum(bool(_EXAMPLE.fullmatch(line)) for line in sample) >= max(len(sample), 1)


def read_libsvm(lines: Sequence[str], broken: BrokenRows) -> Dataset:
    """Read the lines. Indices count from 1, unless one of them is 0."""
    rows = list(_rows(lines))
    try:
        features = _parse(rows)
    except ValueError:
        for line, cause in _faults(rows):
            broken.add(line, cause)
        rows = [row for row in rows if row[0] not in broken.causes]
        features = _parse(rows)
    return Dataset(
        features=features,
        labels=as_labels([label for _, label, _ in rows], "."),
        lines=np.array([line for line, _, _ in rows]),
        feature_names=None,
    )


def _rows(lines: Sequence[str]) -> Iterator[_Row]:
    for number, line in enumerate(lines, start=1):
        if words := line.partition("#")[0].split(maxsplit=1):
            yield number, words[0], "".join(words[1:])


def _parse(rows: Sequence[_Row]) -> Any:
    from sklearn.datasets import load_svmlight_file

    if any(":" in label for _, label, _ in rows):
        raise ValueError("it has no label")
    text = "".join(f"0 {pairs}\n" for _, _, pairs in rows)  # the library reads no text as a label
    try:
        features, _ = load_svmlight_file(io.BytesIO(text.encode()), zero_based="auto")
    except OverflowError:
        features = None
    if features is None or features.shape[1] > MOST_FEATURES:
        raise ValueError(f"an index is above {MOST_FEATURES:,}")
    if not np.isfinite(features.data).all():
        raise ValueError("a value is not finite")
    return features


def _faults(rows: Sequence[_Row]) -> Iterator[tuple[int, str]]:
    """The library names no line, so halve the rows until it refuses just one."""
    try:
        _parse(rows)
    except ValueError as error:
        if len(rows) > 1:
            yield from _faults(rows[: len(rows) // 2])
            yield from _faults(rows[len(rows) // 2 :])
            return
        ((line, _, pairs),) = rows
        odd = [pair for pair in pairs.split() if not re.fullmatch(r"\w+:[-+.\w]+", pair)]
        cause = f'"{odd[0][:40]}" is not index:value' if odd else str(error).rstrip(".")
        yield line, f"is not a LIBSVM example: {cause}"
