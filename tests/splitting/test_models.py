from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from sklearn.decomposition import PCA
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from tests.splitting.cases import STORED
from umbel.errors import InputError
from umbel.splitting.loading import load_network

INPUTS = np.random.default_rng(5).normal(size=(40, 4)).astype("f4")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)
        self.rest = nn.Sequential(
            nn.Dropout(), nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 5), nn.ReLU6()
        )
        self.last = nn.Linear(5, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = functional.leaky_relu(self.first(x.view(x.size(0), -1)), 0.2)
        return torch.log_softmax(self.last(self.rest(self.norm(x))), dim=1)


class Residual(nn.Linear):
    def forward(self, x):
        return x + functional.linear(x, self.weight)


def read(model):
    return load_network(model, 0)[0]


def exported(module, shape=(1, 4)):
    open_batch = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        module.eval(), (torch.zeros(shape),), "model.onnx", dynamo=False, **open_batch
    )
    return "model.onnx"


def saved(*steps, listed=False, **constants):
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


@pytest.mark.parametrize("through_onnx", [False, True])
def test_a_torch_module_keeps_its_outputs_and_its_pruning(through_onnx):
    torch.manual_seed(0)
    module = Mixed()
    prune.l1_unstructured(module.last, "weight", 7)
    network = read(exported(module, (1, 2, 2)) if through_onnx else module)
    assert through_onnx or module.training
    assert network.sizes == (4, 6, 5, 5, 3)
    assert network.masks[-1].sum() == 15 - 7
    np.testing.assert_allclose(
        network(INPUTS), module.eval()(torch.tensor(INPUTS)).detach(), **CLOSE
    )


@pytest.mark.parametrize(
    "part", [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.ELU(0.5), nn.GELU(), nn.LeakyReLU()]
)
def test_each_activation_is_the_same_from_torch_and_from_onnx(part):
    module = nn.Sequential(part, nn.Linear(4, 3), nn.BatchNorm1d(3), part, nn.BatchNorm1d(3)).eval()
    for network in (read(module), read(exported(module))):
        np.testing.assert_allclose(network(INPUTS), module(torch.tensor(INPUTS)).detach(), **CLOSE)


def test_tensorflows_forms_are_read():
    rng = np.random.default_rng(0)
    file = saved(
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


def test_scikit_learns_objects_keep_their_outputs():
    settings = {"hidden_layer_sizes": (5,), "max_iter": 5}
    for classes in (2, 3):
        model = make_pipeline(StandardScaler(), MLPClassifier(activation="logistic", **settings))
        model.fit(INPUTS, np.arange(40) % classes)
        np.testing.assert_allclose(
            read(model)(INPUTS)[:, -1], model.predict_proba(INPUTS)[:, -1], **CLOSE
        )
    model = make_pipeline(MinMaxScaler(), MLPRegressor(**settings)).fit(INPUTS, INPUTS[:, :2])
    np.testing.assert_allclose(read(model)(INPUTS), model.predict(INPUTS), **CLOSE)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "support LayerNorm"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU("tanh")), "GELU with these settings"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)), "other outputs"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 1)), "before its end"),
        (lambda: Residual(4, 4), "branches"),
        (lambda: exported(Residual(4, 4)), "branches"),
        (lambda: exported(nn.Conv1d(1, 1, 2), (1, 1, 4)), "support Conv"),
        (lambda: exported(nn.Linear(2, 3), (1, 2, 2)), "only fully connected"),
        (lambda: exported(nn.Sequential(nn.Linear(4, 4), nn.Hardtanh())), "Clip with these"),
        (lambda: saved(("MatMul", "x w", {}), ("Sqrt", "0", {}), w=np.eye(4)), "support Sqrt"),
        (lambda: saved(("MatMul", "x w", {}), ("Cast", "0", {"to": 7}), w=np.eye(4)), "Cast"),
        (lambda: saved(("MatMul", "x w", {}), w=np.eye(3)), "cannot evaluate MatMul"),
        (lambda: saved(("MatMul", "x w", {}), w=np.full((4, 1), np.nan)), "NaN"),
        (lambda: saved(("Relu", "x", {"domain": "mine"})), "support mine.Relu"),
        (lambda: make_pipeline(PCA(), MLPRegressor()), "support PCA"),
        (MLPClassifier, "not trained"),
        (lambda: "absent.onnx", "cannot read absent.onnx"),
        (object, "the model is a object"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, cause):
    with pytest.raises(InputError, match=cause):
        read(make())


def test_a_damaged_file_is_refused():
    whole = (STORED / "sklearn-classes.onnx").read_bytes()
    for length in range(0, len(whole) - 50, 37):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.onnx"):
            read("cut.onnx")


def test_weights_beside_the_file_are_found_or_missed_by_name():
    model = onnx.load(saved(("MatMul", "x w", {}), w=np.ones((4, 2))))
    onnx.save(model, "split.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    assert read("split.onnx").sizes == (4, 2)
    Path("w.data").unlink()
    with pytest.raises(InputError, match=r"w\.data"):
        read("split.onnx")


@pytest.mark.parametrize("opset", [9, 13, 17])
def test_batch_normalisation_is_read_at_old_opsets_too(opset):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2)).eval()
    model[1].running_mean.normal_()
    torch.onnx.export(model, torch.zeros(1, 4), "m.onnx", opset_version=opset, dynamo=False)
    expected = model(torch.from_numpy(INPUTS)).detach()
    np.testing.assert_allclose(read("m.onnx")(INPUTS), expected, **CLOSE)


def test_work_that_tracing_cannot_see_is_refused():
    class Clamping(nn.Module):
        def forward(self, x):
            x.data.clamp_(-6, 6)
            return x

    with pytest.raises(InputError, match="branches"):
        read(nn.Sequential(nn.Linear(4, 2), Clamping()))
    hooked = nn.Linear(4, 2)
    hooked.register_forward_hook(lambda _module, _inputs, outputs: outputs.clamp(max=6))
    with pytest.raises(InputError, match="Linear has a hook"):
        read(hooked)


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


def test_inputs_too_far_from_zero_for_32_bits_are_remarked_on():
    model = make_pipeline(StandardScaler(), MLPRegressor(max_iter=1, random_state=0))
    model.fit(INPUTS * 1e-3 + np.float64(52), INPUTS[:, 0])
    assert "subtract a constant first" in load_network(model, 0)[1][0]


def test_arithmetic_with_numbers_is_folded_into_a_torch_module():
    class Scaling(nn.Module):
        def forward(self, x):
            return 1 - (x / 255 - 0.5) * 2 + 3

    model = nn.Sequential(Scaling(), nn.Linear(4, 2))
    np.testing.assert_allclose(
        read(model)(INPUTS), model(torch.from_numpy(INPUTS)).detach(), **CLOSE
    )
