from pathlib import Path

import numpy as np
import pytest

from tests.splitting.models.cases import CLOSE, read
from tests.splitting.models.tflite_models import (
    MODELS,
    TfliteWriter,
    perceptron,
    random_inputs,
    residual,
    run_litert,
)
from umbel.errors import InputError
from umbel.splitting.loading import load_network
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import plan_split


def run_on_motes(file, inputs):
    return run_split(plan_split(file, nodes=2, layout="rows"), inputs, radio="memory").outputs


@pytest.mark.parametrize("model", MODELS)
def test_int8_gives_exactly_what_the_reference_kernels_give(model):
    network = read(file := model())
    inputs = random_inputs(200, network.sizes[0])
    found = network.output_quantisation.encode(network(network.input_quantisation.decode(inputs)))
    expected = run_litert(file, inputs).astype(int)
    assert expected.std(axis=0).mean() > 3
    assert np.abs(found - expected).max() <= (1 if network.head else 0)


@pytest.mark.parametrize("model", MODELS)
def test_floats_give_what_the_reference_kernels_give(model):
    network = read(file := model("float32"))
    inputs = random_inputs(20, network.sizes[0], "float32")
    np.testing.assert_allclose(network(inputs), run_litert(file, inputs), **CLOSE)


@pytest.mark.parametrize("layer", ["dense", "conv", "add", "mean"])
def test_halves_are_rounded_as_by_the_reference_kernels(layer):
    """With scales that are powers of two, many results lie exactly between two steps."""
    net = TfliteWriter([2, 2, 2])
    output = {
        "dense": lambda: net.dense(net.input, 40),
        "conv": lambda: net.conv(net.input, 10, (1, 1)),
        "add": lambda: net.add(net.input, net.unary("RELU", net.input)),
        "mean": lambda: net.reduce("MEAN", net.input, [1, 2]),
    }[layer]()
    for number, tensor in enumerate(net.graph.tensors):
        if tensor.quantization:
            scale = 0.5 if number == output else 2.0**-2 if number == 0 else 2.0**-8
            is_bias = tensor.buffer and len(tensor.shape) == 1
            tensor.quantization.scale = [scale / (4 if is_bias else 1)] * len(
                tensor.quantization.scale
            )
    network, inputs = read(file := net.save(output)), random_inputs(500, 8)
    found = network.output_quantisation.encode(network(network.input_quantisation.decode(inputs)))
    assert np.array_equal(found, run_litert(file, inputs))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_an_int8_model_may_have_other_inputs_and_outputs(dtype):
    net = TfliteWriter([6, 4, 2], input_dtype=dtype)
    scores = net.dense(net.conv(net.unary("QUANTIZE", net.input), 3), 4)
    file = net.save(net.unary("DEQUANTIZE" if dtype == "float32" else "QUANTIZE", scores, dtype))
    inputs = random_inputs(20, 48, dtype)
    outputs = run_on_motes(file, inputs)
    assert (outputs.dtype == np.uint8) == (dtype == "uint8")
    np.testing.assert_allclose(outputs, run_litert(file, inputs), rtol=1e-6)


def test_half_floats_constants_and_channels_first_are_read():
    net = TfliteWriter([2, 5, 4], "float32")
    order = net.constant([0, 2, 3, 1])
    x = net.operator("TRANSPOSE", [net.input, order], net.activation([1, 5, 4, 2]))
    for name, kind in (("SUB", "SubOptions"), ("MUL", "MulOptions")):
        half = net.constant([0.5, -3], "float16")
        constant = net.operator("DEQUANTIZE", [half], net.activation([2]))
        x = net.operator(name, [constant, x], net.activation([1, 5, 4, 2]), kind)
    file, inputs = net.save(net.conv(x, 3)), random_inputs(5, 40, "float32")
    np.testing.assert_allclose(run_on_motes(file, inputs), run_litert(file, inputs), **CLOSE)


def test_int8_weights_among_floats_are_computed_in_floats_with_a_remark():
    net = TfliteWriter([4], "float32")
    weights = net.tensor([2, 4], "int8", 0.5, 0, [[1, 2, 3, 4], [0, -1, 0, 0]])
    inputs = [net.input, weights, -1]
    file = net.save(net.operator("FULLY_CONNECTED", inputs, net.activation([1, 2])))
    network, (remark,) = load_network(file, 0)
    assert network(np.ones((1, 4))).tolist() == [[5, -0.5]]
    assert "only the model's weights are int8" in remark


def test_a_chain_of_dense_layers_in_floats_can_be_trained_and_tiled():
    assert isinstance(read(perceptron("float32")), DenseNetwork)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda net: net.unary("HARD_SWISH", net.unary("TANH", net.input)), "TANH, HARD_SWISH"),
        (lambda net: net.conv(net.input, 2, activation="tanh"), "CONV_2D .* ends in TANH"),
        (lambda net: net.softmax(net.input), "SOFTMAX .* not taken over all"),
        (lambda net: net.dense(net.softmax(net.dense(net.input, 3)), 2), "follows a softmax"),
        (lambda net: net.reduce("MEAN", net.conv(net.input, 2), [3]), "across channels"),
        (lambda net: net.conv(net.reshape(net.conv(net.input, 2), 2, 8, 2), 1), "reshaped"),
        (lambda net: net.add(net.input, net.reduce("MEAN", net.input, [1], True)), "shapes"),
        (lambda net: net.unary("QUANTIZE", net.input, "int16"), "computes in int16"),
        (
            lambda net: net.unary("RELU", net.unary("DEQUANTIZE", net.input, "float32"), "float32"),
            "in part",
        ),
    ],
)
def test_anything_else_is_refused_by_name(build, cause):
    net = TfliteWriter([4, 4, 2])
    file = net.save(build(net))
    with pytest.raises(InputError, match=f"model.tflite.*{cause}"):
        read(file)


def test_a_huge_tensor_in_a_small_file_is_refused():
    net = TfliteWriter([30_000, 30_000, 100])
    with pytest.raises(InputError, match="activations"):
        read(net.save(net.unary("RELU", net.input)))


def test_a_damaged_file_is_refused_or_read_but_never_crashes():
    whole, rng = Path(residual()).read_bytes(), np.random.default_rng(0)
    for length in range(0, len(whole) - 100, 211):
        Path("cut.tflite").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.tflite.*(damaged|cut short)"):
            read("cut.tflite")
    refused = 0
    for _ in range(150):
        damaged = np.frombuffer(whole, "u1").copy()
        damaged[rng.integers(len(whole), size=3)] = rng.integers(256, size=3)
        Path("damaged.tflite").write_bytes(damaged)
        try:
            network = read("damaged.tflite")
            network(np.zeros((1, network.sizes[0])))
        except InputError:
            refused += 1
    assert 50 < refused < 150


def test_a_dense_layer_rounds_as_doubles_do_where_31_bits_would_not():
    net, rng = TfliteWriter([1]), np.random.default_rng(0)
    source = net.graph.tensors[net.input].quantization
    scales = rng.uniform(1e-4, 2e-4, 2_000_000).astype("f4").astype(float)
    factors = source.scale[0] * scales / 0.03125
    sums = np.rint(100.5 / factors)
    closest = np.argsort(np.abs(sums * factors - 100.5))[:100]
    weights = net.tensor([100, 1], "int8", scales[closest], 0, np.ones((100, 1)))
    bias = net.tensor([100], "int32", scales[closest] * source.scale[0], 0, sums[closest])
    output = net.tensor([1, 100], "int8", 0.03125)
    file = net.save(
        net.operator("FULLY_CONNECTED", [0, weights, bias], output, "FullyConnectedOptions")
    )
    expected = run_litert(file, np.array([source.zeroPoint], "i1"))
    assert set(expected.flat) == {100, 101}
    assert np.array_equal(read(file)(np.zeros((1, 1))), expected * 0.03125)
