"""Runs a workload once on one engine, such as Flower or Umbel, and times it."""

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
from typing import Any, NamedTuple

import psutil
from numpy.typing import NDArray
from safetensors.numpy import load_file

from benchmarks.isolation import loopback_only, quiet_environment
from umbel.profiling.cards import Card
from umbel.profiling.machine import usable_cores
from umbel.runs.folder import RunFolder
from umbel.runtime.environment import app_environment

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
    batched: bool = False
    fit: bool = False
    own_forward: bool = False
    gpu: bool = False
    folded: bool = True
    asynchronous: bool = False
    evaluates: bool = False

    def run_config(self, scratch: Path) -> dict[str, str | float]:
        """Return the app's run config for this workload."""
        return {
            "workload": self.name,
            "per-round": self.per_round,
            "rounds": self.rounds,
            "batched": self.batched,
            "fit": self.fit,
            "own-forward": self.own_forward,
            "gpu": self.gpu,
            "folded": self.folded,
            "asynchronous": self.asynchronous,
            "evaluates": self.evaluates,
            "data": str(self.data),
            "log": str(scratch / "log.json"),
        }


@dataclass(frozen=True, slots=True)
class Timing:
    """The measurements of one run. Times are in seconds."""

    whole: float
    rounds: list[float]
    start: float = 0.0
    """The time from the end of the app's import to the start of the first client."""
    peak_bytes: int = 0
    gpu_load: float = 0.0
    """The mean load of the GPUs, from the first round's start to the last one's end."""

    @property
    def steady(self) -> float:
        """The mean of the rounds after the first."""
        return statistics.mean(self.rounds[1:])


class ServerCosts(NamedTuple):
    """What one round costs the ServerApp's process."""

    cpu_seconds: float
    serial_seconds: float
    """The part of `cpu_seconds` in the ServerApp's own thread, for which the workers wait."""
    network_bytes: float


class FailedRunError(SystemExit):
    """An engine crashed or lost replies. Unless a suite expects that, it ends the benchmark."""


Engine = Callable[[Workload, Path], list[str]]
"""A function that returns the command line for a workload and a scratch folder."""


def umbel(*flags: str) -> Engine:
    """Return the engine that runs `umbel simulate` with these flags."""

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


def flower(cpus: int, gpus: float = 0.0) -> Engine:
    """Return Flower's engine, with `num_cpus` and `num_gpus` for each client."""
    return script("benchmarks.stock", json.dumps({"num_cpus": cpus, "num_gpus": gpus}))


def script(module: str, *arguments: str) -> Engine:
    """Return an engine that runs a Python module.

    The module gets the app, the number of clients and the run config, and must write the log.
    """
    return lambda workload, scratch: [
        *(sys.executable, "-m", module, str(APP), str(workload.clients)),
        *(json.dumps(workload.run_config(scratch)), *arguments),
    ]


def measure(
    engine: Engine, workload: Workload, *, watch_memory: bool = False, cards: Sequence[Card] = ()
) -> Timing:
    """Run the workload once. `watch_memory` slows the run, so do not use its times then."""
    peak_bytes = 0
    loads: list[tuple[float, float]] = []

    def look(process: psutil.Process) -> None:
        nonlocal peak_bytes
        if watch_memory:
            peak_bytes = max(peak_bytes, _tree_bytes(process))
        loads.extend((time.time(), card.read().load or 0.0) for card in cards)

    with tempfile.TemporaryDirectory() as name:
        began = time.perf_counter()
        log = _run(engine, workload, Path(name), look if watch_memory or cards else None)
        whole = time.perf_counter() - began
    ends = log["ends"]
    return Timing(
        whole,
        rounds=[end - start for start, end in itertools.pairwise(ends)],
        start=log["first_call_at"] - log["imported_at"],
        peak_bytes=peak_bytes,
        gpu_load=statistics.fmean([load for at, load in loads if ends[0] <= at <= ends[-1]] or [0]),
    )


def final_weights(engine: Engine, workload: Workload) -> dict[str, NDArray[Any]]:
    """Run the workload on an Umbel engine, and return the final weights."""
    with tempfile.TemporaryDirectory() as name:
        _run(engine, workload, Path(name), None)
        return load_file(Path(name, "run", "weights.safetensors"))


def checkpoint_share(workload: Workload) -> float:
    """Run the workload, and return the time that checkpoints add to the rounds after the first."""
    with tempfile.TemporaryDirectory() as name:
        ends = _run(umbel(), workload, Path(name), None)["ends"]
        events = RunFolder(Path(name, "run")).events()
        seconds = [event["wall_seconds"] for event in events if event["event"] == "round"]
    return float((ends[-1] - ends[1]) / sum(seconds[1:]) - 1)


def server_costs(engine: Engine, workload: Workload) -> ServerCosts:
    """Run the workload on an Umbel engine, and return what a round after the first costs."""
    with tempfile.TemporaryDirectory() as name:
        _, first, *_, last = _run(engine, workload, Path(name), None)["costs"]
    rounds = workload.rounds - 1
    return ServerCosts(*((end - start) / rounds for start, end in zip(first, last, strict=True)))


def floor(workload: Workload) -> Timing:
    """Measure the CPU time of the app's own code, divided by the number of cores.

    The app runs with the same settings for the memory allocator as under Umbel.
    """
    cpu_seconds = _in_one_process("benchmarks.floor", workload, str(workload.clients))
    rounds = [seconds / usable_cores() for seconds in cpu_seconds]
    return Timing(sum(rounds), rounds)


def overhead(workload: Workload) -> float:
    """Return the CPU time of a profiled call divided by that of an unprofiled one."""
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


def _run(
    engine: Engine,
    workload: Workload,
    scratch: Path,
    look: Callable[[psutil.Process], None] | None,
) -> Any:
    command = [*loopback_only(), *engine(workload, scratch)]
    with (scratch / "output").open("w+") as output:
        process = psutil.Popen(
            command, env=quiet_environment(scratch), cwd=ROOT, stdout=output, stderr=output
        )
        while look and process.poll() is None:
            look(process)
            time.sleep(0.02)
        if process.wait():
            output.seek(0)
            raise FailedRunError(f"{command} failed:\n{output.read()}")
    log = json.loads((scratch / "log.json").read_text())
    if log["replies"] != [workload.per_round] * workload.rounds:
        raise FailedRunError(f"{workload.name} lost replies: {log['replies']}")
    return log


def _tree_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
