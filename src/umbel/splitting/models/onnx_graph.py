"""Loads an ONNX graph and runs it on one batch, within limits.

That gives every constant and every shape, however the exporter computes them, and the outputs that
the network read from it must reproduce.
"""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.reference import ReferenceEvaluator

from umbel.errors import InputError
from umbel.files import NETWORK, check_size, read_bytes
from umbel.splitting.models.chain import probe_inputs
from umbel.splitting.network import MOST_NEURONS

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
MOST_OPERATORS = 5000
MOST_VALUES = 5 * 10**8
"""Of all tensors together. A small file can ask for any number, by broadcasting."""

_MOST_BATCH_VALUES = 10**7


def load_model(file: Path) -> onnx.ModelProto:
    """The model, with the weights that it keeps in files beside it."""
    try:
        model = onnx.load_model_from_string(read_bytes(file, NETWORK))
        beside = {
            file.parent / entry.value
            for tensor in model.graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        check_size(sum(path.stat().st_size for path in beside if path.is_file()), NETWORK, file)
        onnx.load_external_data_for_model(model, str(file.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"{file} is not ONNX, or is cut short; export the model again") from None
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise InputError(
            f"{file} keeps its weights in a file that is not at hand: {error}"
        ) from None
    return model


def evaluate(graph: onnx.GraphProto, opsets: dict[str, int]) -> tuple[str, dict[str, Any]]:
    """The name of the input, and every tensor's value for one batch."""
    _check_operators(graph)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in constants]
    if len(inputs) != 1:
        raise InputError(f"it has {len(inputs)} inputs; export a model with one tensor of features")
    kind = inputs[0].type.tensor_type
    shape = [dimension.dim_value for dimension in kind.shape.dim]
    if len(shape) > 1:
        shape[0] = max(shape[0], 1)
    if not shape or min(shape) < 1 or kind.elem_type not in FLOATS:
        raise InputError("its input is not floats of a fixed size; leave only the batch size open")
    if math.prod(shape[1:] or shape) > MOST_NEURONS or math.prod(shape) > _MOST_BATCH_VALUES:
        raise InputError(f"its input of {shape} is too large; Umbel takes {MOST_NEURONS:,} neurons")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    values, doing = {inputs[0].name: probe_inputs(*shape).astype(dtype)}, "its weights"
    room = MOST_VALUES
    try:
        values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in (node for node in graph.node if node.op_type != "ZipMap"):
            doing = f'{node.op_type} "{node.name}"'
            feeds = {name: values[name] for name in node.input if name}
            # Before opset 14, the evaluator mixes the batch's own statistics in.
            versions = opsets | {"": 15} if node.op_type == "BatchNormalization" else opsets
            step = _alone(node)
            if (room := room - _result_size(step, feeds, versions)) < 0:
                raise ValueError(f"the model's tensors would hold over {MOST_VALUES:,} values")
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(step, opsets=versions).run(None, feeds)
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


def _check_operators(graph: onnx.GraphProto) -> None:
    if len(graph.node) > MOST_OPERATORS:
        raise InputError(
            f"it has {len(graph.node):,} operators, and Umbel reads up to {MOST_OPERATORS:,}"
        )
    made = Counter({entry.name for entry in (*graph.input, *graph.initializer)})
    made.update(name for node in graph.node for name in node.output if name)
    for name in (name for name, count in made.items() if count > 1):
        raise InputError(f'it computes "{name}" twice; export it again')


def _result_size(step: onnx.GraphProto, feeds: Mapping[str, Any], opsets: dict[str, int]) -> int:
    """How many values a step would make. One whose shape rests on values only rearranges them."""
    helper = onnx.helper
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(step, opset_imports=imports)
    for entry in model.graph.input:
        value = np.asarray(feeds[entry.name])
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        entry.type.CopyFrom(helper.make_tensor_type_proto(kind, value.shape))
    results = onnx.shape_inference.infer_shapes(model).graph.output
    return sum(math.prod(d.dim_value for d in r.type.tensor_type.shape.dim) for r in results)
