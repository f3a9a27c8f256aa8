"""Benchmarks of `umbel split` on the four models of MLPerf Tiny."""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.firmware.targets import HERE, TARGETS, call, replay, run_on_host, sender_of
from benchmarks.splitting import measured_command
from benchmarks.suites import Table
from umbel.splitting.firmware.api import export_split
from umbel.splitting.loading import open_plan
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import cost_split, plan_split

MODELS = {
    "Keyword spotting": "kws_ref_model.tflite",
    "Image classification": "pretrainedResnet_quant.tflite",
    "Visual wake words": "vww_96_int8.tflite",
    "Anomaly detection": "ad01_int8.tflite",
}
_LIMITS = [  # the first three have 40% of one device's peak activations
    ("Keyword spotting", "--nodes 4 --ram 6400"),
    ("Image classification", "--nodes 4 --ram 19660"),
    ("Visual wake words", "--nodes 4 --ram 22118"),
    ("Visual wake words", "--nodes 4 --ram 32kB --flash 128kB"),
    ("Anomaly detection", "--fleet motes"),
]
_EXAMPLES, _LOSS = 20, 0.2
_TIMED_SECONDS = 0.3


def mlperf(folder: Path, repeats: int) -> Table:
    """Plan each model, run it under loss on motes and as C, and replay every node in QEMU."""
    yield [
        *("Model", "Limits", "Seconds", "Worst node, B", "On the air, B"),
        *("RAM, planned", "RAM, measured", "Flash, planned", "Flash, measured", "Steps off"),
    ]
    for name, limits in _LIMITS:
        with tempfile.TemporaryDirectory() as scratch:
            model, file = folder / MODELS[name], Path(scratch, "plan.json")
            command = "split", "plan", str(model), *limits.split(), "--out", str(file)
            seconds, plan = measured_command(*command)[1], cost_split(file)
            inputs = _inputs(plan.sizes[0], _EXAMPLES)
            firmware = export_split(plan, Path(scratch, "firmware")).folder
            call("make", "-C", firmware)
            on_motes = run_split(plan, inputs, loss=_LOSS).outputs
            found = [on_motes, run_on_host(firmware, inputs, _LOSS)[0]]
            steps = np.abs(np.array(found, int) - _reference(model, inputs)).max()
            ram, flash = _in_qemu(firmware, inputs[:1], plan)
        figures = (
            max(node.rx_bytes + node.tx_bytes for node in plan.nodes),
            sum(node.tx_bytes for node in (*plan.nodes, plan.sink)),
            *(max(node.ram_bytes for node in plan.nodes), ram),
            *(max(node.flash_bytes for node in plan.nodes), flash),
            steps,
        )
        yield [name, f"`{limits}`", f"{seconds:.1f}", *(f"{figure:,}" for figure in figures)]


def kernels(folder: Path, repeats: int) -> Table:
    """Time one inference with Umbel's C and with TFLite Micro, in turns, in CPU time."""
    from tflite_micro.python.tflite_micro import runtime  # it exists only for Linux on x86-64

    yield ["Model", "TFLite Micro, ms", "Umbel, ms", "Ratio", "At `-O3`", "At `-Os`"]
    for name, file in MODELS.items():
        micro = runtime.Interpreter.from_file(str(folder / file))
        shape = micro.get_input_details(0)["shape"]
        inputs = _inputs(int(np.prod(shape)), 1)

        def invoke(micro: Any = micro, example: Any = inputs.reshape(shape)) -> None:  # noqa: B008
            micro.set_input(example, 0)
            micro.invoke()

        engines = [invoke, *(_compiled(folder / file, inputs, f) for f in ("-O2", "-O3", "-Os"))]
        times = np.array([[_cpu_seconds(engine) for engine in engines] for _ in range(repeats)])
        ratios = np.median(times[:, :1] / times[:, 1:], axis=0)
        medians = (f"{1000 * statistics.median(column):.3g}" for column in times.T[:2])
        yield [name, *medians, *(f"{ratio:.1f}" for ratio in ratios)]


def _inputs(size: int, count: int) -> Any:
    return np.random.default_rng(0).integers(-128, 128, (count, size), np.int8)


def _reference(model: Path, inputs: Any) -> Any:
    litert = Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    (source,), (result,), outputs = litert.get_input_details(), litert.get_output_details(), []
    for row in inputs:
        litert.set_tensor(source["index"], row.reshape(source["shape"]))
        litert.invoke()
        outputs.append(litert.get_tensor(result["index"]).ravel())
    return np.array(outputs)


def _in_qemu(firmware: Path, inputs: Any, plan: Any) -> tuple[int, int]:
    """Check each node's packets and memory on both Cortex-Ms. Returns the most RAM and flash."""
    outputs, packets = run_on_host(firmware, inputs)
    used = []
    for target in (TARGETS["cortex-m0"], TARGETS["cortex-m4"]):
        for number, node in enumerate((*plan.nodes, plan.sink)):
            is_sink = node is plan.sink
            source = firmware / ("sink.c" if is_sink else f"node_{number}.c")
            heard = [packet for packet in packets if sender_of(packet) != number]
            found = replay(target, source, heard, inputs if is_sink else inputs[:, :0])
            ram = found.static_bytes + found.stack_bytes
            assert found.sent == [packet for packet in packets if sender_of(packet) == number]
            assert ram <= node.ram_bytes
            assert found.flash_bytes <= node.flash_bytes
            if is_sink:
                assert np.abs(np.frombuffer(found.outputs[0], "i1") - outputs).max() <= 1
            else:
                used.append((ram, found.flash_bytes))
    most_ram, most_flash = np.max(used, axis=0).tolist()
    return most_ram, most_flash


def _compiled(model: Path, inputs: Any, level: str) -> Callable[[], None]:
    """Return a function that runs the whole model in C, after checking its scores once."""
    plan = plan_split(model, nodes=1)
    with tempfile.TemporaryDirectory() as scratch:
        export_split(plan, scratch)
        library = Path(scratch, "kernels.so")
        call("cc", level, "-shared", "-fPIC", f"-I{scratch}", HERE / "kernels.c", "-o", library)
        infer = ctypes.CDLL(str(library)).infer
    scores, network = np.zeros(plan.sizes[-1], np.int8), open_plan(plan).network
    pointers = inputs.ctypes, scores.ctypes
    infer(*pointers)
    assert isinstance(network, GraphNetwork)
    assert network.input_quantisation
    expected = next(network.traces(network.input_quantisation.decode(inputs)))[-1]
    assert np.array_equal(scores, expected.ravel())
    return lambda: infer(*pointers)


def _cpu_seconds(run: Callable[[], None]) -> float:
    began, count = time.thread_time(), 0
    while (spent := time.thread_time() - began) < _TIMED_SECONDS:
        run()
        count += 1
    return spent / count
