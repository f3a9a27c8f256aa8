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
from umbel.splitting.models.data_file import MAX_DATA_VALUES, DataFile
from umbel.splitting.models.graph_network import AnyNetwork, GraphNetwork
from umbel.splitting.models.labels import class_numbers, predicted_classes
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.models.npy_file import read_npy
from umbel.splitting.models.own_values import check_axes, real_inputs

_TAKEN_AS_NUMBERS = (
    "the two labels are taken as numbers to predict, with squared error; if the one output is a "
    "logit, end the model with a sigmoid"
)
_MIN_COMPARED, _MAX_COMPARED = 10, 500  # how many examples `_refuse_if_from_zero` compares
_BYTES_PER_VALUE = 24  # three float64 arrays: the sums, the activations and a temporary one


@dataclass(frozen=True, slots=True, eq=False)
class ExampleSet:
    """A row of inputs for each example and, if there are labels, a row of target outputs."""

    inputs: Floats
    targets: Floats | None = None
    has_classes: bool = False
    remarks: tuple[str, ...] = ()
    own_type: str | None = None
    """The type "int8" or "uint8", if the inputs were given as a quantised model's own values."""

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


def check_forward_memory(rows: int, network: AnyNetwork, name: str) -> None:
    """Refuse a number of examples whose forward pass would not fit in the free memory."""
    # A graph runs a few examples at a time, and keeps only their inputs and outputs.
    sizes = network.sizes
    neurons = sum(sizes) if isinstance(network, DenseNetwork) else sizes[0] + sizes[-1]
    check_memory(
        rows * neurons * _BYTES_PER_VALUE,
        f"{name}, with {rows:,} examples for {neurons:,} neurons,",
    )


def random_examples(network: AnyNetwork, count: int, rng: np.random.Generator) -> ExampleSet:
    """Draw inputs from 0 to 1 or, for a quantised model, from all of its own values."""
    check_forward_memory(count, network, "--examples")
    shape = count, network.sizes[0]
    if not network.is_int8:
        return ExampleSet(rng.random(shape))
    return load_examples(rng.integers(-128, 128, shape, np.int8), network)


def load_examples(
    data: Any, network: AnyNetwork, *, needs_labels: bool = False, count: int | None = None
) -> ExampleSet:
    """Load a file, an array of inputs, or a pair of inputs and labels.

    With `count`, only that many examples are returned, from the start.
    """
    width, name, remarks = network.sizes[0], "the data", list[str]()
    may_be_from_zero = False
    if isinstance(data, str | os.PathLike | DataFile):
        file = data if isinstance(data, DataFile) else DataFile(data)
        path, name = user_path(file.path, "the data"), str(file.path)
        if path.suffix.lower() == ".npy":
            inputs, labels = read_npy(path, file), None
        else:
            found = _read_table(path, file)
            may_be_from_zero = found.is_from_one and found.features.shape[1] < width
            has_labels = bool(file.label) or needs_labels
            inputs, labels, remarks = _inputs_and_labels(found, path, width, has_labels)
    else:
        inputs, labels = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    table, own_type = _check_inputs(inputs, width, name), None
    if isinstance(network, GraphNetwork):
        check_axes(np.shape(inputs), network, name)
        table, own_type, more = real_inputs(table, getattr(inputs, "dtype", None), network, name)
        remarks += more
    examples = ExampleSet(table, remarks=tuple(remarks), own_type=own_type)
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


def _read_table(path: Path, file: DataFile) -> Dataset:
    return read_dataset(
        path,
        file.label,
        drop=file.drop,
        decimal=file.decimal,
        header=file.header,
        skip_broken_rows=file.skip_broken_rows,
    )


def _refuse_if_from_zero(examples: ExampleSet, network: AnyNetwork, name: str) -> None:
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
    rows, columns = inputs.shape[0], math.prod(inputs.shape[1:])
    if not sparse.issparse(inputs) and np.ndim(given) > 2 and inputs.size == width:
        rows, columns = 1, width  # one image, without an axis for the examples
    if columns != width or not rows:
        raise InputError(
            f"{name} has {rows:,} examples of {columns:,} inputs, and the network takes {width:,}; "
            "give the data that it was trained on, or use --label and --drop"
        )
    if rows * columns > MAX_DATA_VALUES:
        raise InputError(f"{name} has over {MAX_DATA_VALUES:,} values; give a sample of it")
    # The check for finite values takes 9 bytes for each, and making the matrix dense 8 more.
    check_memory(rows * columns * (17 if sparse.issparse(inputs) else 9), name)
    table: Floats = inputs.toarray() if sparse.issparse(inputs) else inputs.reshape(rows, width)
    if not (is_fine := np.abs(table) < np.finfo(np.float32).max).all():
        row = np.argwhere(~is_fine)[0, 0] + 1
        raise InputError(f"example {row} of {name} is not finite in 32 bits; mend it or drop it")
    return table


def _with_targets(examples: ExampleSet, labels: Any, network: AnyNetwork) -> ExampleSet:
    """Turn labels into target outputs. Raises `ValueError` if they do not suit the network."""
    outputs = network.sizes[-1]
    last = network.layers[-1].activation.name if isinstance(network, DenseNetwork) else None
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
    classes, remarks = class_numbers(labels.ravel(), examples.inputs, network)
    targets = classes[:, None] if outputs == 1 else classes[:, None] == np.arange(outputs)
    return replace(
        examples,
        targets=targets.astype(float),
        has_classes=True,
        remarks=examples.remarks + remarks,
    )
