"""Benchmarks of `umbel split`: its search against the plain layouts, and semantic splits."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_static
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from torch import nn

from benchmarks.suites import Table
from umbel.splitting.arrays import single_threaded_blas
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.loading import load_network
from umbel.splitting.models.fixed_point import calibrate
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.search.api import plan_split
from umbel.splitting.semantic.api import semantic_split
from umbel.units import MB

_PLAIN = ("vertical", "columns", "horizontal", "tiling")
_CASES = [
    *((sizes, nodes) for sizes in ([64, 32, 10], [784, 128, 64, 10]) for nodes in (4, 16, 64)),
    ([784, 1024, 256, 10], 64),
]
_VALUES = (4, 8, 16, 24)
_SPLITS = 5
_TRAINING, _CALIBRATION = 50_000, 1000
# A child's ru_maxrss starts at its parent's, so the command reports its own peak.
_MEASURED = """
import atexit, sys
from umbel.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def splitting(data: Path) -> Table:
    """Tabulate the worst node's Rx + Tx by layout, and the default command's time and memory."""
    plan_split([8, 8, 8], nodes=5, steps=1)  # numba compiles once for each installation
    yield ["Network", "Nodes", *map(str.capitalize, _PLAIN), "Best", "Bound", "Seconds", "Peak MB"]
    for sizes, nodes in _CASES:
        plain = [plan_split(sizes, nodes=nodes, layout=layout).cost for layout in _PLAIN]
        plan, seconds, peak_bytes = _command(sizes, nodes)
        costs = (f"{cost:,}" for cost in (*plain, plan["cost"], plan["lower_bound"]))
        name = "-".join(map(str, sizes))
        yield [name, str(nodes), *costs, f"{seconds:.1f}", f"{peak_bytes / MB:.0f}"]


def int8_bytes(data: Path) -> Table:
    """Tabulate the worst node's bytes in and out, and all bytes on the air, by layout."""
    yield ["Network", "Nodes", *map(str.capitalize, _PLAIN), "Best", "Best for values"]
    for sizes, nodes in _CASES:
        settings: list[dict[str, Any]] = [{"layout": layout} for layout in (*_PLAIN, "best")]
        cells = []
        for each in (*settings, {"objective": "values"}):
            plan = plan_split(sizes, nodes=nodes, precision="int8", **each)
            worst = max(node.rx_bytes + node.tx_bytes for node in plan.nodes)
            cells.append(f"{worst:,} ({sum(n.tx_bytes for n in (*plan.nodes, plan.sink)):,})")
        yield ["-".join(map(str, sizes)), str(nodes), *cells]


def int8_accuracy(data: Path) -> Table:
    """Tabulate the accuracy in % on Fashion-MNIST in floats, and in two quantisations."""
    images, labels = np.load(data / "images.npy") / np.float32(255), np.load(data / "labels.npy")
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2)]
    hidden = [nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    yield ["Network", "Float", "ONNX Runtime's int8", "Umbel's int8"]
    for name, layers in (
        ("784-32-10", [nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)]),
        ("784-128-64-10, normalised", [nn.Flatten(), *hidden, nn.Linear(64, 10)]),
        ("Two convolutions", [*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)]),
    ):
        model = _trained(nn.Sequential(*layers), images[:_TRAINING], labels[:_TRAINING])
        samples, test = images[:_CALIBRATION], images[_TRAINING:]
        with tempfile.TemporaryDirectory() as scratch:
            file, quantised = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
            names: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(model, (torch.zeros(1, 1, 28, 28),), file, dynamo=False, **names)
            reader = SimpleNamespace(get_next=partial(next, iter([{"x": samples}]), None))
            quantize_static(file, quantised, reader, per_channel=True)
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.x64quantprecision", "1")  # no saturation
            scores = [
                onnxruntime.InferenceSession(each, options).run(None, {"x": test})[0]
                for each in (file, quantised)
            ]
            network, rows = load_network(file, 0)[0], samples.reshape(len(samples), -1)
        own = (
            calibrate(network, rows)
            if isinstance(network, GraphNetwork)
            else IntegerNetwork.of(network, rows)
        )
        scores.append(own.scores(test.reshape(len(test), -1)))
        yield [name, *(f"{100 * np.mean(s.argmax(1) == labels[_TRAINING:]):.2f}" for s in scores)]


def _trained(model: nn.Module, images: Any, labels: Any) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for rows in np.tile(np.arange(len(images)).reshape(-1, 100), (3, 1)):
        optimiser.zero_grad()
        scores, targets = model(torch.tensor(images[rows])), torch.tensor(labels[rows]).long()
        nn.functional.cross_entropy(scores, targets).backward()  # type: ignore[no-untyped-call]
        optimiser.step()
    return model.eval()


def semantic(data: Path) -> Table:
    """Tabulate the mean accuracy in % on digits, with a sensor for each quadrant."""
    inputs, labels = load_digits(return_X_y=True)
    accuracies: dict[tuple[str, int], list[float]] = {}
    for seed in range(_SPLITS):
        x, test_x, y, test_y = train_test_split(
            inputs / 16, labels, random_state=seed, stratify=labels
        )
        with warnings.catch_warnings(action="ignore"), single_threaded_blas():
            model = MLPClassifier(hidden_layer_sizes=(32,), max_iter=500, random_state=seed)
            model.fit(x, y)
        result = semantic_split(
            model,
            (x, y),
            test=(test_x, test_y),
            sensors="2x2",
            values=_VALUES,
            sparsity=(),
            seed=seed,
        )
        for point in (*result.points, result.whole):
            assert point.accuracy is not None
            accuracies.setdefault((point.method, point.values_sent), []).append(point.accuracy)
    counts = (*_VALUES, inputs.shape[1])
    yield ["Values sent", *map(str, counts)]
    for method in ("low-rank", "distil", "whole"):
        cells = (accuracies.get((method, count)) for count in counts)
        yield [method, *(f"{100 * statistics.fmean(cell):.1f}" if cell else "" for cell in cells)]


def _command(sizes: list[int], nodes: int) -> tuple[Any, float, int]:
    layers = ",".join(map(str, sizes))
    return measured_command("split", "plan", "--layers", layers, "--nodes", str(nodes))


def measured_command(*arguments: str) -> tuple[Any, float, int]:
    """Run an `umbel` command. Returns its --json output, its seconds, and its peak RSS in bytes."""
    command = [*arguments, "--json"]
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *command], capture_output=True, text=True, check=True
    )
    peak_kibibytes = int(done.stderr.partition("VmHWM:")[2].split()[0])
    return json.loads(done.stdout), time.perf_counter() - began, peak_kibibytes * 1024
