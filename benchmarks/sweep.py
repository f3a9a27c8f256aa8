"""`umbel sweep`, against shell loops over `umbel simulate` and over Flower."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.isolation import loopback_only, quiet_environment
from benchmarks.runners import APP, ROOT, FailedRunError, Timing, Workload, flower, measure, umbel
from benchmarks.samples import median, spread
from benchmarks.suites import Table
from umbel.runs.folder import RunFolder

RATES = (0.01, 0.02, 0.05, 0.1)
SEEDS = 2


@dataclass(frozen=True, slots=True)
class _WithRate(Workload):
    rate: float = RATES[0]

    def run_config(self, scratch: Path) -> dict[str, str | float]:
        return Workload.run_config(self, scratch) | {"learning-rate": self.rate}


def sweep(data: Path, repeats: int) -> Table:
    """Time the same runs in each of the three ways. Both of Umbel's must give the same weights."""
    workloads = [_WithRate("tiny", 3597, 40, data, rate=rate) for rate in RATES]
    weights: set[tuple[str | None, ...]] = set()
    ways: dict[str, Callable[[], object]] = {
        "A loop over Flower": partial(_flower_loop, workloads),
        "A loop over `umbel simulate`": lambda: weights.add(_simulate_loop(workloads)),
        "`umbel sweep`": lambda: weights.add(_one_sweep(workloads[0])),
    }
    samples: dict[str, list[Timing]] = {label: [] for label in ways}
    for _, (label, way) in product(range(repeats), ways.items()):
        began = time.perf_counter()
        way()
        samples[label].append(Timing(time.perf_counter() - began, []))
        print(f"{label}: {samples[label][-1].whole:.1f} s", file=sys.stderr)
    if len(weights) > 1:
        raise FailedRunError("the sweep's weights differ from those of the runs alone")
    least = median(samples["`umbel sweep`"], "whole")
    yield [f"{len(RATES) * SEEDS} runs of `tiny`", "Seconds", "Times the sweep's"]
    for label, timings in samples.items():
        yield [label, spread(timings, "whole"), f"{median(timings, 'whole') / least:.1f}x"]


def _flower_loop(workloads: Sequence[Workload]) -> None:
    for workload, _ in product(workloads, range(SEEDS)):
        measure(flower(1), workload)


def _simulate_loop(workloads: Sequence[Workload]) -> tuple[str | None, ...]:
    hashes = []
    for workload, seed in product(workloads, range(SEEDS)):
        with tempfile.TemporaryDirectory() as name:
            command = umbel("--seed", str(seed), "--json")(workload, Path(name))
            hashes.append(json.loads(_output_of(command, Path(name)))["weights_sha256"])
    return tuple(hashes)


def _one_sweep(workload: Workload) -> tuple[str | None, ...]:
    with tempfile.TemporaryDirectory() as name:
        config = workload.run_config(Path(name))
        command = [
            *(sys.executable, "-m", "umbel", "sweep", str(APP), "--json", "--out", f"{name}/sweep"),
            *("--clients", str(workload.clients), "--seeds", str(SEEDS)),
            *("--run-config", " ".join(f"{k}={json.dumps(v)}" for k, v in config.items())),
            *("--vary", f"learning-rate={','.join(map(str, RATES))}"),
        ]
        runs = json.loads(_output_of(command, Path(name)))["runs"]
        for run in runs:
            events = RunFolder(Path(run["folder"])).events()
            replies = [len(e["participants"]) for e in events if e["event"] == "round"]
            if replies != [workload.per_round] * workload.rounds:
                raise FailedRunError(f"a run of the sweep lost replies: {replies}")
        return tuple(run["weights_sha256"] for run in runs)


def _output_of(command: list[str], scratch: Path) -> bytes:
    finished = subprocess.run(
        [*loopback_only(), *command],
        env=quiet_environment(scratch),
        cwd=ROOT,
        capture_output=True,
        check=False,
    )
    if finished.returncode:
        raise FailedRunError(f"{command} failed:\n{finished.stderr.decode()}")
    return finished.stdout
