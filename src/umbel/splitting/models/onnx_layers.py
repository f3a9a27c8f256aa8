"""Reads an ONNX graph that has convolutions, pooling, residual adds or quantisation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from umbel.errors import InputError
from umbel.splitting.models.graph import LayerKind, Pair, Quantisation, SlidingWindow
from umbel.splitting.models.graph_builder import GraphBuilder, TensorView
from umbel.splitting.models.graph_network import GraphNetwork, Interface
from umbel.splitting.models.network import Head
from umbel.splitting.models.onnx_graph import FLOATS, attributes_of, evaluate, refuse_unknown
from umbel.splitting.models.onnx_lowering import QUANTISED_OPERATORS, lower_quantised_operators

_REDUCTIONS: dict[str, LayerKind] = {
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max_pool",
    "ReduceMean": "mean",
    "ReduceMax": "max_pool",
}
_ONLY_IN_GRAPHS = {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_ONLY_IN_GRAPHS |= {"QuantizeLinear", "DequantizeLinear", *QUANTISED_OPERATORS}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast")
_ON_CONSTANTS = {"Constant", "ConstantOfShape", "Shape", "Gather", "Slice", "Concat", "Sqrt"}
_INTERFACES: dict[str, Interface] = {"int8": "int8", "uint8": "uint8"}
_FLOAT_TOLERANCE, _TOLERATED_STEPS = 1e-3, 16

_Step = Callable[[onnx.NodeProto, TensorView], TensorView]


def is_graph(graph: onnx.GraphProto) -> bool:
    """Return whether the model is more than a chain of dense layers in floats."""
    varying = {entry.name for entry in graph.input} - {entry.name for entry in graph.initializer}
    for node in graph.node:
        if node.op_type in _ONLY_IN_GRAPHS:
            return True
        if node.op_type != "Shape" and (count := sum(name in varying for name in node.input)):
            if node.op_type == "Add" and count == 2:
                return True
            varying.update(node.output)
    return False


def read_onnx_graph(model: onnx.ModelProto) -> GraphNetwork:
    """Return the model's network, after checking that it gives the model's own outputs."""
    lower_quantised_operators(model.graph)
    return _LayerReader(model).read()


class _LayerReader:
    """Hands each operator to a builder. Evaluating the graph supplies constants and shapes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._steps: dict[str, _Step] = {
            "Conv": self._convolve,
            "BatchNormalization": self._normalise,
            "Transpose": lambda node, view: view.transpose(attributes_of(node).get("perm")),
            "Pad": self._pad,
            **dict.fromkeys(("Gemm", "MatMul"), self._multiply),
            **dict.fromkeys(("MaxPool", "AveragePool"), self._pool),
            **dict.fromkeys(_REDUCTIONS, self._reduce),
            **dict.fromkeys(("Add", "Sub", "Mul", "Div"), self._arithmetic),
            **dict.fromkeys(("Relu", "Clip"), self._clamp),
            **dict.fromkeys(("Softmax", "LogSoftmax"), self._softmax),
            **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), self._quantise),
            **dict.fromkeys(_RESHAPES, self._reshape),
        }
        advice = " in a convolutional, residual or quantised network; export the model without it"
        refuse_unknown(self._graph, {*self._steps, *_ON_CONSTANTS}, advice)
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._opset = opsets.get("", 1)
        self._source, self._values = evaluate(self._graph, opsets, is_dense=False)
        if len(self._graph.output) != 1:
            raise InputError(f"it has {len(self._graph.output)} outputs; export it with one")
        self._builder = GraphBuilder(self._values[self._source].shape)
        self._views = {self._source: self._builder.input}
        self._scales: dict[str, Any] = {}
        """For each constant that was dequantised, the scale of each of its values."""
        self._scores = self._graph.output[0].name

    def read(self) -> GraphNetwork:
        for node in self._graph.node:
            if node.op_type != "Shape" and not self._views.keys().isdisjoint(node.input):
                self._views[node.output[0]] = self._step(node)
            elif node.op_type == "DequantizeLinear":
                self._note_scales(node)
        if (output := self._views.get(self._graph.output[0].name)) is None:
            raise InputError("its output does not depend on its input")
        interface = _INTERFACES.get(self._values[self._source].dtype.name, "float")
        network = self._builder.build(output, interface, rounds_like_litert=False)
        self._check(network)
        return network

    def _step(self, node: onnx.NodeProto) -> TensorView:
        data = [name for name in node.input if name in self._views]
        try:
            is_arithmetic = self._steps.get(node.op_type) == self._arithmetic
            if node.op_type not in self._steps or not (is_arithmetic or data == node.input[:1]):
                raise InputError("it works on the data in this way")
            view = self._steps[node.op_type](node, self._views[data[0]])
            return view.reshape(self._values[node.output[0]].shape)
        except (InputError, ValueError, IndexError) as error:
            raise InputError(
                f'Umbel cannot take {node.op_type} (at "{node.output[0]}"): {error}'
            ) from None

    def _check(self, network: GraphNetwork) -> None:
        """Compare the network's scores with the model's, on the input that was evaluated."""
        probe, expected = self._values[self._source], self._values[self._scores].ravel()
        tolerance = _FLOAT_TOLERANCE * max(1, np.abs(expected).max())
        if network.input_quantisation and network.score_quantisation:
            probe = _real(probe, network.input_quantisation)
            expected = _real(expected, network.score_quantisation)
            tolerance = _TOLERATED_STEPS * network.score_quantisation.scale
        if not np.allclose(network.scores(probe.reshape(1, -1))[0], expected, 0, tolerance):
            raise InputError(
                "read as layers, it gives other outputs than the model itself; export it in "
                "32-bit floats, or quantised statically to 8 bits"
            )

    def _input(
        self, node: onnx.NodeProto, place: int, attribute: str = "", default: Any = None
    ) -> Any:
        """Return a constant input. In old opsets, some are attributes."""
        if place < len(node.input) and node.input[place]:
            return self._values[node.input[place]]
        return attributes_of(node).get(attribute, default)

    def _note_scales(self, node: onnx.NodeProto) -> None:
        scales, values = self._input(node, 1).astype(float), self._values[node.output[0]]
        shape = [1] * values.ndim
        if scales.ndim <= 1 <= values.ndim:
            shape[attributes_of(node).get("axis", 1) if scales.size > 1 else 0] = -1
            self._scales[node.output[0]] = np.broadcast_to(scales.reshape(shape), values.shape)

    def _filter_scales(self, node: onnx.NodeProto, channel_axis: int) -> Any:
        if (scales := self._scales.get(node.input[1])) is None:
            return None
        return np.moveaxis(scales, channel_axis, 0).reshape(scales.shape[channel_axis], -1)[:, 0]

    def _convolve(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        weights = _as_image(self._input(node, 1)).astype(float)
        window, size = self._window(node, view, self._input(node, 1).shape[2:])
        result = self._builder.convolve(
            TensorView(view.tensor, _as_image(view.places)),
            weights,
            self._input(node, 2, default=0),
            window=window,
            size=size,
            scales=self._filter_scales(node, 0),
        )
        return result.transpose((0, 3, 1, 2))

    def _pool(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        given, image = attributes_of(node), TensorView(view.tensor, _as_image(view.places))
        window, size = self._window(node, view, given["kernel_shape"])
        if window.dilation != (1, 1) or len(node.output) > 1:
            raise InputError("it is dilated, or gives the indices")
        kind: LayerKind = "max_pool"
        if node.op_type == "AveragePool":
            if given.get("count_include_pad"):
                widths = self._padding(node, view, window._replace(padding=(0, 0)), size)
                image, window = (
                    image.pad([(0, 0), *widths, (0, 0)]),
                    window._replace(padding=(0, 0)),
                )
            reaches = (window.reach(axis, 0, size[axis]) for axis in (0, 1))
            extents = zip(reaches, image.places.shape[1:3], strict=True)
            is_inside = all(start >= 0 and stop <= extent for (start, stop), extent in extents)
            kind = "mean" if is_inside else "average_pool"
        return self._builder.pool(image, kind, window, size).transpose((0, 3, 1, 2))

    def _window(
        self, node: onnx.NodeProto, view: TensorView, size: Any
    ) -> tuple[SlidingWindow, Pair]:
        """Return an operator's window, and the rows and columns of its result."""
        given = attributes_of(node)
        pairs = (_as_pair(each) for each in (size, given.get("strides"), given.get("dilations")))
        window, counts = SlidingWindow(*pairs), _as_pair(self._values[node.output[0]].shape[2:])
        (top, _), (left, _) = self._padding(node, view, window, counts)
        return window._replace(padding=(top, left)), counts

    def _padding(
        self, node: onnx.NodeProto, view: TensorView, window: SlidingWindow, counts: Pair
    ) -> list[Pair]:
        """Return the padding before and after the rows, and before and after the columns."""
        given = attributes_of(node)
        if (mode := given.get("auto_pad", b"")) not in (b"SAME_UPPER", b"SAME_LOWER"):
            before, after = np.reshape(given.get("pads", [0] * 4), (2, -1)).tolist()
            return list(zip(_as_pair(before, 0), _as_pair(after, 0), strict=True))
        extents = _as_pair(view.places.shape[2:])
        totals = (max(window.reach(axis, 0, counts[axis])[1] - extents[axis], 0) for axis in (0, 1))
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if mode == b"SAME_UPPER" else [(more, less) for less, more in halves]

    def _reduce(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        rank = view.places.ndim
        axes = (
            range(2, rank)
            if "Global" in node.op_type
            else self._input(node, 1, "axes", range(rank))
        )
        return self._builder.reduce(view, _REDUCTIONS[node.op_type], [int(a) % rank for a in axes])

    def _multiply(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        given, weights = attributes_of(node), self._input(node, 1).astype(float)
        if given.get("transA") or weights.ndim != 2:
            raise InputError("it transposes the data, or has no matrix of weights")
        axis = 0 if given.get("transB") else 1
        bias = given.get("beta", 1.0) * np.ravel(self._input(node, 2, default=0))
        weights = given.get("alpha", 1.0) * np.moveaxis(weights, axis, 0)
        return self._builder.dense(view, weights, bias, self._filter_scales(node, axis))

    def _arithmetic(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        left, right = (self._views.get(name) for name in node.input)
        if left and right and node.op_type == "Add":
            return self._builder.combine("add", left, right)
        if (left and right) or (right and node.op_type == "Div"):
            raise InputError("its second input depends on the data")
        constant = self._input(node, 1 if left else 0).astype(float)
        with np.errstate(divide="ignore"):
            factor, shift = {
                "Add": (1, constant),
                "Sub": (1, -constant) if left else (-1, constant),
                "Mul": (constant, 0),
                "Div": (1 / constant, 0),
            }[node.op_type]
        return self._builder.scale(view, factor, shift)

    def _normalise(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        if (given := attributes_of(node)).get("training_mode"):
            raise InputError("it is in training mode")
        shape = (-1, *[1] * (view.places.ndim - 2))
        scale, shift, mean, variance = (self._input(node, n).reshape(shape) for n in range(1, 5))
        factor = scale / np.sqrt(variance.astype(float) + given.get("epsilon", 1e-5))
        return self._builder.scale(view, factor, shift - mean * factor)

    def _clamp(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        if self._values[node.input[0]].dtype.kind != "f":
            raise InputError("it works on integers")
        low = self._input(node, 1, "min", 0 if node.op_type == "Relu" else -math.inf)
        limits = np.asarray(low).item(), np.asarray(self._input(node, 2, "max", math.inf)).item()
        return self._builder.scale(view, limits=limits)

    def _pad(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        is_constant = attributes_of(node).get("mode", b"constant") == b"constant"
        if not is_constant or np.any(self._input(node, 2, "value", 0)) or len(node.input) > 3:
            raise InputError("it pads with something other than zeros, or names its axes")
        return view.pad(np.reshape(self._input(node, 1, "pads"), (2, -1)).T)

    def _softmax(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        self._scores, axis = node.input[0], attributes_of(node).get("axis", -1)
        if self._opset < 13:  # it then works on all the axes from `axis` on
            axis = attributes_of(node).get("axis", 1)
            view, axis = view.reshape((math.prod(view.places.shape[:axis]), -1)), 1
        head: Head = "softmax" if node.op_type == "Softmax" else "log_softmax"
        return self._builder.end_with(view, head, axis)

    def _quantise(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        integers = self._values[
            (node.output if node.op_type == "QuantizeLinear" else node.input)[0]
        ]
        scale, zero_point = self._input(node, 1), np.asarray(self._input(node, 2, default=0))
        if integers.dtype.name not in _INTERFACES or scale.size != 1:
            raise InputError("its activations do not have 8 bits and one scale")
        offset = 128 if integers.dtype == np.uint8 else 0
        return self._builder.quantise(view, Quantisation(scale.item(), zero_point.item() - offset))

    def _reshape(self, node: onnx.NodeProto, view: TensorView) -> TensorView:
        if attributes_of(node).get("to", FLOATS[0]) not in FLOATS:
            raise InputError("it does not cast to floats")
        if self._values[node.input[0]].dtype.kind != self._values[node.output[0]].dtype.kind:
            raise InputError("it casts integers, which only DequantizeLinear may do")
        return view


def _as_image(array: Any) -> Any:
    """Move the channels of a sequence, an image or their filters from the second axis to last."""
    if array.ndim not in (3, 4):
        raise InputError("it has neither one dimension nor two")
    return np.moveaxis(array if array.ndim == 4 else array[..., None], 1, 3)


def _as_pair(values: Any, filler: int = 1) -> Pair:
    rows, columns = [*map(int, values or ()), filler, filler][:2]
    return rows, columns


def _real(values: Any, quantisation: Quantisation) -> Any:
    """Return what a tensor stands for, if it holds integers."""
    if values.dtype.kind == "f":
        return values
    return quantisation.decode(values.astype(int) - (128 if values.dtype == np.uint8 else 0))
