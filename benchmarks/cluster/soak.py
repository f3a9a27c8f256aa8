"""Runs thousands of rounds on a cluster, and compares what its nodes use early and late."""

import os
import statistics
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cluster.lab import STATEFUL_APP, EventTail, Lab, run_config
from benchmarks.suites import Table
from umbel.units import MB

_PARTS = 50  # the run pauses for a sample after each
_EARLY, _MIDDLE, _LATE = slice(5, 10), slice(25, 30), slice(45, 50)
_PATIENCE_SECONDS = 600.0


def soak(scratch: Path, rounds: int = 5000) -> Table:
    """Three voters with etcd and two clients. Each figure is the median of five samples."""
    gate, step = scratch / "soak-gate", max(rounds // _PARTS, 1)
    gate.touch()
    config = {"rounds": step * _PARTS + 1, "gate": str(gate)}
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with Lab(scratch / "soak", ["--app", STATEFUL_APP, *run_config(config)], "abc", "de") as lab:
        lab.start_nodes()
        tail = EventTail(lab)
        for goal in range(step, step * _PARTS + 1, step):
            os.truncate(gate, goal)
            tail.wait_for_round(goal, _PATIENCE_SECONDS)
            for name in lab.names:
                for figure, value in (_processes(lab, name) | _files(lab.directory / name)).items():
                    samples[figure, name].append(value)
            seconds = [tail.rounds[n]["wall_seconds"] for n in range(goal - step + 1, goal + 1)]
            samples["A round, ms", tail.aggregator].append(1000 * statistics.median(seconds))
            print(f"soak: round {goal:,}", file=sys.stderr)
        os.truncate(gate, goal + 1)
        statuses = lab.wait_for_exit()
    yield [
        f"Soak: terms {len(lab.terms())}, exits with 0: {list(statuses.values()).count(0)} of 5",
        "Node",
        *(
            f"Rounds {(p.start + 1) * step:,} to {p.stop * step:,}"
            for p in (_EARLY, _MIDDLE, _LATE)
        ),
        "Growth a round",
    ]
    roles = dict.fromkeys("abc", "voter") | dict.fromkeys("de", "client")
    roles[tail.aggregator] = "aggregator"
    for (figure, name), values in sorted(samples.items()):
        if len(values) == _PARTS and any(values):
            early, middle, late = (statistics.median(values[p]) for p in (_EARLY, _MIDDLE, _LATE))
            growth = (late - early) / ((_LATE.start - _EARLY.start) * step)
            per_round = f"{growth * MB:,.0f} B" if figure.endswith("MB") else ""
            figures = (f"{value:,.1f}" for value in (early, middle, late))
            yield [figure, f"{name}, {roles[name]}", *figures, per_round]


def _processes(lab: Lab, name: str) -> dict[str, float]:
    """Resident memory, in which a page that several of the app's processes share counts in each."""
    figures = dict.fromkeys(("Memory of the app, MB", "Memory of etcd, MB", "Descriptors"), 0.0)
    node, *others = lab.family(name)
    figures["Memory of the node, MB"] = node.memory_info().rss / MB
    for process in others:
        owner = "etcd" if process.name() == "etcd" else "the app"
        figures[f"Memory of {owner}, MB"] += process.memory_info().rss / MB
    figures["Descriptors"] = sum(map(psutil.Process.num_fds, (node, *others)))
    return figures


def _files(folder: Path) -> dict[str, float]:
    figures: dict[str, float] = defaultdict(float)
    parts = {"etcd": "etcd", "events.jsonl": "events.jsonl", "checkpoints": "checkpoints"}
    for directory, _, names in os.walk(folder):
        for path in (Path(directory, name) for name in names):
            words = path.relative_to(folder).parts
            part = next((parts[word] for word in words if word in parts), "all else")
            with suppress(FileNotFoundError):
                figures[f"Disk for {part}, MB"] += path.stat().st_size / MB
    figures["Output, MB"] = folder.with_suffix(".log").stat().st_size / MB
    return figures
