import re
import subprocess
from contextlib import chdir
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from benchmarks.firmware import targets
from tests.splitting.cases import random_plan
from umbel.errors import InputError
from umbel.splitting.firmware.api import export_split
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.loading import open_plan
from umbel.splitting.models.activations import ACTIVATIONS
from umbel.splitting.models.network import apply_head
from umbel.splitting.packets import PROBE, Packet
from umbel.splitting.plan.footprint import cortex_extra_bytes
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import plan_split

STRICT = "-Werror -Wconversion -Wshadow -Wstrict-prototypes"
SHAPES = {
    "owners": {
        "sizes": [9, 8, 7, 4],
        "nodes": 3,
        "owners": True,
        "senses": True,
        "head": "softmax",
    },
    "pruned": {"sizes": [30, 12, 9, 5], "nodes": 3, "kept": 0.15, "activations": ["relu"]},
    "curves": {
        "sizes": [5] * 10,
        "nodes": 2,
        "activations": list(ACTIVATIONS),
        "head": "log_softmax",
    },
    "idle": {"sizes": [1, 1], "nodes": 2, "packet_bytes": 255},
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[:2000]
    return done


def build(plan, inputs, flags="-O1"):
    """Export and compile. Returns the outputs that Python expects."""
    is_int8 = plan.precision == "int8"
    export_split(summarise(plan), "firmware", data=inputs if is_int8 else None)
    assert run("make", "-C", "firmware", f"CFLAGS={STRICT} {flags}").stderr == ""
    network = IntegerNetwork.of(plan.network, inputs) if is_int8 else plan.network
    return apply_head(plan.network.head, network.scores(inputs))


def run_on_host(inputs, loss=0):
    outputs, packets = targets.run_on_host(Path("firmware"), inputs, loss)
    return outputs, list(map(Packet.decode, packets))


def inputs_for(plan, count):
    shape = count, plan.network.sizes[0]
    return np.random.default_rng(2).normal(size=shape).astype("f4").astype(float)


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_nodes_together_match_python_and_the_predicted_traffic(shape, precision):
    plan = random_plan(**SHAPES[shape], precision=precision)
    inputs = inputs_for(plan, 20)
    expected = build(plan, inputs, "-O0 -fsanitize=undefined -fno-sanitize-recover")
    outputs, packets = run_on_host(inputs)
    np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-5)
    summary = summarise(plan)
    for number, node in enumerate((*summary.nodes, summary.sink)):
        sizes = [len(p.encode()) for p in packets if p.sender == number and p.kind < PROBE]
        assert (len(sizes), sum(sizes)) == (20 * node.tx_packets, 20 * node.tx_bytes)
    lossy, more_packets = run_on_host(inputs, 0.4)
    np.testing.assert_allclose(lossy, expected, rtol=1e-5, atol=1e-5)
    assert len(more_packets) > len(packets)


def check_in_emulators(plan, inputs, processors=("atmega128",)):
    build(plan, inputs)
    packets, summary = run_on_host(inputs[:2])[1], summarise(plan)
    is_int8 = plan.precision == "int8"
    integers = IntegerNetwork.of(plan.network, inputs)
    readings = integers.inputs.encode(inputs[:2]) if is_int8 else inputs[:2]
    for name, (number, node) in product(processors, enumerate((*summary.nodes, summary.sink))):
        is_sink = node is summary.sink
        found = targets.replay(
            targets.TARGETS[name],
            Path("firmware", "sink.c" if is_sink else f"node_{number}.c"),
            [p.encode() for p in packets if p.sender != number],
            readings[:, plan.placement.sensors == (-1 if is_sink else number)],
        )
        extra = cortex_extra_bytes(plan.network, plan.precision) if "cortex" in name else (0, 0)
        ram_bytes = found.static_bytes + found.stack_bytes
        assert found.flash_bytes <= node.flash_bytes + extra[0]
        assert 0.55 * node.ram_bytes < ram_bytes <= node.ram_bytes + extra[1]
        assert any(extra) or 0.55 * node.flash_bytes < found.flash_bytes
        assert not is_int8 or found.sent == [p.encode() for p in packets if p.sender == number]
        if is_sink and is_int8:
            steps = np.array([np.frombuffer(each, "i1") for each in found.outputs], int)
            assert np.array_equal(integers.outputs.decode(steps), integers.scores(inputs[:2]))
        elif is_sink:
            scores = [np.frombuffer(each, "<f4") for each in found.outputs]
            np.testing.assert_allclose(scores, plan.network.scores(inputs[:2]), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_int8_node_runs_on_the_atmega128_within_its_predicted_memory(shape):
    plan = random_plan(**SHAPES[shape], precision="int8")
    check_in_emulators(plan, inputs_for(plan, 50))


@pytest.mark.parametrize(
    "activations", [["relu"], [name for name in ACTIVATIONS if name != "gelu"]]
)
def test_float_nodes_run_on_the_atmega128_too(activations):
    plan = random_plan([4] * 9, 1, activations=activations, owners=True, kept=0.8)
    check_in_emulators(plan, inputs_for(plan, 2))


@pytest.mark.parametrize(("precision", "activations"), [("int8", ["relu"]), ("float", ACTIVATIONS)])
def test_nodes_run_on_a_cortex_m_within_their_predicted_memory(precision, activations):
    plan = random_plan([4] * 10, 1, activations=list(activations), kept=0.8, precision=precision)
    check_in_emulators(plan, inputs_for(plan, 20), ["cortex-m0", "cortex-m4"])


def test_a_node_can_fill_the_flash_beyond_64_kib():
    plan = random_plan([560, 200, 10], 1, precision="int8")
    assert 110_000 < summarise(plan).nodes[0].flash_bytes < 128 * 1024
    check_in_emulators(plan, inputs_for(plan, 20))


def test_digits_on_four_motes_keep_their_accuracy_in_int8(digits):
    model, (inputs, _), (test_inputs, test_labels) = digits
    plan = plan_split(model, fleet="motes", nodes=4, sensors="2x2", precision="int8", steps=10_000)
    check_in_emulators(open_plan(plan), inputs)
    accuracy = np.mean(run_on_host(test_inputs)[0].argmax(axis=1) == test_labels)
    assert accuracy > model.score(test_inputs, test_labels) - 0.01


def test_no_file_is_overwritten():
    Path("firmware").mkdir()
    Path("firmware/sink.c").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        export_split(summarise(random_plan([2, 2], 1)), "firmware")
    assert [file.read_text() for file in Path("firmware").iterdir()] == ["mine"]


def test_int8_needs_a_range_and_float_may_not_fit():
    plan = plan_split([100, 50], nodes=1, flash="16KiB", precision="int8")
    with pytest.raises(InputError, match="--input-range"):
        export_split(plan, "firmware")
    with pytest.raises(InputError, match="too little"):
        export_split(plan, "firmware", precision="float")
    assert export_split(plan, "firmware", input_range=(0, 1)).agreement > 0.9


def test_a_node_follows_the_sink_across_any_jump_in_rounds():
    plan = random_plan([4, 3, 2], 2)
    inputs = inputs_for(plan, 30)
    expected = build(plan, inputs)
    host = Path("firmware/host.c")
    assert host.read_text().count("round++") == 1
    host.write_text(host.read_text().replace("round++", "round += 40000"))
    Path("firmware/host").unlink()
    run("make", "-C", "firmware")
    np.testing.assert_allclose(run_on_host(inputs, 0.2)[0], expected, rtol=1e-5, atol=1e-5)


def test_a_node_that_hears_nothing_builds_without_warnings():
    plan = random_plan([1, 1], 3)
    build(plan, inputs_for(plan, 1), "-O2")


@pytest.fixture(scope="module")
def small_host(tmp_path_factory):
    """The host program of a network with two inputs, on one node."""
    plan, folder = random_plan([2, 2], 1), tmp_path_factory.mktemp("host")
    with chdir(folder):
        build(plan, inputs_for(plan, 1))
    return folder / "firmware/host"


def test_a_dead_radio_gives_no_answer(small_host):
    done = subprocess.run([small_host, "1"], input="1 2", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "lost\n")


def test_the_host_refuses_a_line_with_a_label_left_on_it(small_host):
    done = subprocess.run([small_host], input="1,2\r\n\n3,4,0\n", capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines())) == (2, 1)
    assert done.stderr.startswith("line 3 must have just the 2 inputs")


def test_encoding_readings_on_an_avr_takes_no_ram():
    plan = random_plan([784, 2], 1, precision="int8")
    inputs = inputs_for(plan, 9)
    export_split(summarise(plan), "firmware", data=inputs)
    Path("app.c").write_text(
        "#include <avr/io.h>\n#include <avr/interrupt.h>\n#include <avr/sleep.h>\n"
        '#include "umbel_convert.h"\n'
        "volatile uint16_t input = 700;\n"
        "static void put(char c) { while (!(UCSR0A & 1 << UDRE0)); UDR0 = c; }\n"
        "int main(void) { uint8_t v = umbel_encode(input, 0.25f); UCSR0B = 1 << TXEN0; put('=');\n"
        "put('a' + v / 16); put('a' + v % 16); put('\\n'); cli(); sleep_enable(); sleep_cpu(); }\n"
    )
    run("avr-gcc", "-mmcu=atmega128", "-Os", "-Wall", "-Werror", "-Ifirmware", "app.c", "-o", "app")
    assert int(run("avr-size", "app").stdout.split()[7]) == 2
    printed = run("simavr", "-m", "atmega128", "-f", "7372800", "app").stderr
    high, low = (ord(letter) - ord("a") for letter in re.search("=(..)", printed)[1])
    steps = IntegerNetwork.of(plan.network, inputs).inputs.encode(np.full(784, 0.25))
    assert 16 * high + low == steps[700] % 256
