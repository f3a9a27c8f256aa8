from pathlib import Path

import numpy as np
import pytest

from benchmarks.firmware.targets import TARGETS, call, replay, run_on_host, sender_of
from tests.splitting.graph_cases import random_cuts
from tests.splitting.models import test_onnx_layers as modules
from tests.splitting.models import tflite_models
from tests.splitting.models.tflite_models import TfliteWriter, random_inputs, run_litert
from umbel.errors import InputError
from umbel.splitting.firmware.api import export_split
from umbel.splitting.firmware.codegen import sensor_of_input
from umbel.splitting.loading import open_plan
from umbel.splitting.packets import PROBE, Packet
from umbel.splitting.search.api import plan_split

FIRMWARE = Path("firmware")
CHECKED = "-O0 -Werror -Wconversion -Wshadow -fsanitize=undefined -fno-sanitize-recover"


def build(plan, flags=CHECKED, **settings):
    firmware = export_split(plan, FIRMWARE, **settings)
    assert call("make", "-C", FIRMWARE, f"CFLAGS={flags}").stderr == ""
    return firmware


def every_layer(dtype):
    net = TfliteWriter([9, 4, 2], dtype)
    x = net.conv(net.input, 4, activation="relu")
    x = net.add(x, net.conv(x, 4, depthwise=True))
    x = net.pool("AVERAGE", net.pool("MAX", x, stride=(1, 1)), same=True)
    return net.save(net.softmax(net.dense(net.reduce("MEAN", x, [1]), 5)))


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        *((model, "int8") for model in tflite_models.MODELS),
        (tflite_models.separable, "float32"),
        (tflite_models.image_to_image, "float32"),
    ],
)
def test_the_c_gives_litert_outputs_and_the_predicted_traffic(model, dtype):
    plan = random_cuts(file := model(dtype), nodes=2 + len(model.__name__) % 2)
    build(plan)
    inputs = random_inputs(10, plan.sizes[0], dtype)
    expected = run_litert(file, inputs)
    tolerance = 1e-5 if dtype == "float32" else int(model is tflite_models.separable)
    outputs, packets = run_on_host(FIRMWARE, inputs)
    np.testing.assert_allclose(outputs, expected, 0, tolerance)
    for number, node in enumerate((*plan.nodes, plan.sink)):
        own = [len(p) for p in packets if sender_of(p) == number and Packet.decode(p).kind < PROBE]
        assert (len(own), sum(own)) == (10 * node.tx_packets, 10 * node.tx_bytes)
    lossy, more_packets = run_on_host(FIRMWARE, inputs, 0.5)
    assert np.array_equal(lossy, outputs)
    assert len(more_packets) > 2 * len(packets)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_nodes_run_on_each_processor_within_their_planned_memory(dtype):
    plan = plan_split(every_layer(dtype), nodes=2, layout="rows", sensors={0: range(8)})
    build(plan, "-O0")
    inputs, sensors = random_inputs(2, 72, dtype), sensor_of_input(open_plan(plan))
    packets = run_on_host(FIRMWARE, inputs)[1]
    for number, name, node in ((0, "node_0.c", plan.nodes[0]), (2, "sink.c", plan.sink)):
        heard = [packet for packet in packets if sender_of(packet) != number]
        found = [
            replay(t, FIRMWARE / name, heard, inputs[:, sensors == number])
            for t in TARGETS.values()
        ]
        assert all(each.sent == [p for p in packets if sender_of(p) == number] for each in found)
        assert 0.5 < max(each.flash_bytes for each in found) / node.flash_bytes <= 1
        assert (
            0.7 < max(each.static_bytes + each.stack_bytes for each in found) / node.ram_bytes <= 1
        )
    scores = (
        open_plan(plan).network.scores(inputs)
        if dtype == "float32"
        else run_litert("model.tflite", inputs)
    )
    for each in found:
        outputs = np.array([np.frombuffer(row, dtype) for row in each.outputs], float)
        np.testing.assert_allclose(outputs, scores, 0, 1e-5 if dtype == "float32" else 1)


def test_a_layer_can_have_more_weights_than_an_avrs_array_holds():
    net = TfliteWriter([700])
    plan = plan_split(file := net.save(net.dense(net.input, 120)), nodes=1)
    build(plan, "-O0")
    inputs = random_inputs(1, 700)
    packets = run_on_host(FIRMWARE, inputs)[1]
    heard = [packet for packet in packets if sender_of(packet) == 1]
    found = replay(TARGETS["atmega128"], FIRMWARE / "node_0.c", heard, inputs[:, :0])
    assert 2**16 < found.flash_bytes <= plan.nodes[0].flash_bytes
    sent = [Packet.decode(packet) for packet in found.sent]
    assert b"".join(p.body for p in sent if p.kind == 1) == run_litert(file, inputs).tobytes()


@pytest.mark.filterwarnings("ignore")
def test_a_float_module_is_quantised_on_export_and_keeps_its_order_of_channels():
    module, inputs, expected = modules.build(modules.uncommon)
    plan = plan_split(
        module, input_shape=inputs.shape[1:], nodes=2, layout="rows", precision="int8"
    )
    firmware = build(plan, data=inputs)
    error = np.abs(run_on_host(FIRMWARE, inputs)[0] - expected).max()
    assert error == pytest.approx(firmware.largest_error, abs=1e-5)
    assert error < 0.03 * np.ptp(expected)


def test_a_quantised_model_keeps_its_own_quantisation():
    plan = random_cuts(tflite_models.residual())
    for settings in ({"precision": "float"}, {"input_range": (0, 1)}):
        with pytest.raises(InputError, match="quantis"):
            export_split(plan, FIRMWARE, **settings)
