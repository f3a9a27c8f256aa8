"""Converts the labels of a data file to the numbers that a loss takes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.datasets.cells import fold_spelling
from umbel.datasets.dataset import Dataset
from umbel.errors import InputError
from umbel.spelling import suggest
from umbel.units import format_some

MAX_CLASSES = 1000
_FEW_CLASSES, _MAX_NUMBERED_CLASSES = 20, 100
_MIN_ROWS_PER_CLASS = 3
_MAX_IMBALANCE = 10


class Targets(NamedTuple):
    """The loss to use, and the target y of each example."""

    loss: str
    values: Floats
    """Numbers to predict; or -1 and 1 for two classes; or for more, an index into `classes`."""
    classes: tuple[str, ...] = ()
    """Empty for regression. Of two classes, the second is the one that becomes 1."""
    remarks: tuple[str, ...] = ()

    @property
    def outputs(self) -> int:
        """How many scores the model gives for an example."""
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def codes(self) -> NDArray[np.intp]:
        """The index of each example's class."""
        return (self.values if self.outputs > 1 else self.values > 0).astype(np.intp)


def read_targets(dataset: Dataset, loss: str | None, positive: str | None, source: str) -> Targets:
    """Convert a data set's labels. Without a `loss`, classes get logistic, and quantities ridge."""
    labels, first, codes, counts = np.unique(
        dataset.labels, return_index=True, return_inverse=True, return_counts=True
    )
    are_numbers, remarks = labels.dtype == float, []
    if loss is None:
        are_quantities = are_numbers and positive is None and not _are_classes(labels, counts)
        loss = "ridge" if are_quantities else "logistic"
        remarks.append(f"with no --loss, these labels get {loss}")
        if are_numbers and positive is None and 2 < len(labels) <= _MAX_NUMBERED_CLASSES:
            remarks[0] += _other_reading(labels, loss)
    if loss == "ridge" and are_numbers and positive is None:
        return Targets(loss, dataset.labels, remarks=tuple(remarks))
    names = [_name(label) for label in labels]
    if len(names) == 1:
        raise InputError(f'{source}: every label is "{names[0]}"; name another column with --label')
    if positive is not None or len(names) == 2:
        index = -1 if positive is None else _find_positive(positive, names, are_numbers, source)
        negative = names[index - 1] if len(names) == 2 else f"not {names[index]}"
        values = np.where(codes == index % len(names), 1.0, -1.0)
        return Targets(loss, values, (negative, names[index]), tuple(remarks))
    rarest_first = np.argsort(counts, kind="stable")[: MAX_CLASSES + 1].tolist()
    listed = {c: f'"{names[c][:40]}" (line {dataset.lines[first[c]]})' for c in rarest_first}
    if fault := _fault_in_classes(names, counts, loss, listed):
        raise InputError(f"{source} has {len(names):,} different labels, {fault}")
    if lone := [text for c, text in listed.items() if counts[c] == 1]:
        remarks.append(f"only one row has the label {format_some(lone)}; mend it if it is a typo")
    return Targets(loss, codes.astype(float), tuple(names), tuple(remarks))


def _are_classes(labels: Floats, counts: NDArray[np.intp]) -> bool:
    """Whether numeric labels are class numbers, and not quantities.

    They are if a few whole numbers recur, or if many count up from 0 or 1 and none is rare.
    """
    if len(labels) <= 2:
        return True
    if (labels % 1).any() or counts.mean() < _MIN_ROWS_PER_CLASS:
        return False
    counts_up = labels[0] in (0, 1) and labels[-1] - labels[0] < len(labels)
    is_balanced = counts.max() < _MAX_IMBALANCE * counts.min()
    limit = _MAX_NUMBERED_CLASSES if counts_up and is_balanced else _FEW_CLASSES
    return len(labels) <= limit and not _are_mostly_unique(counts)


def _are_mostly_unique(counts: NDArray[np.intp]) -> bool:
    return bool((counts == 1).mean() > 0.5)


def _other_reading(labels: Floats, loss: str) -> str:
    """Say how to read numeric labels the other way, where both readings are possible."""
    if loss == "logistic":
        return f", as {len(labels)} classes; if they are quantities, give --loss ridge"
    return "" if (labels % 1).any() else "; if they are classes, give --loss logistic"


def _fault_in_classes(
    names: Sequence[str], counts: NDArray[np.intp], loss: str, listed: Mapping[int, str]
) -> str | None:
    """Say why more than two labels cannot be classes. `listed` has the rarest first."""
    if len(names) > MAX_CLASSES or _are_mostly_unique(counts):
        cause = f"over {MAX_CLASSES:,}" if len(names) > MAX_CLASSES else "most of them only once"
        return (
            f"{cause}: {format_some(list(listed.values()))}; name a column of classes with "
            "--label, or for quantities, give --loss ridge"
        )
    if twins := _find_twins(names, counts):
        rarer, other = (listed[code] for code in twins)
        return f"of which two are spelled nearly alike: {rarer} and {other}; mend or rename one"
    if loss != "logistic":
        needed = "numbers, or two classes" if loss == "ridge" else "two classes"
        return (
            f"and --loss {loss} needs {needed}: {format_some(list(listed.values()))}; "
            "give --loss logistic, or pick one class with --positive"
        )
    return None


def _find_twins(names: Sequence[str], counts: NDArray[np.intp]) -> tuple[int, int] | None:
    """Return two labels that seem to be spellings of one, the rarer first.

    Among many classes, two that are about equally common, as "a" and "A" may be, are left alone.
    """
    are_many = len(set(map(fold_spelling, names))) > 4
    seen: dict[str, int] = {}
    for code in np.argsort(counts, kind="stable").tolist():
        rarer = seen.setdefault(fold_spelling(names[code]), code)
        if rarer != code and not (are_many and 2 * counts[rarer] > counts[code]):
            return rarer, code
    return None


def _find_positive(positive: object, names: Sequence[str], are_numbers: bool, source: str) -> int:
    wanted = str(positive).strip()
    if are_numbers:
        with contextlib.suppress(ValueError):
            wanted = _name(float(wanted))
    if wanted not in names:
        hint = suggest(wanted, names, "the labels are")
        raise InputError(f'--positive is "{wanted}", which is no label of {source}; {hint}')
    return names.index(wanted)


def _name(label: object) -> str:
    return f"{label:.15g}" if isinstance(label, float) else str(label)
