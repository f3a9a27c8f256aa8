"""Reads an ONNX file: a plain chain of dense layers here, and any other in onnx_layers.py."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from umbel.errors import InputError
from umbel.memory import refusing_memory_errors
from umbel.splitting.models.activations import DEFAULT_ALPHAS, Activation
from umbel.splitting.models.builder import NetworkBuilder
from umbel.splitting.models.graph_network import AnyNetwork
from umbel.splitting.models.labels import class_name
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.models.onnx_graph import (
    FLOATS,
    attributes_of,
    evaluate,
    load_model,
    refuse_unknown,
)
from umbel.splitting.models.onnx_layers import is_graph, read_onnx_graph
from umbel.units import format_some

_ACTIVATION_NAMES = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Gelu": "gelu",
    "LeakyRelu": "leaky_relu",
    "Elu": "elu",
}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_OTHER_STEPS = {"Gemm", "MatMul", "BatchNormalization", "Scaler", "Clip", "Softmax", "LogSoftmax"}
_STEPS = {*_ACTIVATION_NAMES, *_RESHAPES, *_ARITHMETIC, *_OTHER_STEPS}
_ON_CONSTANTS = {"Constant", "Shape", "Gather", "Slice", "Concat", "Transpose", "Sqrt"}
_LABELLING = {"ArgMax", "ArrayFeatureExtractor", "ZipMap"}


def read_onnx(content: bytes, file: Path) -> tuple[AnyNetwork, list[str]]:
    """Return the network in an ONNX file, and remarks on how it differs from the file."""
    model = load_model(content, file)
    try:
        with refusing_memory_errors("it"):
            if is_graph(model.graph):
                return read_onnx_graph(model), []
            reader = _OnnxReader(model)
            return reader.read(), reader.builder.remarks
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


class _OnnxReader:
    """Follows the data from the graph's input to its output, and hands each step to a builder."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        refuse_unknown(
            self.graph, _STEPS | _ON_CONSTANTS | _LABELLING, "; export the model without it"
        )
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.source, self.values = evaluate(self.graph, opsets)
        shape = self.values[self.source].shape
        self.batch = shape[0] if len(shape) > 1 else 1
        self.builder = NetworkBuilder(math.prod(shape) // self.batch)
        self.varying = {self.source}
        self.users: dict[str, list[onnx.NodeProto]] = {}
        for node in self.graph.node:
            if node.op_type != "Shape" and (used := self.varying & set(node.input)):
                self.varying |= set(node.output)
                for name in used:
                    self.users.setdefault(name, []).append(node)

    def read(self) -> DenseNetwork:
        tensor = self.source
        while (users := self.users.get(tensor)) and not self._is_labelling(tensor):
            tensor = self._step(tensor, users)
        self._read_labels(tensor)
        probe = self.values[self.source].reshape(self.batch, -1).astype(float)
        return self.builder.build(probe, self.values[tensor])

    def _step(self, tensor: str, users: list[onnx.NodeProto]) -> str:
        """Add the operator that consumes this tensor, and return the name of its result."""
        node, *others = users
        if any(output.name == tensor for output in self.graph.output):
            raise InputError(f'"{tensor}" is an output in mid-network; export only the last one')
        if others and _is_silu(tensor, users) and len(self.users[node.output[0]]) == 1:
            self.builder.activate(Activation("silu"))
            return str(others[0].output[0])
        if others or sum(name in self.varying for name in node.input) > 1:
            raise InputError(
                f'it branches at "{tensor}", into {format_some([n.op_type for n in users])}; '
                "Umbel joins two branches only by adding them"
            )
        if node.op_type not in _STEPS or (
            node.input[0] != tensor and node.op_type not in _ARITHMETIC
        ):
            raise _unsupported(node, "on the data in this way")
        self._apply(node, tensor)
        return str(node.output[0])

    def _apply(self, node: onnx.NodeProto, tensor: str) -> None:
        kind, builder, given = node.op_type, self.builder, attributes_of(node)
        constants: list[Any] = [self.values.get(name) for name in node.input if name != tensor]
        constants += [None, None]  # for optional inputs that are left out
        if kind in _ACTIVATION_NAMES and given.get("approximate", b"none") == b"none":
            name = _ACTIVATION_NAMES[kind]
            builder.activate(Activation(name, given.get("alpha", DEFAULT_ALPHAS.get(name, 0.0))))
        elif kind in ("Gemm", "MatMul") and not given.get("transA"):
            weights = np.atleast_2d(
                constants[0] if given.get("transB") else np.transpose(constants[0])
            )
            builder.linear(given.get("alpha", 1.0) * weights.astype(float))
            if constants[1] is not None:
                builder.affine(shift=given.get("beta", 1.0) * self._by_neuron(constants[1], node))
        elif kind in _ARITHMETIC:
            self._arithmetic(node, self._by_neuron(constants[0], node), node.input[0] == tensor)
        elif kind == "Scaler":
            scale = np.array(given.get("scale", 1.0))
            builder.affine(scale, -scale * np.array(given.get("offset", 0.0)))
        elif kind == "BatchNormalization" and not given.get("training_mode"):
            spare = (1,) * (self.values[tensor].ndim - 2)
            scale, shift, mean, variance = (
                self._by_neuron(np.reshape(each, (-1, *spare)), node) for each in constants[:4]
            )
            builder.normalise(mean, variance + given.get("epsilon", 1e-5), scale, shift)
        elif kind == "Clip" and _clip_range(given, constants) == (0, 6):
            builder.activate(Activation("relu6"))
        elif kind in ("Softmax", "LogSoftmax"):
            builder.end_with("softmax" if kind == "Softmax" else "log_softmax")
        elif kind not in _RESHAPES or given.get("to", FLOATS[0]) not in FLOATS:
            raise _unsupported(node, "with these settings")

    def _arithmetic(self, node: onnx.NodeProto, constant: Any, is_data_first: bool) -> None:
        if not self.builder.arithmetic(node.op_type.lower(), constant, is_data_first=is_data_first):
            raise _unsupported(node, "by the data, or by zero")

    def _by_neuron(self, constant: Any, node: onnx.NodeProto) -> Any:
        """Broadcast a constant as the operator does, and return its value for each neuron."""
        shape = self.values[node.output[0]].shape
        if math.prod(shape) != self.batch * self.builder.width:
            raise _unsupported(node, "where it changes the number of values")
        return np.broadcast_to(constant, shape).reshape(self.batch, -1)[0].astype(float)

    def _is_labelling(self, tensor: str) -> bool:
        """Return whether the rest of the graph only turns scores into a class label.

        scikit-learn's exporter ends every classifier that way.
        """
        users = self.users.get(tensor, [])
        if [node.op_type for node in users] == ["Sub", "Concat"]:
            one, pair = self.values.get(users[0].input[0]), [users[0].output[0], tensor]
            is_pair = list(users[1].input) == pair and self.builder.width == 1
            return is_pair and bool(np.all(one == 1)) and self._only_labels(users[1].output[0])
        return any(node.op_type in _LABELLING for node in users) and self._only_labels(tensor)

    def _only_labels(self, tensor: str) -> bool:
        later = {tensor}
        for node in (node for node in self.graph.node if node.op_type != "Shape"):
            if not later.isdisjoint(node.input):
                picks_scores = node.op_type == "ArrayFeatureExtractor" and node.input[0] in later
                if picks_scores or node.op_type not in _LABELLING | _RESHAPES:
                    return False
                later.update(node.output[:1])
        return True

    def _read_labels(self, tensor: str) -> None:
        if tensor in self.users:
            kept = "the second class's probability" if self.builder.width == 1 else "the scores"
            self.builder.remarks.append(
                f"the model goes on to name the class; the nodes give {kept}"
            )
        for node in self.graph.node:
            if node.op_type == "ArrayFeatureExtractor" and node.input[0] not in self.varying:
                self.builder.classes = tuple(map(class_name, self.values[node.input[0]].ravel()))


def _clip_range(attributes: dict[str, Any], constants: list[Any]) -> tuple[Any, Any]:
    """Return the limits of a Clip, which are attributes in old opsets and inputs in new ones."""
    return attributes.get("min", constants[0]), attributes.get("max", constants[1])


def _is_silu(tensor: str, users: list[onnx.NodeProto]) -> bool:
    kinds = [node.op_type for node in users]
    return kinds == ["Sigmoid", "Mul"] and set(users[1].input) == {tensor, users[0].output[0]}


def _unsupported(node: onnx.NodeProto, how: str) -> InputError:
    return InputError(
        f'Umbel does not support {node.op_type} {how} (at "{node.output[0]}"); '
        "export the model without it"
    )
