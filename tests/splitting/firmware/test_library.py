"""Builds the examples with Arduino's own builder, and runs them on one serial line in simavr."""

import json
from pathlib import Path

import numpy as np

from benchmarks.firmware.targets import call
from tests.splitting.models.tflite_models import TfliteWriter, random_inputs, run_litert
from umbel.splitting.firmware.api import export_split
from umbel.splitting.loading import open_plan
from umbel.splitting.search.api import plan_split


def build_example(name):
    Path("build").mkdir(exist_ok=True)
    call(
        "arduino-builder",
        *("-hardware", "/usr/share/arduino/hardware", "-hardware", "/usr/share/arduino-builder"),
        *("-tools", "/usr/bin", "-libraries", Path("libraries").absolute()),
        *("-fqbn", "arduino:avr:mega:cpu=atmega2560", "-build-path", Path("build").absolute()),
        "-prefs=compiler.cpp.extra_flags=-DDECIMAL_DIG=9",  # Debian's core lacks it with its gcc
        Path(f"libraries/Split/examples/{name}/{name}.ino").absolute(),
    )
    return Path(f"build/{name}.ino.elf").rename(f"{name}.elf")


def test_the_examples_build_and_infer_over_one_serial_line():
    net = TfliteWriter([6, 2, 1])
    file = net.save(net.dense(net.conv(net.conv(net.input, 3), 2), 3))
    plan = plan_split(file, nodes=2, layout="rows")
    export_split(plan, "libraries/Split", library=True)
    assert json.loads(Path("libraries/Split/library.json").read_text())["headers"] == "umbel.h"
    programs = [build_example(name) for name in ("sink", "node_0", "node_1")]
    call("cc", "-I/usr/include/simavr", Path(__file__).with_name("bus.c"), "-lsimavr", "-o", "bus")
    network, inputs = open_plan(plan).network, random_inputs(1, 12)
    line = " ".join(f"{value:.4f}" for value in network.input_quantisation.decode(inputs[0]))
    printed = call("./bus", f"{line}\n", *programs).stderr
    expected = network.output_quantisation.decode(run_litert(file, inputs))[0]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)
