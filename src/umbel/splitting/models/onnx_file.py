"""Reads a fully connected network from an ONNX file.

ONNX's reference evaluator runs the graph on one batch. That gives every constant and every shape,
however the exporter computes them, and the outputs that the network read must reproduce.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.reference import ReferenceEvaluator

from umbel.errors import InputError
from umbel.splitting.activations import Activation
from umbel.splitting.models.chain import Chain, class_name, probe_inputs
from umbel.splitting.network import MOST_NEURONS, Network
from umbel.units import format_some

_MOST_BATCH_VALUES = 10**7
_ACTIVATIONS = {
    "Relu": ("relu", 0.0),
    "Sigmoid": ("sigmoid", 0.0),
    "Tanh": ("tanh", 0.0),
    "Gelu": ("gelu", 0.0),
    "LeakyRelu": ("leaky_relu", 0.01),
    "Elu": ("elu", 1.0),
}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_OTHER_STEPS = {"Gemm", "MatMul", "BatchNormalization", "Scaler", "Clip", "Softmax", "LogSoftmax"}
_STEPS = {*_ACTIVATIONS, *_RESHAPES, *_ARITHMETIC, *_OTHER_STEPS}
_ON_CONSTANTS = {"Constant", "Shape", "Gather", "Slice", "Concat", "Transpose", "Sqrt"}
_LABELLING = {"ArgMax", "ArrayFeatureExtractor", "ZipMap"}
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def read_onnx(file: Path) -> tuple[Network, list[str]]:
    """The network, and remarks on how it differs from the file."""
    try:
        model = onnx.load(file, format="protobuf")
    except OSError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"{file} is not ONNX, or is cut short; export the model again") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(
            f"{file} keeps its weights in a file that is not at hand: {error}"
        ) from None
    try:
        reader = _Reader(model)
        return reader.read(), reader.chain.remarks
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        _refuse_unknown(self.graph)
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.source, self.values = _evaluate(self.graph, opsets)
        shape = self.values[self.source].shape
        self.batch = shape[0] if len(shape) > 1 else 1
        self.chain = Chain(math.prod(shape) // self.batch)
        self.varying = {self.source}
        self.users: dict[str, list[onnx.NodeProto]] = {}
        for node in self.graph.node:
            if node.op_type != "Shape" and (used := self.varying & set(node.input)):
                self.varying |= set(node.output)
                for name in used:
                    self.users.setdefault(name, []).append(node)

    def read(self) -> Network:
        tensor = self.source
        while (users := self.users.get(tensor)) and not self._is_labelling(tensor):
            tensor = self._step(tensor, users)
        self._read_labels(tensor)
        probe = self.values[self.source].reshape(self.batch, -1).astype(float)
        return self.chain.network(probe, self.values[tensor])

    def _step(self, tensor: str, users: list[onnx.NodeProto]) -> str:
        """Add what is done to this tensor to the chain, and return the result's name."""
        node, *others = users
        if any(output.name == tensor for output in self.graph.output):
            raise InputError(f'"{tensor}" is an output in mid-network; export only the last one')
        if others and _is_silu(tensor, users) and len(self.users[node.output[0]]) == 1:
            self.chain.activate(Activation("silu"))
            return str(others[0].output[0])
        if others or sum(name in self.varying for name in node.input) > 1:
            raise InputError(
                f'it branches at "{tensor}", into {format_some([n.op_type for n in users])}; '
                "Umbel splits a plain chain of layers, with no skip connections"
            )
        if node.op_type not in _STEPS or (
            node.input[0] != tensor and node.op_type not in _ARITHMETIC
        ):
            raise _unsupported(node, "on the data in this way")
        self._apply(node, tensor)
        return str(node.output[0])

    def _apply(self, node: onnx.NodeProto, tensor: str) -> None:
        kind, chain, given = node.op_type, self.chain, _attributes(node)
        constants: list[Any] = [self.values.get(name) for name in node.input if name != tensor]
        constants += [None, None]  # for optional inputs that are left out
        if kind in _ACTIVATIONS and given.get("approximate", b"none") == b"none":
            name, alpha = _ACTIVATIONS[kind]
            chain.activate(Activation(name, given.get("alpha", alpha)))
        elif kind in ("Gemm", "MatMul") and not given.get("transA"):
            weights = np.atleast_2d(
                constants[0] if given.get("transB") else np.transpose(constants[0])
            )
            chain.linear(given.get("alpha", 1.0) * weights.astype(float))
            if constants[1] is not None:
                chain.affine(shift=given.get("beta", 1.0) * self._by_neuron(constants[1], node))
        elif kind in _ARITHMETIC:
            self._arithmetic(node, self._by_neuron(constants[0], node), node.input[0] == tensor)
        elif kind == "Scaler":
            scale = np.array(given.get("scale", 1.0))
            chain.affine(scale, -scale * np.array(given.get("offset", 0.0)))
        elif kind == "BatchNormalization" and not given.get("training_mode"):
            spare = (1,) * (self.values[tensor].ndim - 2)
            scale, shift, mean, variance = (
                self._by_neuron(np.reshape(each, (-1, *spare)), node) for each in constants[:4]
            )
            chain.normalise(mean, variance + given.get("epsilon", 1e-5), scale, shift)
        elif kind == "Clip" and (
            given.get("min", constants[0]),
            given.get("max", constants[1]),
        ) == (0, 6):
            chain.activate(Activation("relu6"))
        elif kind in ("Softmax", "LogSoftmax"):
            chain.end_with("softmax" if kind == "Softmax" else "log_softmax")
        elif kind not in _RESHAPES or given.get("to", _FLOATS[0]) not in _FLOATS:
            raise _unsupported(node, "with these settings")

    def _arithmetic(self, node: onnx.NodeProto, constant: Any, is_data_first: bool) -> None:
        if not self.chain.arithmetic(node.op_type.lower(), constant, is_data_first=is_data_first):
            raise _unsupported(node, "by the data, or by zero")

    def _by_neuron(self, constant: Any, node: onnx.NodeProto) -> Any:
        """Broadcast a constant as the operator does, and take one example's part."""
        shape = self.values[node.output[0]].shape
        if math.prod(shape) != self.batch * self.chain.width:
            raise _unsupported(node, "where it changes the number of values")
        return np.broadcast_to(constant, shape).reshape(self.batch, -1)[0].astype(float)

    def _is_labelling(self, tensor: str) -> bool:
        """Whether all that follows only names the class, as scikit-learn's exporter has it."""
        users = self.users.get(tensor, [])
        if [node.op_type for node in users] == ["Sub", "Concat"]:
            one, pair = self.values.get(users[0].input[0]), [users[0].output[0], tensor]
            is_pair = list(users[1].input) == pair and self.chain.width == 1
            return is_pair and bool(np.all(one == 1)) and self._only_labels(users[1].output[0])
        return any(node.op_type in _LABELLING for node in users) and self._only_labels(tensor)

    def _only_labels(self, tensor: str) -> bool:
        return all(
            node.op_type in _LABELLING | _RESHAPES
            and (node.op_type, node.input[0]) != ("ArrayFeatureExtractor", tensor)
            and self._only_labels(node.output[0])
            for node in self.users.get(tensor, [])
        )

    def _read_labels(self, tensor: str) -> None:
        if tensor in self.users:
            kept = "the second class's probability" if self.chain.width == 1 else "the scores"
            self.chain.remarks.append(f"the model goes on to name the class; the nodes give {kept}")
        for node in self.graph.node:
            if node.op_type == "ArrayFeatureExtractor" and node.input[0] not in self.varying:
                self.chain.classes = tuple(map(class_name, self.values[node.input[0]].ravel()))


def _refuse_unknown(graph: onnx.GraphProto) -> None:
    known = _STEPS | _ON_CONSTANTS | _LABELLING
    names = [
        node.op_type
        if node.domain in ("", "ai.onnx", "ai.onnx.ml")
        else f"{node.domain}.{node.op_type}"
        for node in graph.node
    ]
    if unknown := [name for name in dict.fromkeys(names) if name not in known]:
        raise InputError(
            f"Umbel does not support {format_some(unknown, 10)}; "
            "it splits fully connected layers, so export only that part of the model"
        )


def _evaluate(graph: onnx.GraphProto, opsets: dict[str, int]) -> tuple[str, dict[str, Any]]:
    """The name of the input, and every tensor's value for one batch."""
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in constants]
    if len(inputs) != 1:
        raise InputError(f"it has {len(inputs)} inputs; export a model with one tensor of features")
    kind = inputs[0].type.tensor_type
    shape = [dimension.dim_value for dimension in kind.shape.dim]
    if len(shape) > 1:
        shape[0] = max(shape[0], 1)
    if not shape or min(shape) < 1 or kind.elem_type not in _FLOATS:
        raise InputError("its input is not floats of a fixed size; leave only the batch size open")
    if math.prod(shape[1:] or shape) > MOST_NEURONS or math.prod(shape) > _MOST_BATCH_VALUES:
        raise InputError(f"its input of {shape} is too large; Umbel takes {MOST_NEURONS:,} neurons")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    values, doing = {inputs[0].name: probe_inputs(*shape).astype(dtype)}, "its weights"
    try:
        values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in (node for node in graph.node if node.op_type != "ZipMap"):
            doing = f'{node.op_type} "{node.name}"'
            feeds = {name: values[name] for name in node.input if name}
            # Before opset 14, the evaluator mixes the batch's own statistics in.
            versions = opsets | {"": 15} if node.op_type == "BatchNormalization" else opsets
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(_alone(node), opsets=versions).run(None, feeds)
            values.update(zip(node.output, results, strict=False))
    except Exception as error:  # the evaluator raises whatever numpy does
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise InputError(f"ONNX cannot evaluate {doing} ({cause}); export it again") from None
    return inputs[0].name, values


def _alone(node: onnx.NodeProto) -> onnx.GraphProto:
    """The evaluator heeds the model's opset for a graph, but not for a bare node."""
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return onnx.helper.make_graph([node], "step", inputs, outputs)


def _is_silu(tensor: str, users: list[onnx.NodeProto]) -> bool:
    kinds = [node.op_type for node in users]
    return kinds == ["Sigmoid", "Mul"] and set(users[1].input) == {tensor, users[0].output[0]}


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def _unsupported(node: onnx.NodeProto, how: str) -> InputError:
    return InputError(
        f'Umbel does not support {node.op_type} {how} (at "{node.output[0]}"); '
        "export the model without it"
    )
