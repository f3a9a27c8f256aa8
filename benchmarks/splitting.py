"""Benchmarks of `umbel split`: its search against the plain layouts, and semantic splits."""

import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from benchmarks.suites import Table
from umbel.splitting.arrays import single_threaded_blas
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
