import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from torch import nn
from torch.nn import functional

from tests.splitting.models.cases import CLOSE, read
from umbel.errors import InputError
from umbel.splitting.loading import load_network

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def classifier():
    return (3, 12, 10), [
        *(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
        Block(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6(), nn.Conv2d(4, 4, 1)),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 6, (2, 1)), nn.Flatten(), nn.Linear(24, 5), nn.Softmax(1)),
    ]


def sequence():
    return (2, 40), [
        *(nn.Conv1d(2, 6, 5, dilation=2), nn.ReLU(), nn.AvgPool1d(2), nn.Conv1d(6, 4, 3, 2, 1)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3)),
    ]


def uncommon():
    mean = torch.tensor([0.1, 0.7]).reshape(2, 1, 1)
    return (2, 11, 9), [
        *(
            Apply(lambda x: (x - mean) / 2),
            nn.ZeroPad2d((0, 1, 2, 0)),
            nn.Conv2d(2, 4, 2, groups=2),
        ),
        *(
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.AvgPool2d(3, 1, 1),
        ),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        *(nn.Conv2d(4, 3, 4, padding="same"), Apply(lambda x: x.mean(3))),
    ]


def channels_last():
    return (6, 5, 2), [
        *(Apply(lambda x: x.permute(0, 3, 1, 2)), nn.Conv2d(2, 3, 3)),
        Apply(lambda x: functional.relu(x).permute(0, 2, 3, 1).reshape(x.size(0), -1)),
        *(nn.Dropout(), nn.Linear(36, 4), nn.LogSoftmax(1)),
    ]


def skip_connections():
    return (6,), [Block(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6)), nn.Linear(6, 2)]


def build(make):
    """Return a module, inputs for it, and its outputs for those."""
    torch.manual_seed(0)
    shape, layers = make()
    module = nn.Sequential(*layers).eval()
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.5, 2)
    inputs = torch.randn(30, *shape)
    return module, inputs.numpy(), module(inputs).detach().numpy().reshape(30, -1)


def export(module, inputs, opset=17):
    example = (torch.from_numpy(inputs[:1]),)
    torch.onnx.export(
        module, example, "m.onnx", opset_version=opset, dynamo=False, input_names=["x"]
    )
    return "m.onnx"


@pytest.mark.parametrize("source", ["module", 11, 18])
@pytest.mark.parametrize("make", [classifier, sequence, uncommon, channels_last, skip_connections])
def test_a_module_and_its_onnx_files_give_the_modules_outputs(make, source):
    module, inputs, expected = build(make)
    if source == "module":
        network = load_network(module, 0, inputs.shape[1:] if inputs.ndim > 2 else None)[0]
    else:
        network = read(export(module, inputs, source))
    np.testing.assert_allclose(network(inputs.reshape(30, -1)), expected, **CLOSE)


def test_normalisation_and_activations_cost_no_layer_of_their_own():
    module, inputs, _ = build(classifier)
    kinds = [layer.kind for layer in read(export(module, inputs)).layers]
    assert " ".join(kinds) == "convolution depthwise convolution add max_pool convolution dense"


class Calibration(CalibrationDataReader):
    def __init__(self, inputs):
        self.rows = ({"x": row[None]} for row in inputs)

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize(
    ("make", "opset", "form", "activations", "per_channel"),
    [
        (classifier, 17, QuantFormat.QDQ, QuantType.QInt8, True),
        (classifier, 11, QuantFormat.QDQ, QuantType.QUInt8, False),
        (classifier, 13, QuantFormat.QOperator, QuantType.QUInt8, True),
        (sequence, 17, QuantFormat.QDQ, QuantType.QInt8, False),
        (sequence, 11, QuantFormat.QOperator, QuantType.QUInt8, False),
        (skip_connections, 17, QuantFormat.QDQ, QuantType.QInt8, True),
    ],
)
def test_a_quantised_file_gives_onnxruntimes_outputs(make, opset, form, activations, per_channel):
    module, inputs, _ = build(make)
    settings = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    quantize_static(export(module, inputs, opset), "q.onnx", Calibration(inputs), **settings)
    options = onnxruntime.SessionOptions()
    # Its fastest kernels for x86 saturate, and so depend on the processor.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession("q.onnx", options)
    expected = np.array([session.run(None, {"x": row[None]})[0].ravel() for row in inputs])
    network = read("q.onnx")
    steps = np.abs(network(inputs.reshape(30, -1)) - expected) / network.output_quantisation.scale
    assert network.is_int8
    assert steps.max() < 2.01
    assert steps.mean() < 0.3


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.Sigmoid(), "does not support Sigmoid"),
        (nn.Upsample(scale_factor=2), "does not support Resize"),
        (nn.ReflectionPad2d(1), "Pad .* other than zeros"),
        (Apply(lambda x: torch.cat([x, x], 1)), "Concat .* works on the data"),
        (Apply(lambda x: x * x), "Mul .* depends on the data"),
        (Apply(lambda x: x + torch.arange(4.0)), "varies within a channel"),
        (Apply(lambda x: x if x.sum() > 0 else -x), "torch cannot export"),
        (Apply(lambda x: (x.data.clamp_(-6, 6), x)[1]), "other outputs than it does itself"),
        (nn.Linear(5, 2), r"cannot export the module for an input of \[1, 2, 4, 4\]"),
    ],
)
def test_anything_else_is_refused_by_name(layer, cause):
    with pytest.raises(InputError, match=cause):
        load_network(nn.Sequential(nn.Conv2d(2, 2, 1), layer), 0, (2, 4, 4))
