"""Reads LIBSVM's format: a label, and then `index:value` for each feature that is not zero."""

import io
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from umbel.datasets.cells import as_labels, is_missing_mark, is_number
from umbel.datasets.dataset import BrokenRows, Dataset
from umbel.memory import check_memory
from umbel.scanning import SAMPLE_LINES, NumberedLine, nonblank_blocks, nonblank_lines

MAX_FEATURES = 100_000_000

_PAIR = r" (qid|\d+):([^\s:,;]+|-?\d+,\d+)"
_EXAMPLE = re.compile(rf"[^\s:]+({_PAIR})+")
_SAMPLE_ROWS, _SAMPLE_PAIRS = 20, 1000
_BYTES_PER_PAIR, _BYTES_PER_ROW = 40, 50  # peak memory
_BYTES_PER_WORD = 200  # as Python's objects: a distinct label, or a pair of the line being parsed
_LibsvmRow = tuple[int, str, str]
"""A line's number, its label and its pairs."""


def is_libsvm(text: str) -> bool:
    """Whether most of the first lines look like LIBSVM. Lines with only a label are ignored."""
    rows = (row for row in _rows(islice(nonblank_lines(text), SAMPLE_LINES)) if row[2])
    sample = [
        " ".join([label, *pairs.split(maxsplit=_SAMPLE_PAIRS)[:_SAMPLE_PAIRS]])
        for _, label, pairs in islice(rows, _SAMPLE_ROWS)
    ]
    return 2 * sum(bool(_EXAMPLE.fullmatch(line)) for line in sample) >= max(len(sample), 1)


def read_libsvm(text: str, broken: BrokenRows) -> Dataset:
    """Read the text, a block of lines at a time. Indices count from 1, unless one of them is 0."""
    from scipy import sparse

    pair_count = text.count(":")
    check_memory(
        pair_count * _BYTES_PER_PAIR + min(text.count("\n"), pair_count) * _BYTES_PER_ROW, "it"
    )
    is_label, parts = _label_test(text), []
    names: defaultdict[str, int] = defaultdict(count().__next__)
    lines, codes = array("q"), array("i")
    for block in nonblank_blocks(text):
        rows = list(_labelled(_rows(block), is_label, broken))
        try:
            parts.append(_parse(rows))
        except (ValueError, OverflowError):
            rows = list(_valid_rows(rows, broken))
            parts.append(_parse(rows))
        lines.extend([line for line, _, _ in rows])
        codes.extend([names[label] for _, label, _ in rows])
    width = max(part.shape[1] for part in parts)
    for part in parts:
        part.resize(part.shape[0], width)
    features = sparse.vstack(parts, "csr")
    if is_from_one := bool(features.nnz and features.indices.min() > 0):
        arrays = features.data, features.indices - 1, features.indptr
        features = sparse.csr_matrix(arrays, shape=(len(lines), width - 1))
    return Dataset(
        features=features,
        labels=as_labels(list(names), np.asarray(codes)),
        lines=np.asarray(lines),
        feature_names=None,
        is_from_one=is_from_one,
    )


def _rows(lines: Iterable[NumberedLine]) -> Iterator[_LibsvmRow]:
    for number, line in lines:
        if words := line.partition("#")[0].split(None, 1):
            yield number, words[0], words[1] if len(words) > 1 else ""


def _label_test(text: str) -> Callable[[str], bool]:
    """A function that tells whether a line's first word is a label.

    If most first words are numbers, only numbers are labels. Otherwise, a label is any word that
    is followed by pairs somewhere in the file.
    """
    counts = Counter[str]()
    for block in nonblank_blocks(text):
        counts.update([label for _, label, pairs in _rows(block) if pairs])
        check_memory(len(counts) * _BYTES_PER_WORD, "it")
    if 2 * sum(n for label, n in counts.items() if is_number(label)) > counts.total():
        return is_number
    return lambda word: word in counts and not is_missing_mark(word)


def _labelled(
    rows: Iterable[_LibsvmRow], is_label: Callable[[str], bool], broken: BrokenRows
) -> Iterator[_LibsvmRow]:
    for row in rows:
        line, label, _ = row
        if not is_label(label):
            broken.add(line, f'begins with "{label[:40]}", which is no label')
        elif ":" in label:
            broken.add(line, "is not a LIBSVM example: it has no label")
        else:
            yield row


def _parse(rows: Sequence[_LibsvmRow]) -> Any:
    """Parse the rows into a sparse matrix, in which a pair's index is its column."""
    from sklearn.datasets import load_svmlight_file

    # scikit-learn accepts only numbers as labels, so each label is replaced with 0.
    content = "".join([f"0 {pairs}\n" for _, _, pairs in rows]).encode()
    check_memory(content.count(b" ") * _BYTES_PER_WORD // 2, "it")
    features, _ = load_svmlight_file(io.BytesIO(content), zero_based=True)
    if features.shape[1] > MAX_FEATURES + 1 or not np.isfinite(features.data).all():
        raise ValueError("an index or a value is too large")
    return features


def _valid_rows(rows: Iterable[_LibsvmRow], broken: BrokenRows) -> Iterator[_LibsvmRow]:
    """Yield the rows whose pairs are valid, and report the others.

    scikit-learn's errors name no line, and calling it for each line is a hundred times slower.
    """
    for row in rows:
        if cause := _fault_in(row[2]):
            broken.add(row[0], f"is not a LIBSVM example: {cause}")
        else:
            yield row


def _fault_in(pairs: str) -> str | None:
    last = -1
    for place, pair in enumerate(pairs.encode().split()):
        key, colon, number = pair.partition(b":")
        if colon and not place and key.startswith(b"qid"):
            continue
        try:
            index, value = int(key), float(number)
        except ValueError:
            return f'"{pair.decode()[:40]}" is not index:value'
        if index <= last:
            return "its indices must be sorted and distinct, from 0 or 1 up"
        if (last := index) > MAX_FEATURES:
            return f"an index is above {MAX_FEATURES:,}"
        if not math.isfinite(value):
            return "a value is not finite"
    return None
