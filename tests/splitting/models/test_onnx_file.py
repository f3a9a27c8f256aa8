from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

from tests.splitting.cases import STORED
from tests.splitting.models.cases import CLOSE, INPUTS, read, save_onnx
from umbel.errors import InputError
from umbel.splitting.loading import load_network

pytestmark = pytest.mark.filterwarnings("ignore")


def test_tensorflows_forms_are_read():
    rng = np.random.default_rng(0)
    file = save_onnx(
        ("Sub", "x mean", {}),
        ("Div", "0 mean", {}),
        ("Gemm", "1 w b", {"alpha": 2.0, "beta": 0.5}),
        ("Relu", "2", {}),
        ("MatMul", "3 v", {}),
        ("Add", "c 4", {}),
        ("Softmax", "5", {}),
        ("Identity", "6", {}),
        listed=True,
        **{
            name: rng.normal(size=size)
            for name, size in {"mean": 4, "w": (4, 4), "b": 4, "v": (4, 2), "c": 2}.items()
        },
    )
    expected = ReferenceEvaluator(file).run(None, {"x": INPUTS})[0]
    assert read(file).sizes == (4, 4, 2)
    np.testing.assert_allclose(read(file)(INPUTS), expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "sizes", "head", "classes"),
    [
        ("binary", (4, 5, 1), None, ("0", "1")),
        ("classes", (4, 5, 3), "softmax", ("a", "b", "c")),
        ("regressor", (4, 5, 3, 1), None, ()),
    ],
)
def test_scikit_learns_exports_are_read(name, sizes, head, classes):
    network, remarks = load_network(STORED / f"sklearn-{name}.onnx", 0)
    assert (network.sizes, network.head, network.classes) == (sizes, head, classes)
    assert bool(remarks) == bool(classes)


def test_a_damaged_file_is_refused():
    whole = (STORED / "sklearn-classes.onnx").read_bytes()
    for length in range(0, len(whole) - 50, 37):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.onnx"):
            read("cut.onnx")


def test_weights_beside_the_file_are_found_or_missed_by_name():
    model = onnx.load(save_onnx(("MatMul", "x w", {}), w=np.ones((4, 2))))
    onnx.save(model, "split.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    assert read("split.onnx").sizes == (4, 2)
    Path("w.data").unlink()
    with pytest.raises(InputError, match=r"w\.data"):
        read("split.onnx")


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_batch_normalisation_is_read_at_old_opsets_too(opset):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2)).eval()
    model[1].running_mean.normal_()
    torch.onnx.export(model, torch.zeros(1, 4), "m.onnx", opset_version=opset, dynamo=False)
    expected = model(torch.from_numpy(INPUTS)).detach()
    np.testing.assert_allclose(read("m.onnx")(INPUTS), expected, **CLOSE)


def test_picking_some_outputs_is_not_taken_for_naming_the_class():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["scores"]),
        helper.make_node("ArrayFeatureExtractor", ["scores", "some"], ["y"], domain="ai.onnx.ml"),
    ]
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 4]) for n in "xy")
    constants = map(numpy_helper.from_array, (INPUTS[:4], np.array([2, 0])), ("w", "some"))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "g", [x], [y], list(constants))
    onnx.save(helper.make_model(graph, opset_imports=opsets), "m.onnx")
    with pytest.raises(InputError, match="ArrayFeatureExtractor"):
        read("m.onnx")
