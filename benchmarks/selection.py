"""Compares the selection policies by the simulated time that they need to reach an accuracy.

The times are simulated, so the results do not depend on the machine.
"""

import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import tomli_w

import umbel
from benchmarks.suites import Table
from umbel.profiling.machine import usable_cores

SEEDS = range(20)
TARGET = 0.9
CLIENTS, PER_ROUND, ROUNDS = 99, 10, 100
EXAMPLES = 14  # the number of examples that the app gives each of its 99 clients

DEVICES = {"Mildly unequal": (0.2, 0.5), "Very unequal": (1.0, 1.0)}
"""The lognormal distribution of the clients' training times: its median in seconds, and sigma."""
POLICIES: dict[str, dict[str, Any]] = {
    "`random`": {},
    "`latency`": {"select": "latency"},
    "`random`, `--max-latency 200ms`": {"max_latency": "200ms"},
    "`random`, `--deadline auto`": {"deadline": "auto"},
    "`random`, `--over-select 30%`": {"over_select": "30%"},
    "`utility`": {"select": "utility"},
}


class Outcome(NamedTuple):
    """The result of one run."""

    seconds_to_target: float
    seconds: float
    accuracy: float
    clients_used: int


class _Silent(umbel.Observer):
    def printed(self, text: str) -> None:
        pass


def selection(seattle: Path, scratch: Path) -> Table:
    """Run the app of `umbel new` under each policy, on devices that are drawn for each seed."""
    umbel.new(scratch / "digits")
    yield [
        "Devices",
        "Policy",
        f"To {TARGET:.0%}, s",
        "Speed-up",
        "Reached it",
        f"{ROUNDS} rounds, s",
        "Final accuracy",
        "Clients used",
    ]
    for label, (median_seconds, sigma) in DEVICES.items():
        device = {"compute": median_seconds / EXAMPLES, "compute_spread": sigma}
        for seed in SEEDS:
            fleet = {
                "seed": seed,
                "device": [{"name": "device", "count": CLIENTS, **device}],
                "latency": [{"file": str(seattle.absolute()), "unit": "s"}],
            }
            (scratch / f"fleet-{seed}.toml").write_text(tomli_w.dumps(fleet), encoding="utf-8")
        baseline = 0.0
        for policy, options in POLICIES.items():
            with ThreadPoolExecutor(usable_cores()) as pool:
                outcomes = list(pool.map(partial(_run, scratch, options), SEEDS))
            to_target, seconds, accuracies, used = zip(*outcomes, strict=True)
            usual = statistics.median(to_target)
            baseline = baseline or usual
            print(f"{label}, {policy}: {usual:.1f} s", file=sys.stderr)
            yield [
                label,
                policy,
                *(
                    [f"{usual:.1f}", f"{baseline / usual:.2f}x"]
                    if usual < math.inf
                    else ["never", ""]
                ),
                f"{sum(map(math.isfinite, to_target))} of {len(SEEDS)}",
                f"{statistics.median(seconds):.0f}",
                f"{statistics.mean(accuracies):.1%} ± {100 * statistics.stdev(accuracies):.1f}",
                f"{statistics.median(used):.0f}",
            ]


def _run(scratch: Path, options: Mapping[str, Any], seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as out:
        result = umbel.simulate(
            scratch / "digits",
            fleet=scratch / f"fleet-{seed}.toml",
            seed=seed,
            run_config={
                "rounds": ROUNDS,
                "fraction-train": (PER_ROUND + 0.5) / CLIENTS,
                "fraction-evaluate": 0.0,
            },
            workers=1,
            out=out,
            observer=_Silent(),
            **options,
        )
    clock = list(
        itertools.accumulate(finished.simulated_seconds or 0 for finished in result.rounds)
    )
    accuracies = [cast(float, r.metrics["server"]["accuracy"]) for r in result.rounds]
    reached = (at for at, accuracy in zip(clock, accuracies, strict=True) if accuracy >= TARGET)
    used = {client for finished in result.rounds for client in finished.participants}
    return Outcome(next(reached, math.inf), clock[-1], accuracies[-1], len(used))
