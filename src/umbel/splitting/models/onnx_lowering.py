"""Rewrites ONNX's quantised operators, such as QLinearConv, in the QDQ form.

That is: dequantise the inputs, apply the float operator, and quantise the result. The reader and
ONNX's own evaluator then need to know only that form.
"""

from collections.abc import Iterator

import onnx
from onnx import helper

from umbel.errors import InputError
from umbel.splitting.models.onnx_graph import attributes_of

QUANTISED_OPERATORS = {
    # The float operator, its number of quantised inputs, and the places of the bias and of the
    # output's scale among the inputs.
    "QLinearConv": ("Conv", 2, 8, 6),
    "QLinearMatMul": ("MatMul", 2, None, 6),
    "QGemm": ("Gemm", 2, 6, 7),
    "QLinearAdd": ("Add", 2, None, 6),
    "QLinearAveragePool": ("AveragePool", 1, None, 3),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1, None, 3),
    "QLinearSoftmax": ("Softmax", 1, None, 3),
}


def lower_quantised_operators(graph: onnx.GraphProto) -> None:
    """Replace the graph's quantised operators."""
    nodes = [
        each
        for node in graph.node
        for each in (_lowered(node) if node.op_type in QUANTISED_OPERATORS else [node])
    ]
    graph.CopyFrom(helper.make_graph(nodes, "", graph.input, graph.output, graph.initializer))


def _lowered(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    kind, count, bias, scale = QUANTISED_OPERATORS[node.op_type]
    inputs, attributes = [*node.input, *[""] * 9], attributes_of(node)
    attributes.pop("opset", None)
    if attributes.pop("channels_last", 0) or len(node.output) != 1:
        raise InputError(f"Umbel does not support {node.op_type} with these settings")
    output = node.output[0]
    floats = [f"{output}/input {number}" for number in range(count)]
    # Weights may have a scale for each output channel.
    axis = 0 if kind == "Conv" or attributes.get("transB") else 1
    for number, name in enumerate(floats):
        yield helper.make_node("DequantizeLinear", inputs[3 * number :][:3], [name], axis=axis)
    if bias and inputs[bias]:
        steps = f"{output}/bias scale"
        floats.append(f"{output}/bias")
        yield helper.make_node("Mul", [inputs[1], inputs[4]], [steps])
        yield helper.make_node("DequantizeLinear", [inputs[bias], steps], floats[-1:], axis=0)
    result = f"{output}/float" if inputs[scale] else output
    yield helper.make_node(kind, floats, [result], node.name, **attributes)
    if inputs[scale]:
        yield helper.make_node("QuantizeLinear", [result, *inputs[scale : scale + 2]], [output])
