"""Loads the user's examples, and matches their columns and labels to a network."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from umbel.datasets.dataset import Dataset
from umbel.datasets.reader import read_dataset
from umbel.errors import InputError
from umbel.files import user_path
from umbel.memory import check_memory
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.builder import class_name
from umbel.splitting.models.data_file import DataFile
from umbel.splitting.models.network import DenseNetwork
from umbel.units import format_some

_TAKEN_AS_NUMBERS = (
    "the two labels are taken as numbers to predict, with squared error; if the one output is a "
    "logit, end the model with a sigmoid"
)
_MAX_VALUES = 2 * 10**8
_MIN_COMPARED, _MAX_COMPARED = 10, 500  # how many examples `_refuse_if_from_zero` compares
_BYTES_PER_VALUE = 24  # three float64 arrays: the sums, the activations and a temporary one


@dataclass(frozen=True, slots=True, eq=False)
class ExampleSet:
    """A row of inputs for each example and, if there are labels, a row of target outputs."""

    inputs: Floats
    targets: Floats | None = None
    has_classes: bool = False
    remarks: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Ints | slice) -> Self:
        """Return the examples in these rows."""
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, inputs=self.inputs[rows], targets=targets)

    def accuracy(self, outputs: Floats) -> float | None:
        """Return the share of examples that `outputs` classify correctly; None without classes."""
        if self.targets is None or not self.has_classes:
            return None
        return float(np.mean(predicted_classes(outputs) == predicted_classes(self.targets)))


def predicted_classes(outputs: Floats) -> Ints:
    """Return the class of each row. A single output is the probability of class 1 of two."""
    return np.asarray(outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5, int)


def check_forward_memory(rows: int, network: DenseNetwork, name: str) -> None:
    """Refuse a number of examples whose forward pass would not fit in the free memory."""
    check_memory(
        rows * sum(network.sizes) * _BYTES_PER_VALUE,
        f"{name}, with {rows:,} examples for {sum(network.sizes):,} neurons,",
    )


def load_examples(
    data: Any, network: DenseNetwork, *, needs_labels: bool = False, count: int | None = None
) -> ExampleSet:
    """Load a file, an array of inputs, or a pair of inputs and labels.

    With `count`, only that many examples are returned, from the start.
    """
    width, name, remarks = network.sizes[0], "the data", list[str]()
    may_be_from_zero = False
    if isinstance(data, str | os.PathLike | DataFile):
        file = data if isinstance(data, DataFile) else DataFile(data)
        path = user_path(file.path, "the data")
        found = read_dataset(
            path,
            file.label,
            drop=file.drop,
            decimal=file.decimal,
            header=file.header,
            skip_broken_rows=file.skip_broken_rows,
        )
        may_be_from_zero = found.is_from_one and found.features.shape[1] < width
        has_labels = bool(file.label) or needs_labels
        name, (inputs, labels, remarks) = (
            str(file.path),
            _inputs_and_labels(found, path, width, has_labels),
        )
    else:
        inputs, labels = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    examples = ExampleSet(_check_inputs(inputs, width, name), remarks=tuple(remarks))
    check_forward_memory(min(len(examples), count or len(examples)), network, name)
    check_memory(len(examples) * network.sizes[-1] * 9, name)  # a bool and a float per target
    try:
        if labels is None and needs_labels:
            raise ValueError("it has no labels; give a pair of inputs and labels")
        if labels is not None:
            examples = _with_targets(examples, np.asarray(labels), network)
    except ValueError as error:
        if needs_labels:
            raise InputError(f"{name}: {error}") from None
        unused = f"{name}: the labels are not used: {error}"
        examples = replace(examples, remarks=(*remarks, unused))
    if may_be_from_zero:
        _refuse_if_from_zero(examples, network, name)
    return examples.take(slice(count))


def _refuse_if_from_zero(examples: ExampleSet, network: DenseNetwork, name: str) -> None:
    """Refuse LIBSVM whose labels the network fits far better with each index one input later.

    A file that counts from 0 has no index 0 if its first input is always zero, as an image's corner
    is. It then looks like one that counts from 1, and whose last input is always zero.
    """
    if examples.targets is None or len(examples) < _MIN_COMPARED:
        return
    step = math.ceil(len(examples) / _MAX_COMPARED)
    inputs, targets = examples.inputs[::step], examples.targets[::step]
    check_forward_memory(len(inputs), network, name)

    def errors(outputs: Floats) -> Any:
        if examples.has_classes:
            return (predicted_classes(outputs) != predicted_classes(targets)).astype(float)
        return np.abs(outputs - targets).mean(axis=1)

    as_read, from_zero = errors(network(inputs)), errors(network(np.roll(inputs, 1, axis=1)))
    gains = as_read - from_zero
    is_beyond_chance = gains.mean() > 3 * gains.std() / math.sqrt(len(gains))
    if is_beyond_chance and from_zero.mean() < as_read.mean() / 2:
        raise InputError(
            f"{name} has no index 0, but the network fits its labels far better if its indices "
            'count from 0; if they do, put "0:0" before the first pair of a line, and if they '
            f'count from 1, put "{network.sizes[0]}:0" after the last'
        )


def _inputs_and_labels(
    found: Dataset, path: Path, width: int, has_labels: bool
) -> tuple[Any, Any, list[str]]:
    """Return a file's inputs, its labels (None if all columns are inputs) and remarks."""
    inputs, (rows, columns) = found.features, found.features.shape
    if sparse.issparse(inputs):
        if columns < width:  # LIBSVM leaves out zeros, even whole last columns of them
            inputs.resize(rows, width)
    elif columns == width - 1 and found.labels.dtype == float and not has_labels:
        remarks = [remark for remark in found.remarks if "the label is" not in remark]
        remarks.append(f"{path.name}: all {width:,} columns are inputs, so there are no labels")
        return np.column_stack([inputs, found.labels]), None, remarks
    return inputs, found.labels, list(found.remarks)


def _check_inputs(given: Any, width: int, name: str) -> Floats:
    """Return the inputs as a dense matrix of finite numbers with `width` columns."""
    try:
        inputs: Any = given if sparse.issparse(given) else np.atleast_2d(np.asarray(given, float))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, with a row for each example") from None
    rows, columns = inputs.shape[0], int(np.prod(inputs.shape[1:]))
    if columns != width or not rows:
        raise InputError(
            f"{name} has {rows:,} examples of {columns:,} inputs, and the network takes {width:,}; "
            "give the data that it was trained on, or use --label and --drop"
        )
    if rows * columns > _MAX_VALUES:
        raise InputError(f"{name} has over {_MAX_VALUES:,} values; give a sample of it")
    # The check for finite values takes 9 bytes for each, and making the matrix dense 8 more.
    check_memory(rows * columns * (17 if sparse.issparse(inputs) else 9), name)
    table: Floats = inputs.toarray() if sparse.issparse(inputs) else inputs.reshape(rows, width)
    if not (is_fine := np.abs(table) < np.finfo(np.float32).max).all():
        row = np.argwhere(~is_fine)[0, 0] + 1
        raise InputError(f"example {row} of {name} is not finite in 32 bits; mend it or drop it")
    return table


def _with_targets(examples: ExampleSet, labels: Any, network: DenseNetwork) -> ExampleSet:
    """Turn labels into target outputs. Raises `ValueError` if they do not suit the network."""
    outputs, last = network.sizes[-1], network.layers[-1].activation.name
    if labels.shape not in ((len(examples),), (len(examples), 1), (len(examples), outputs)):
        raise ValueError(f"{len(examples):,} examples have labels of shape {labels.shape}")
    is_binary = outputs == 1 and last == "sigmoid" and len(np.unique(labels)) <= 2
    if labels.size == len(examples) * outputs and not is_binary:
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise ValueError("the network gives numbers, so the labels must be finite numbers")
        remarks = examples.remarks
        if outputs == 1 and len(np.unique(labels)) == 2:
            remarks += (_TAKEN_AS_NUMBERS,)
        return replace(examples, targets=labels.reshape(-1, outputs).astype(float), remarks=remarks)
    classes, remarks = _class_numbers([class_name(label) for label in labels.ravel()], network)
    targets = classes[:, None] if outputs == 1 else classes[:, None] == np.arange(outputs)
    return replace(
        examples,
        targets=targets.astype(float),
        has_classes=True,
        remarks=examples.remarks + remarks,
    )


def _class_numbers(labels: list[str], network: DenseNetwork) -> tuple[Ints, tuple[str, ...]]:
    """Return the number of the output that stands for each label, and remarks.

    Labels are matched to the model's class names if it has them. Otherwise they are taken as the
    numbers of outputs or, failing that, given to the outputs in sorted order.
    """
    count, seen = max(network.sizes[-1], 2), set(labels)
    if len(network.classes) == count:
        choices = [list(network.classes)]
    else:
        choices = [[str(number) for number in range(count)]]
        if len(seen) == count:
            choices.append(sorted(seen, key=_sorting_key))
    for names in choices:
        if seen <= set(names):
            numbers = {name: number for number, name in enumerate(names)}
            is_guess = not network.classes and (names is not choices[0] or "0" not in seen)
            remark = f"outputs 0, 1... are taken to stand for the labels {format_some(names)}"
            return np.array([numbers[label] for label in labels]), (remark,) if is_guess else ()
    raise ValueError(
        f"the network's classes are {format_some(choices[0])}, and the labels include "
        f"{format_some(sorted(seen - set(choices[0])))}; name the right column with --label"
    )


def _sorting_key(label: str) -> tuple[float, str]:
    try:
        return float(label), ""
    except ValueError:
        return np.inf, label
