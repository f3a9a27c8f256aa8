"""Loads an ONNX graph and runs it on one batch, within limits.

That gives every constant and every shape, however the exporter computes them, and the outputs that
the network read from it must reproduce.
"""

import math
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from onnx.reference import ReferenceEvaluator

from umbel.errors import InputError
from umbel.files import NETWORK, check_size
from umbel.memory import check_memory
from umbel.splitting.models.builder import probe_inputs
from umbel.splitting.models.network import MAX_NEURONS
from umbel.splitting.models.protobuf_fields import has_more_fields
from umbel.units import format_some

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
MAX_OPERATORS = 5000
MAX_VALUES = 5 * 10**8
"""The limit on all tensors together. By broadcasting, a small file can ask for any number."""
MAX_FIELDS = 1_000_000
MAX_MULTIPLICATIONS = 10**11

_MIN_OPSETS = {"BatchNormalization": 15, "QuantizeLinear": 19, "DequantizeLinear": 19}
"""The evaluator lacks the earlier versions of these, or mixes a batch's own statistics in."""
_POOL_CELL_COST = 5000  # in multiplications, since the evaluator pools with loops in Python
_MAX_BATCH_VALUES = 10**7
_BYTES_PER_VALUE = 16  # a double, and the evaluator's copy of it


def load_model(content: bytes, file: Path) -> onnx.ModelProto:
    """Load a model, together with any weights that it stores in external data files."""
    try:
        model = _parse(content, file)
        _load_external_data(model.graph, file)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror}") from None
    except DecodeError:
        raise InputError(
            f"{file} is neither ONNX nor TFLite, or is cut short; export the model again"
        ) from None
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise InputError(
            f"{file} keeps its weights in a file that is not at hand: {error}"
        ) from None
    return model


def _parse(content: bytes, file: Path) -> onnx.ModelProto:
    if has_more_fields(content, onnx.ModelProto.DESCRIPTOR, MAX_FIELDS):
        raise InputError(
            f"{file} has over {MAX_FIELDS:,} fields, the most for {NETWORK.kind}; {NETWORK.advice}"
        )
    model = onnx.load_model_from_string(content)
    if (count := len(model.graph.node)) > MAX_OPERATORS:
        raise InputError(f"{file} has {count:,} operators, and Umbel reads up to {MAX_OPERATORS:,}")
    return model


def _load_external_data(graph: onnx.GraphProto, file: Path) -> None:
    """Load the external weights.

    Many tensors may refer to the same bytes, so the limit applies to what is loaded and not to the
    size of the files.
    """
    constants = (entry.t for node in graph.node for entry in node.attribute)
    tensors = list(filter(uses_external_data, (*graph.initializer, *constants)))
    size_bytes = 0
    for tensor in tensors:
        place = {entry.key: entry.value for entry in tensor.external_data}
        path = file.parent / place.get("location", "")
        rest = max(path.stat().st_size - int(place.get("offset", 0)), 0) if path.is_file() else 0
        size_bytes += length if (length := int(place.get("length", 0))) > 0 else rest
    check_size(size_bytes, NETWORK, f"what {file} keeps in files beside it")
    for tensor in tensors:
        load_external_data_for_tensor(tensor, str(file.absolute().parent))
        tensor.data_location = onnx.TensorProto.DEFAULT


def evaluate(
    graph: onnx.GraphProto, opsets: dict[str, int], *, is_dense: bool = True
) -> tuple[str, dict[str, Any]]:
    """Run the graph on one random batch. Returns the input's name, and each tensor by name."""
    _refuse_cycles(graph)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in constants]
    if len(inputs) != 1:
        raise InputError(f"it has {len(inputs)} inputs; export a model with one tensor of features")
    values, doing = {inputs[0].name: _probe(inputs[0], is_dense)}, "its weights"
    values_left, multiplications = MAX_VALUES, 0
    try:
        values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in (node for node in graph.node if node.op_type != "ZipMap"):
            doing = f'{node.op_type} "{node.name}"'
            feeds = {name: values[name] for name in node.input if name}
            versions = opsets | {"": max(opsets.get("", 1), _MIN_OPSETS.get(node.op_type, 1))}
            step = _as_graph(node)
            size = _result_size(step, feeds, versions)
            if (values_left := values_left - size) < 0:
                raise ValueError(f"the model's tensors would hold over {MAX_VALUES:,} values")
            multiplications += size * _inner_size(node, feeds)
            if multiplications > MAX_MULTIPLICATIONS:
                raise ValueError(f"it would take over {MAX_MULTIPLICATIONS:,} multiplications")
            check_memory(size * _BYTES_PER_VALUE, doing)
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(step, opsets=versions).run(None, feeds)
            values.update(zip(node.output, results, strict=False))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the evaluator raises whatever numpy does
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise InputError(f"ONNX cannot evaluate {doing} ({cause}); export it again") from None
    return inputs[0].name, values


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """Return an operator's attributes by name."""
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def refuse_unknown(graph: onnx.GraphProto, known: Container[str], advice: str) -> None:
    """Raise an `InputError` that names the graph's operators which are not `known`."""
    names = (
        node.op_type
        if node.domain in ("", "ai.onnx", "ai.onnx.ml")
        else f"{node.domain}.{node.op_type}"
        for node in graph.node
    )
    if unknown := [name for name in dict.fromkeys(names) if name not in known]:
        raise InputError(f"Umbel does not support {format_some(unknown, 10)}{advice}")


def _probe(entry: onnx.ValueInfoProto, is_dense: bool) -> Any:
    """Return random values for a graph's input: its whole batch if `is_dense`, else one example."""
    kind = entry.type.tensor_type
    shape = [dimension.dim_value for dimension in kind.shape.dim]
    if len(shape) > 1:
        shape[0] = max(shape[0], 1) if is_dense else 1
    is_quantised = not is_dense and kind.elem_type in (
        onnx.TensorProto.INT8,
        onnx.TensorProto.UINT8,
    )
    if not shape or min(shape) < 1 or not (is_quantised or kind.elem_type in FLOATS):
        raise InputError("its input is not floats of a fixed size; leave only the batch size open")
    limit = MAX_NEURONS if is_dense else _MAX_BATCH_VALUES
    if math.prod(shape[1:] or shape) > limit or math.prod(shape) > _MAX_BATCH_VALUES:
        raise InputError(f"its input of {shape} is too large; Umbel takes {limit:,} neurons")
    values = probe_inputs(*shape)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return ((values * 127).astype(int) if is_quantised else values).astype(dtype)


def _as_graph(node: onnx.NodeProto) -> onnx.GraphProto:
    """Wrap a node in a graph, since the evaluator ignores the model's opset for a bare node."""
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return onnx.helper.make_graph([node], "step", inputs, outputs)


def _refuse_cycles(graph: onnx.GraphProto) -> None:
    made = Counter({entry.name for entry in (*graph.input, *graph.initializer)})
    made.update(name for node in graph.node for name in node.output if name)
    for name in (name for name, count in made.items() if count > 1):
        raise InputError(f'it computes "{name}" twice; export it again')


def _inner_size(node: onnx.NodeProto, feeds: Mapping[str, Any]) -> int:
    """Return how many multiplications an operator needs for each value of its result."""
    if node.op_type == "Conv":
        return math.prod(np.shape(feeds[node.input[1]])[1:])
    if node.op_type in ("MaxPool", "AveragePool"):
        return _POOL_CELL_COST * math.prod(attributes_of(node)["kernel_shape"])
    if node.op_type not in ("MatMul", "Gemm"):
        return 0
    is_transposed = attributes_of(node).get("transA")
    return int(np.shape(feeds[node.input[0]])[0 if is_transposed else -1])


def _result_size(step: onnx.GraphProto, feeds: Mapping[str, Any], opsets: dict[str, int]) -> int:
    """Return how many values a step would produce, without running it.

    This is zero if the shape depends on the inputs' values. Such operators only rearrange values.
    """
    helper = onnx.helper
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(step, opset_imports=imports)
    for entry in model.graph.input:
        value = np.asarray(feeds[entry.name])
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        entry.type.CopyFrom(helper.make_tensor_type_proto(kind, value.shape))
    results = onnx.shape_inference.infer_shapes(model).graph.output
    return sum(math.prod(d.dim_value for d in r.type.tensor_type.shape.dim) for r in results)
