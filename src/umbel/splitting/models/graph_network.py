"""A whole graph of layers: its inputs and outputs, its forward pass, and the checks on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.activations import Activation
from umbel.splitting.models.graph import (
    PAIRWISE_KINDS,
    GraphLayer,
    Quantisation,
    Region,
    SlidingWindow,
    TensorShape,
)
from umbel.splitting.models.kernels import compute
from umbel.splitting.models.network import (
    MAX_LAYERS,
    MAX_NEURONS,
    MAX_WEIGHTS,
    DenseLayer,
    DenseNetwork,
    Head,
    apply_head,
)

MAX_GRAPH_LAYERS = 118  # a packet's kind numbers the tensors, below the kinds of control packet
MAX_EXTENT = 30_000  # the firmware counts rows, columns and channels in an `int`
MAX_ACTIVATIONS = 20_000_000
MAX_OPERATIONS = 2 * 10**9
_BATCH_VALUES = 10**6
_CLAMPING_ACTIVATIONS = {(-math.inf, math.inf): "identity", (0, math.inf): "relu", (0, 6): "relu6"}

Interface = Literal["float", "int8", "uint8"]


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphNetwork:
    """A network of `GraphLayer`s. The last tensor is the scores, to which the sink applies `head`.

    The user's examples and outputs are flat rows, in the order of the model that was read.
    """

    input_shape: TensorShape
    layers: tuple[GraphLayer, ...]
    head: Head | None = None
    head_beta: float = 1.0
    """The factor on the scores, inside the softmax."""
    classes: tuple[str, ...] = ()
    is_input_channels_first: bool = False
    is_output_channels_first: bool = False
    input_quantisation: Quantisation | None = None
    score_quantisation: Quantisation | None = None
    head_quantisation: Quantisation | None = None
    interface: Interface = "float"
    """The type of the inputs in the model's file."""

    @cached_property
    def shapes(self) -> tuple[TensorShape, ...]:
        """The shape of each tensor."""
        return self.input_shape, *(layer.shape for layer in self.layers)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of values in each tensor."""
        return tuple(shape.size for shape in self.shapes)

    @cached_property
    def readers(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor, the tensors that are computed from it."""
        layers = list(enumerate(self.layers, start=1))
        return tuple(
            tuple(number for number, layer in layers if tensor in layer.inputs)
            for tensor in range(len(self.shapes))
        )

    @property
    def weights(self) -> int:
        """The number of weights, without the biases."""
        return sum(layer.filter_size * layer.shape.channels for layer in self.layers)

    @property
    def is_int8(self) -> bool:
        """Whether the layers compute in integers."""
        return self.input_quantisation is not None

    @property
    def output_quantisation(self) -> Quantisation | None:
        """The quantisation of the model's own outputs, if those are int8."""
        return self.head_quantisation if self.head else self.score_quantisation

    @property
    def input_order(self) -> Ints:
        """For each row, column and channel of the input, its place in an example."""
        return flat_order(self.input_shape, self.is_input_channels_first)

    def to_tensors(self, inputs: Floats) -> Any:
        """Turn rows of inputs into the input tensor of each, in the numbers of the nodes."""
        tensors = inputs[:, self.input_order]
        quantisation = self.input_quantisation
        return quantisation.encode(tensors) if quantisation else tensors.astype(np.float32)

    def to_scores(self, tensors: Any) -> Floats:
        """Turn the last tensor of each example into a row of scores."""
        rows = np.moveaxis(tensors, 3, 1) if self.is_output_channels_first else tensors
        rows = rows.reshape(len(rows), -1).astype(float)
        return self.score_quantisation.decode(rows) if self.score_quantisation else rows

    def to_outputs(self, scores: Floats) -> Floats:
        """Apply the head, and round its result as the model does."""
        outputs, rounding = apply_head(self.head, scores * self.head_beta), self.head_quantisation
        return rounding.decode(rounding.encode(outputs)) if rounding else outputs

    def traces(self, inputs: Floats) -> Iterator[list[Any]]:
        """Run rows of inputs, a few at a time. Yields all tensors of each batch."""
        step = max(1, _BATCH_VALUES // sum(self.sizes))
        for start in range(0, len(inputs), step):
            tensors = [self.to_tensors(inputs[start : start + step])]
            for layer in self.layers:
                sources = [tensors[each] for each in layer.inputs]
                tensors.append(compute(layer, Region.whole(layer.shape), sources))
            yield tensors

    def scores(self, inputs: Floats) -> Floats:
        """Compute the outputs before the head is applied."""
        return np.vstack([self.to_scores(tensors[-1]) for tensors in self.traces(inputs)])

    def __call__(self, inputs: Floats) -> Floats:
        """Compute the outputs for rows of inputs."""
        return self.to_outputs(self.scores(inputs))


AnyNetwork = DenseNetwork | GraphNetwork


def simplest_form(graph: GraphNetwork) -> AnyNetwork:
    """Return a plain chain of dense layers in floats as a `DenseNetwork`, which can do more."""
    layers = []
    for number, layer in enumerate(graph.layers):
        activation = _CLAMPING_ACTIVATIONS.get((layer.low, layer.high))
        is_plain = layer.kind == "dense" and layer.inputs == (number,) and not layer.fixed_point
        if not (is_plain and activation and graph.shapes[number][:2] == (1, 1)):
            return graph
        layers.append(DenseLayer(layer.weights[:, 0, 0].copy(), layer.bias, Activation(activation)))
    if graph.head_beta != 1 or len(layers) > MAX_LAYERS or sum(graph.sizes) > MAX_NEURONS:
        return graph
    return DenseNetwork(tuple(layers), graph.head)


def flat_order(shape: TensorShape, is_channels_first: bool) -> Ints:
    """Return the place of each row, column and channel in a flat list of a tensor's values."""
    places = np.arange(shape.size)
    if is_channels_first:
        return np.moveaxis(places.reshape(shape.channels, shape.rows, shape.columns), 0, 2)
    return places.reshape(shape)


def check_limit(count: int, limit: int, noun: str) -> None:
    """Refuse a network that has more of something than Umbel takes."""
    if count > limit:
        raise InputError(
            f"the network has {count:,} {noun} or more, and Umbel splits up to {limit:,}; "
            "use a smaller network"
        )


def check_graph(network: GraphNetwork) -> None:
    """Refuse a network that is too large, or whose parts do not fit together.

    The firmware relies on these checks, and makes none of its own.
    """
    layers, shapes = network.layers, network.shapes
    check_limit(len(layers), MAX_GRAPH_LAYERS, "layers")
    check_limit(max(map(max, shapes)), MAX_EXTENT, "rows, columns or channels in a tensor")
    check_limit(sum(network.sizes), MAX_ACTIVATIONS, "activations")
    check_limit(network.weights, MAX_WEIGHTS, "weights")
    operations = sum(layer.operations * layer.shape.size for layer in layers)
    check_limit(operations, MAX_OPERATIONS, "multiplications")
    if not layers or min(map(min, shapes)) < 1 or not all(network.readers[:-1]):
        raise InputError("it has no layers, an empty tensor, or a layer that nothing reads")
    for number, layer in enumerate(layers, start=1):
        inputs = layer.inputs
        is_linked = len(inputs) == 1 + (layer.kind in PAIRWISE_KINDS) and 0 <= min(inputs) <= max(
            inputs
        )
        if not (
            is_linked
            and max(inputs) < number
            and all(_fits_input(layer, shapes[each]) for each in inputs)
            and _has_valid_numbers(layer, network.is_int8)
        ):
            raise InputError(
                f"layer {number} ({layer.kind}) does not fit its input, or has numbers that are "
                "NaN, infinite or out of range"
            )


def _fits_input(layer: GraphLayer, source: TensorShape) -> bool:
    window, shape = layer.window, layer.shape
    if min(*window.size, *window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        return False
    reaches = [window.reach(axis, 0, shape[axis]) for axis in (0, 1)]
    padded = [stop - start for start, stop in reaches]
    if max(*padded, *window.stride, *window.dilation, *window.padding) > MAX_EXTENT:
        return False
    if math.prod(padded) * source.channels > MAX_ACTIVATIONS:
        return False
    if layer.kind in PAIRWISE_KINDS:
        return source == shape and window == SlidingWindow() and layer.weights is None
    if layer.kind in ("convolution", "depthwise", "dense"):
        groups = layer.groups
        return (
            groups > 0
            and source.channels % groups == shape.channels % groups == 0
            and np.shape(layer.weights) == (shape.channels, *window.size, source.channels // groups)
            and np.shape(layer.bias) == (shape.channels,)
        )
    # Every window of a pool must hold a cell of the input.
    return (source.channels, window.dilation, layer.filter_size) == (
        shape.channels,
        (1, 1),
        0,
    ) and all(
        start + size > 0 and stop - size < extent
        for (start, stop), size, extent in zip(reaches, window.size, source, strict=False)
    )


def _has_valid_numbers(layer: GraphLayer, is_int8: bool) -> bool:
    fixed, arrays = layer.fixed_point, [] if layer.weights is None else [layer.weights, layer.bias]
    if fixed is None or not is_int8:
        is_finite = all(np.isfinite(array).all() for array in arrays)
        return fixed is None and not is_int8 and is_finite and layer.low <= layer.high
    count = (
        layer.shape.channels if arrays else {"add": 3, "mean": 1, "multiply": 1}.get(layer.kind, 0)
    )
    steps = (*fixed.input_zero_points, fixed.zero_point, layer.low, layer.high)
    largest_sum = 255.0 * layer.operations
    if arrays:
        products = 255 * np.abs(layer.weights.astype(float)).sum(axis=(1, 2, 3))
        largest_sum = (products + np.abs(layer.bias.astype(float))).max()
    return bool(
        len(fixed.input_zero_points) == len(layer.inputs)
        and fixed.multipliers.shape == fixed.shifts.shape == (count,)
        and np.all((fixed.multipliers >= 0) & (fixed.multipliers < 2**31))
        and np.all((fixed.shifts >= (31 if layer.kind == "add" else 1)) & (fixed.shifts <= 62))
        and all(-128 <= step <= 127 for step in steps)
        and layer.low <= layer.high
        and largest_sum < 2**31
    )
