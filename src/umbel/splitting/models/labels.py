"""Matches the labels of examples to the outputs of a classifier."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.graph_network import AnyNetwork
from umbel.units import format_some

_MIN_CHECKED, _MAX_CHECKED = 10, 300  # how many examples `_check_order` runs
_TRAINED_ACCURACY, _MAX_SHORTFALL = 0.8, 0.2
_ADVICE = "give --classes with the label of each output"


def class_name(label: object) -> str:
    """Spell a label so that 1, 1.0 and "1" are the same class."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return text.strip()


def predicted_classes(outputs: Floats) -> Ints:
    """Return the class of each row. A single output is the probability of class 1 of two."""
    return np.asarray(outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5, int)


def with_classes(network: AnyNetwork, classes: Sequence[object] | None) -> AnyNetwork:
    """Name the network's outputs as --classes does. None leaves the network as it is."""
    if classes is None:
        return network
    names, count = tuple(map(class_name, classes)), max(network.sizes[-1], 2)
    if not len(names) == len(set(names)) == count:
        raise InputError(
            f"--classes is {format_some(names)}; give {count:,} different labels, in the order "
            "of the network's outputs"
        )
    return replace(network, classes=names)


def class_numbers(
    labels: Iterable[object], inputs: Floats, network: AnyNetwork
) -> tuple[Ints, tuple[str, ...]]:
    """Return the number of the output that stands for each label, and remarks.

    Without the model's own class names, labels that include 0 are the numbers of outputs. Any
    others must be as many as the outputs, and go to them in sorted order. Raises `ValueError` if
    that leaves a doubt.
    """
    given = list(map(class_name, labels))
    count, seen = max(network.sizes[-1], 2), set(given)
    names, is_sorted = [str(number) for number in range(count)], False
    if len(network.classes) == count:
        names = list(network.classes)
    elif len(seen) == count and seen != set(names):
        names, is_sorted = sorted(seen, key=_sorting_key), True
    elif len(seen) < count and not ("0" in seen and seen <= set(names)):
        raise ValueError(
            f"the network has {count:,} classes and the labels are only "
            f"{format_some(sorted(seen, key=_sorting_key))}, so it is unclear which output each "
            f"stands for; {_ADVICE}"
        )
    if unknown := sorted(seen - set(names)):
        raise ValueError(
            f"the network's classes are {format_some(names)}, and the labels include "
            f"{format_some(unknown)}; name the right column with --label"
        )
    numbers = {name: number for number, name in enumerate(names)}
    classes = np.array([numbers[label] for label in given])
    if not is_sorted:
        return classes, ()
    _check_order(classes, inputs, network, names)
    return classes, (f"outputs 0, 1... are taken to stand for the labels {format_some(names)}",)


def _check_order(classes: Ints, inputs: Floats, network: AnyNetwork, names: list[str]) -> None:
    """Raise `ValueError` if the network fits the labels well, but in another order than `names`."""
    if len(classes) < _MIN_CHECKED:
        return
    step = math.ceil(len(classes) / _MAX_CHECKED)
    predicted = predicted_classes(network(inputs[::step]))
    confusion = np.zeros((len(names), len(names)))
    np.add.at(confusion, (predicted, classes[::step]), 1 / len(predicted))
    outputs, order = linear_sum_assignment(confusion, maximize=True)
    best = confusion[outputs, order].sum()
    if best >= max(_TRAINED_ACCURACY, confusion.trace() + _MAX_SHORTFALL):
        raise ValueError(
            f"the network gets {confusion.trace():.0%} right if its outputs stand for "
            f"{format_some(names)}, and {best:.0%} if for "
            f"{format_some([names[each] for each in order])}; {_ADVICE}"
        )


def _sorting_key(label: str) -> tuple[float, str]:
    try:
        return float(label), ""
    except ValueError:
        return np.inf, label
