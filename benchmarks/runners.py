"""One timed run of a workload on one engine."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.isolation import loopback_only, quiet_environment
from umbel.profiling.machine import usable_cores
from umbel.workers.environment import app_environment

ROOT = Path(__file__).parents[1]
APP = ROOT / "benchmarks" / "app"


@dataclass(frozen=True, slots=True)
class Workload:
    """What to run. `data` is the folder of the prepared data set."""

    name: str
    clients: int
    per_round: int
    data: Path
    rounds: int = 3

    def run_config(self, scratch: Path) -> dict[str, str | int]:
        """The app's run config."""
        return {
            "workload": self.name,
            "per-round": self.per_round,
            "rounds": self.rounds,
            "data": str(self.data),
            "log": str(scratch / "log.json"),
        }


@dataclass(frozen=True, slots=True)
class Timing:
    """One run, in seconds."""

    whole: float
    rounds: list[float]
    start: float = 0.0
    """From the end of the app's import to the start of the first client."""
    peak_bytes: int = 0

    @property
    def steady(self) -> float:
        """The mean of the rounds after the first."""
        return statistics.mean(self.rounds[1:])


Engine = Callable[[Workload, Path], list[str]]
"""Gives the command for a workload and a scratch folder."""


def umbel(*flags: str) -> Engine:
    """`umbel simulate` with these flags."""

    def command(workload: Workload, scratch: Path) -> list[str]:
        pairs = [
            f"{key}={json.dumps(value)}" for key, value in workload.run_config(scratch).items()
        ]
        return [
            *(sys.executable, "-m", "umbel", "simulate", str(APP), *flags),
            *("--clients", str(workload.clients), "--out", str(scratch / "run")),
            *("--run-config", " ".join(pairs)),
        ]

    return command


def flower(cpus: int) -> Engine:
    """Flower's engine, with `num_cpus` for each client."""
    return lambda workload, scratch: [
        *(sys.executable, "-m", "benchmarks.stock", str(APP), str(workload.clients), str(cpus)),
        json.dumps(workload.run_config(scratch)),
    ]


def measure(engine: Engine, workload: Workload, *, watch_memory: bool = False) -> Timing:
    """Run once. Watching memory slows a run, so such a run's times are not to be used."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        began = time.perf_counter()
        peak_bytes = _run([*loopback_only(), *engine(workload, scratch)], scratch, watch_memory)
        whole = time.perf_counter() - began
        log = json.loads((scratch / "log.json").read_text())
        if log["replies"] != [workload.per_round] * workload.rounds:
            raise SystemExit(
                f"{workload.name} lost replies, so it cannot be timed: {log['replies']}"
            )
        rounds = [end - start for start, end in itertools.pairwise(log["ends"])]
        return Timing(whole, rounds, log["first_call_at"] - log["imported_at"], peak_bytes)


def floor(workload: Workload) -> Timing:
    """The CPU time of the app's own code over the cores, with the allocator that Umbel uses."""
    cpu_seconds = _in_one_process("benchmarks.floor", workload, str(workload.clients))
    rounds = [seconds / usable_cores() for seconds in cpu_seconds]
    return Timing(sum(rounds), rounds)


def overhead(workload: Workload) -> float:
    """The CPU time of a profiled call over that of a bare one."""
    return float(_in_one_process("benchmarks.overhead", workload))


def _in_one_process(module: str, workload: Workload, *arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        config = json.dumps(workload.run_config(Path(scratch)))
        finished = subprocess.run(
            [sys.executable, "-m", module, str(APP), *arguments, config],
            env=app_environment(os.environ, threads=1),
            cwd=ROOT,
            capture_output=True,
            check=True,
        )
    return json.loads(finished.stdout)


def _run(command: Sequence[str], scratch: Path, watch_memory: bool) -> int:
    peak_bytes = 0
    with (scratch / "output").open("w+") as output:
        process = psutil.Popen(
            command, env=quiet_environment(scratch), cwd=ROOT, stdout=output, stderr=output
        )
        while watch_memory and process.poll() is None:
            peak_bytes = max(peak_bytes, _tree_bytes(process))
            time.sleep(0.02)
        if process.wait():
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()}")
    return peak_bytes


def _tree_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
