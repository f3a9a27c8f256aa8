"""Reads a TFLite file, in floats or in int8 with the file's own quantisation."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tflite

from umbel.errors import InputError
from umbel.memory import refusing_memory_errors
from umbel.splitting.arrays import Floats
from umbel.splitting.models.graph import LayerKind, Pair, Quantisation, SlidingWindow
from umbel.splitting.models.graph_builder import GraphBuilder, TensorView
from umbel.splitting.models.graph_network import (
    MAX_ACTIVATIONS,
    GraphNetwork,
    Interface,
    check_limit,
)
from umbel.splitting.models.network import MAX_WEIGHTS
from umbel.units import format_some

_MAX_OPERATORS, _MAX_AXES = 5000, 8
_VIEWS_PER_TENSOR = 4
_POOLS: dict[str, LayerKind] = {"MAX_POOL_2D": "max_pool", "AVERAGE_POOL_2D": "average_pool"}
_REDUCTIONS: dict[str, LayerKind] = {"MEAN": "mean", "REDUCE_MAX": "max_pool"}
_CLAMPS = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}
_RESHAPES = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
_MOVING_VALUES = {*_RESHAPES, *_POOLS, "REDUCE_MAX", "TRANSPOSE", "PAD"}
"""The operators that pass int8 values on without rescaling them."""
_ON_SHAPES = {"SHAPE", "STRIDED_SLICE", "PACK"}
"""Keras computes the shape for a RESHAPE with these. The file also states the result."""
_OPTIONS = {
    "CONV_2D": tflite.Conv2DOptions,
    "DEPTHWISE_CONV_2D": tflite.DepthwiseConv2DOptions,
    "FULLY_CONNECTED": tflite.FullyConnectedOptions,
    "ADD": tflite.AddOptions,
    "SUB": tflite.SubOptions,
    "MUL": tflite.MulOptions,
    "SOFTMAX": tflite.SoftmaxOptions,
    **dict.fromkeys(_POOLS, tflite.Pool2DOptions),
}
_SUPPORTED = {*_OPTIONS, *_MOVING_VALUES, *_CLAMPS, *_ON_SHAPES, "MEAN", "QUANTIZE", "DEQUANTIZE"}
_INTERFACES: dict[str, Interface] = {"float32": "float", "int8": "int8", "uint8": "uint8"}
_CONSTANT_TYPES = {"float32", "float16", "int8", "int32", "int64"}
_DAMAGE = (
    struct.error,
    IndexError,
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
)
"""What a wrong offset leads to, since a FlatBuffer is not checked when it is opened."""


def _names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATOR_NAMES = _names_of(tflite.BuiltinOperator)
_TYPE_NAMES = _names_of(tflite.TensorType)
_ACTIVATION_NAMES = _names_of(tflite.ActivationFunctionType)


class _FileTensor(NamedTuple):
    """A tensor as the file describes it. Only a constant has `values`."""

    shape: tuple[int, ...]
    dtype: str
    scales: Floats
    zero_points: Any
    values: Any

    @property
    def quantisation(self) -> Quantisation | None:
        if self.dtype == "float32":
            return None
        if self.dtype not in ("int8", "uint8") or len(self.scales) != 1:
            raise InputError(f"it computes in {self.dtype}; convert the model to int8 or float32")
        offset = 128 if self.dtype == "uint8" else 0
        return Quantisation(float(self.scales[0]), int(self.zero_points[0]) - offset)


def read_tflite(content: bytes, file: Path) -> tuple[GraphNetwork, list[str]]:
    """Return the network in a TFLite file, and remarks on how it differs from the file."""
    try:
        if not tflite.Model.ModelBufferHasIdentifier(content, 0):
            raise InputError("it is not a TFLite model, or is cut short; convert the model again")
        with refusing_memory_errors("it"), np.errstate(all="ignore"):
            reader = _TfliteReader(content)
            return reader.read(), list(reader.remarks)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except _DAMAGE:
        raise InputError(f"{file} is damaged, or is cut short; convert the model again") from None


class _TfliteReader:
    """Hands each operator to a builder, in the order of the file."""

    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, tflite.Model.GetRootAs(content)
        self._graph = self._model.Subgraphs(0)
        self.remarks: dict[str, None] = {}
        if (count := self._graph.OperatorsLength()) > _MAX_OPERATORS:
            raise InputError(
                f"it has {count:,} operators, and Umbel reads up to {_MAX_OPERATORS:,}"
            )
        self._operators = [self._graph.Operators(number) for number in range(count)]
        names = dict.fromkeys(map(self._name, self._operators))
        if unknown := [name for name in names if name not in _SUPPORTED]:
            raise InputError(
                f"Umbel does not support {format_some(unknown, 10)}; it splits convolutions, "
                "pooling, adds, dense layers and softmax, so convert only that part of the model"
            )
        if (ends := (self._graph.InputsLength(), self._graph.OutputsLength())) != (1, 1):
            raise InputError(f"it has {ends[0]} inputs and {ends[1]} outputs; Umbel takes one each")
        self._source = self._tensor(self._graph.Inputs(0))
        self._builder = GraphBuilder(self._source.shape)
        self._views = {self._graph.Inputs(0): self._quantised(self._builder.input, self._source)}
        self._constants: dict[int, _FileTensor] = {}

    def read(self) -> GraphNetwork:
        viewed = 0  # reshaping adds no layer, but may copy a view
        for number, operator in enumerate(self._operators, start=1):
            name = self._name(operator)
            inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            try:
                if name != "SHAPE" and self._views.keys() & inputs:
                    self._views[output] = self._step(name, operator, inputs, self._tensor(output))
                    viewed += self._views[output].places.size
                    check_limit(viewed // _VIEWS_PER_TENSOR, MAX_ACTIVATIONS, "activations")
                elif name == "DEQUANTIZE":
                    self._constants[output] = self._constant(inputs[0])
            except InputError as error:
                raise InputError(f"Umbel cannot take {name} (operator {number}): {error}") from None
        output, interface = self._views[self._graph.Outputs(0)], _INTERFACES[self._source.dtype]
        return self._builder.build(output, interface, rounds_like_litert=True)

    def _step(self, name: str, operator: Any, inputs: list[int], result: _FileTensor) -> TensorView:
        """Add an operator that works on the data, and return its result."""
        source = self._tensor(next(each for each in inputs if each in self._views))
        if name not in ("QUANTIZE", "DEQUANTIZE", *_RESHAPES) and source.dtype == "uint8":
            raise InputError("it computes in uint8; convert the model to int8 or float32")
        if name in _MOVING_VALUES and source.quantisation != result.quantisation:
            raise InputError("its input and its output are quantised differently")
        options = None
        if name in _OPTIONS and (table := operator.BuiltinOptions()):
            options = _OPTIONS[name]()
            options.Init(table.Bytes, table.Pos)
        if name in ("ADD", "SUB", "MUL"):
            view = self._arithmetic(name, inputs, source)
        elif inputs[0] not in self._views or self._views.keys() & inputs[1:]:
            raise InputError("it takes the data in place of a constant")
        else:
            view = self._apply(name, options, inputs, source, result)
        code = options.FusedActivationFunction() if options and name != "SOFTMAX" else 0
        if (activation := _ACTIVATION_NAMES[code]) != "NONE":
            if activation not in _CLAMPS:
                raise InputError(f"it ends in {activation}")
            view = self._builder.scale(view, limits=_CLAMPS[activation])
        return self._quantised(view.reshape(result.shape), result)

    def _apply(
        self, name: str, options: Any, inputs: list[int], source: _FileTensor, result: _FileTensor
    ) -> TensorView:
        builder, view = self._builder, self._views[inputs[0]]
        if name == "FULLY_CONNECTED":
            weights, bias, scales = self._parameters(inputs, source, channel_axis=0)
            return builder.dense(view.reshape((-1, weights.shape[1])), weights, bias, scales)
        if name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            weights, bias, scales = self._parameters(inputs, source, 0 if name == "CONV_2D" else 3)
            dilation = options.DilationHFactor(), options.DilationWFactor()
            window, size = _window(options, weights.shape[1:3], dilation, source)
            return builder.convolve(view, weights, bias, window=window, size=size, scales=scales)
        if name in _POOLS:
            extent = options.FilterHeight(), options.FilterWidth()
            return builder.pool(view, _POOLS[name], *_window(options, extent, (1, 1), source))
        if name in _REDUCTIONS:
            axes = self._constant(inputs[1]).values.ravel() % len(source.shape)
            return builder.reduce(view, _REDUCTIONS[name], sorted(set(axes.tolist())))
        if name in _CLAMPS:
            return builder.scale(view, limits=_CLAMPS[name])
        if name == "SOFTMAX":
            return builder.end_with(view, "softmax", -1, options.Beta())
        if name == "TRANSPOSE":
            return view.transpose(self._constant(inputs[1]).values.tolist())
        if name == "PAD":
            return view.pad(self._constant(inputs[1]).values)
        if name in _ON_SHAPES:
            raise InputError("it works on the data")
        return view

    def _arithmetic(self, name: str, inputs: list[int], source: _FileTensor) -> TensorView:
        left, right = (self._views.get(each) for each in inputs)
        if left and right and name == "ADD":
            return self._builder.combine("add", left, right)
        if left and right:
            raise InputError("both of its inputs depend on the data")
        data, other = inputs if left else inputs[::-1]
        if source.quantisation:
            return self._with_int8_constant(name, self._views[data], self._constant(other))
        view, constant = self._views[data], self._real(other)
        if name == "MUL":
            return self._builder.scale(view, constant)
        if name == "SUB":
            return self._builder.scale(view, *((1, -constant) if left else (-1, constant)))
        return self._builder.scale(view, shift=constant)

    def _with_int8_constant(self, name: str, view: TensorView, constant: _FileTensor) -> TensorView:
        """Add or multiply by a constant, as Keras's batch normalisation does after an activation.

        A layer of its own spreads the constant over a tensor, so that the rounding is LiteRT's.
        """
        if name == "SUB" or (quantisation := constant.quantisation) is None:
            raise InputError("in int8, a constant can only be added or multiplied by")
        spread = self._builder.scale(view, 0, quantisation.decode(constant.values))
        spread = self._builder.quantise(spread, quantisation)
        return self._builder.combine("add" if name == "ADD" else "multiply", view, spread)

    def _parameters(
        self, inputs: list[int], source: _FileTensor, channel_axis: int
    ) -> tuple[Floats, Any, Floats | None]:
        """Return a layer's weights with the output channels first, its bias, and their scales."""
        stored = self._constant(inputs[1])
        check_limit(stored.values.size, MAX_WEIGHTS, "weights")
        has_bias = len(inputs) > 2 and inputs[2] >= 0
        weights = stored.values.swapaxes(0, channel_axis).astype(float)
        if stored.dtype != "int8":
            if source.quantisation:
                raise InputError(f"its data is int8, and its weights are {stored.dtype}")
            return weights, self._real(inputs[2]) if has_bias else 0, None
        if stored.zero_points.any():
            raise InputError("its int8 weights have a zero point other than 0")
        scales = np.broadcast_to(stored.scales, len(weights))
        weights *= scales.reshape(-1, *[1] * (weights.ndim - 1))
        if source.quantisation is None:
            self.remarks[
                "only the model's weights are int8, so the nodes compute in floats, and their "
                "outputs differ a little from LiteRT's; --precision int8 makes them smaller"
            ] = None
            return weights, self._real(inputs[2]) if has_bias else 0, None
        # A bias counts in steps of the sum, whatever scale the file states for it.
        steps = self._constant(inputs[2]).values if has_bias else 0
        return weights, steps * (source.quantisation.scale * scales), scales

    def _quantised(self, view: TensorView, tensor: _FileTensor) -> TensorView:
        quantisation = tensor.quantisation
        return self._builder.quantise(view, quantisation) if quantisation else view

    def _real(self, number: int) -> Any:
        if not (tensor := self._constant(number)).dtype.startswith("float"):
            raise InputError(f"it has a constant in {tensor.dtype} among floats")
        return tensor.values.astype(float)

    def _constant(self, number: int) -> _FileTensor:
        tensor = self._constants.get(number) or self._tensor(number)
        if tensor.values is None:
            raise InputError(f"it needs a constant that the file lacks, or holds as {tensor.dtype}")
        return tensor

    def _tensor(self, number: int) -> _FileTensor:
        if not 0 <= number < self._graph.TensorsLength():
            raise IndexError(number)
        tensor = self._graph.Tensors(number)
        if tensor.Sparsity():
            raise InputError("it has sparse weights; convert the model without that optimisation")
        if tensor.ShapeLength() > _MAX_AXES:
            raise IndexError(number)
        shape = tuple(map(tensor.Shape, range(tensor.ShapeLength())))
        dtype, quantisation = (
            _TYPE_NAMES.get(tensor.Type(), "a new type").lower(),
            tensor.Quantization(),
        )
        scales, zero_points, values = np.empty(0), np.zeros(1, int), None
        if quantisation and quantisation.ScaleLength():
            scales = quantisation.ScaleAsNumpy().astype(float)
        if quantisation and quantisation.ZeroPointLength():
            zero_points = quantisation.ZeroPointAsNumpy()
        if dtype in _CONSTANT_TYPES and (data := self._data(tensor.Buffer())):
            values = np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)
        return _FileTensor(shape, dtype, scales, zero_points, values)

    def _data(self, number: int) -> memoryview:
        """Return a buffer's bytes, which some converters put after the end of the FlatBuffer."""
        buffer = self._model.Buffers(number)
        if buffer.DataLength():
            return memoryview(buffer.DataAsNumpy())
        return memoryview(self._content)[buffer.Offset() : buffer.Offset() + buffer.Size()]

    def _name(self, operator: Any) -> str:
        entry = self._model.OperatorCodes(operator.OpcodeIndex())
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        name = _OPERATOR_NAMES.get(code, f"operator {code}")
        return str(entry.CustomCode().decode(errors="replace")[:100]) if name == "CUSTOM" else name


def _window(
    options: Any, size: Pair, dilation: Pair, source: _FileTensor
) -> tuple[SlidingWindow, Pair]:
    """Return an operator's window, and the rows and columns of its result."""
    window = SlidingWindow(size, (options.StrideH(), options.StrideW()), dilation)
    counts, padding = [], []
    for axis, extent in enumerate(source.shape[1:3]):
        span, stride = window.span(axis), window.stride[axis]
        starts = extent if options.Padding() == tflite.Padding.SAME else extent - span + 1
        counts.append(math.ceil(starts / stride))
        padding.append(max((counts[-1] - 1) * stride + span - extent, 0) // 2)
    return window._replace(padding=(padding[0], padding[1])), (counts[0], counts[1])
