"""What the tests of this folder share."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from umbel.splitting.loading import load_network

INPUTS = np.random.default_rng(5).normal(size=(40, 4)).astype("f4")


CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def read(model):
    return load_network(model, 0)[0]


def export_onnx(module, shape=(1, 4)):
    open_batch = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        module.eval(), (torch.zeros(shape),), "model.onnx", dynamo=False, **open_batch
    )
    return "model.onnx"


def save_onnx(*steps, listed=False, **constants):
    """A step is an operator, its inputs and its attributes. Results are named "0", "1", ..."""
    nodes = [
        helper.make_node(kind, inputs.split(), [str(number)], **attributes)
        for number, (kind, inputs, attributes) in enumerate(steps)
    ]
    tensors = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    inputs = [("x", ["batch", 4]), *((t.name, t.dims) for t in tensors if listed)]
    graph = helper.make_graph(
        nodes,
        "net",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims)
            for name, dims in inputs
        ],
        [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
        tensors,
    )
    onnx.save(helper.make_model(graph), "model.onnx")
    return "model.onnx"
