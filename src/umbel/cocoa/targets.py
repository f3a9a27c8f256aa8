"""Converts the labels of a data file to the numbers that a loss takes."""

import contextlib
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.datasets.dataset import Dataset
from umbel.errors import InputError
from umbel.spelling import suggest
from umbel.units import format_some


class Targets(NamedTuple):
    """The loss to use, and the target y of each example."""

    loss: str
    values: Floats
    positive: str | None
    """The label that becomes 1, while all others become -1. None for regression."""


def read_targets(dataset: Dataset, loss: str | None, positive: str | None, source: str) -> Targets:
    """Convert a data set's labels.

    Without a `loss`, numeric labels with more than two values get ridge, and others logistic.
    """
    classes, first, codes = np.unique(dataset.labels, return_index=True, return_inverse=True)
    are_numbers = classes.dtype == float
    if loss is None:
        loss = "ridge" if are_numbers and len(classes) > 2 and positive is None else "logistic"
    if loss == "ridge" and are_numbers and positive is None:
        return Targets(loss, dataset.labels, None)
    names = [_name(label) for label in classes]
    if len(names) == 1:
        raise InputError(f'{source}: every label is "{names[0]}"; name another column with --label')
    if positive is None and len(names) > 2:
        rarest_first = np.argsort(np.bincount(codes), kind="stable")
        listed = [f'"{names[c]}" (line {dataset.lines[first[c]]})' for c in rarest_first]
        needed = "numbers, or two classes" if loss == "ridge" else "two classes"
        raise InputError(
            f"{source} has {len(names):,} different labels, and --loss {loss} needs "
            f"{needed}: {format_some(listed)}; "
            "mend them, choose another --label, or pick one class with --positive"
        )
    positive = names[-1] if positive is None else str(positive).strip()
    if are_numbers:
        with contextlib.suppress(ValueError):
            positive = _name(float(positive))
    if positive not in names:
        hint = suggest(positive, names, "the labels are")
        raise InputError(f'--positive is "{positive}", which is no label of {source}; {hint}')
    return Targets(loss, np.where(codes == names.index(positive), 1.0, -1.0), positive)


def _name(label: object) -> str:
    return f"{label:.15g}" if isinstance(label, float) else str(label)
