"""Compares selection, buffering and compression by the simulated time and bytes to an accuracy.

The times are simulated, so the results do not depend on the machine.
"""

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import umbel
from benchmarks.suites import Table
from umbel.profiling.machine import usable_cores
from umbel.units import MB

HERE = Path(__file__).parent
SEEDS = range(5)
TARGET = 0.8
CLIENTS, UPDATES = 200, 3000
FINAL_UPDATES = 200  # the final accuracy is the mean over the models of this many last updates
EXAMPLE_TIME = "0.25ms"  # so that the median of `phones`, at a speed of 0.25, also takes 1 ms

FLEETS = {
    "slow-links": (HERE / "slow-links.toml").read_text(encoding="utf-8"),
    "phones": umbel.fleet_presets()["phones"],
}
SETTINGS: list[dict[str, Any]] = [
    {},
    {"select": "utility"},
    {"buffer": 10},
    {"compress": "8bit"},
    {"compress": "4bit"},
    {"compress": "top5%"},
    {"buffer": 10, "compress": "4bit"},
    {"buffer": 10, "compress": "top5%"},
    {"select": "utility", "buffer": 10},
    {"select": "utility", "compress": "4bit"},
    {"select": "utility", "buffer": 10, "compress": "4bit"},
]


class Result(NamedTuple):
    """What one run measured. What it took to a target that it never met is infinite."""

    seconds_to_target: float
    bytes_to_target: float
    updates_to_target: float
    bytes_per_update: float
    final_accuracy: float


class _Silent(umbel.Observer):
    def printed(self, text: str) -> None:
        pass


def accuracy(data: Path, kept: Path | None) -> Table:
    """Run every setting on both fleets. A run whose result is in `kept` is not run again."""
    yield [
        "Fleet",
        "Flags",
        f"To {TARGET:.0%}, s",
        "Speed-up",
        "Updates",
        "MB",
        "kB an update",
        "Final accuracy",
    ]
    for fleet in FLEETS:
        baseline: Sequence[Result] = ()
        for options in SETTINGS:
            with ThreadPoolExecutor(usable_cores()) as pool:
                results = list(pool.map(partial(result_of, data, kept, fleet, options), SEEDS))
            baseline = baseline or results
            flags = " ".join(f"--{flag} {value}" for flag, value in options.items())
            yield [f"`{fleet}`", f"`{flags}`" if flags else "none", *_cells(results, baseline)]


def _cells(results: Sequence[Result], baseline: Sequence[Result]) -> list[str]:
    """The means over the seeds. The speed-up is that of the means, with its range by seed."""
    mean = Result(*map(statistics.fmean, zip(*results, strict=True)))
    deviation = statistics.stdev(result.final_accuracy for result in results)
    at_end = [
        f"{mean.bytes_per_update / 1000:.0f}",
        f"{mean.final_accuracy:.1%} ± {100 * deviation:.1f}",
    ]
    if misses := sum(math.isinf(result.seconds_to_target) for result in results):
        return [f"missed by {misses} of {len(results)}", "", "", "", *at_end]
    before = [result.seconds_to_target for result in baseline]
    gains = [seconds / r.seconds_to_target for seconds, r in zip(before, results, strict=True)]
    gain = statistics.fmean(before) / mean.seconds_to_target
    return [
        f"{mean.seconds_to_target:.1f}",
        "" if results is baseline else f"{gain:.1f}x ({min(gains):.1f} to {max(gains):.1f})",
        f"{mean.updates_to_target:,.0f}",
        f"{mean.bytes_to_target / MB:.0f}",
        *at_end,
    ]


def result_of(
    data: Path, kept: Path | None, fleet: str, options: Mapping[str, Any], seed: int
) -> Result:
    """The result of one run, from `kept` if it is there."""
    name = " ".join([fleet, *(f"{flag}={value}" for flag, value in options.items()), f"{seed=}"])
    file = kept / f"{name}.json" if kept else None
    if file and file.exists():
        return Result(**json.loads(file.read_text(encoding="utf-8")))
    result = _measured(_run(data, fleet, options, seed))
    print(f"{name}: {result.seconds_to_target:.1f} s, {result.final_accuracy:.1%}", file=sys.stderr)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result._asdict()), encoding="utf-8")
    return result


def _run(data: Path, fleet: str, options: Mapping[str, Any], seed: int) -> Sequence[umbel.Round]:
    """The seed draws the devices, the clients' shares and the first model, and seeds the run."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "fleet.toml")
        file.write_text(f"seed = {seed}\n{FLEETS[fleet]}", encoding="utf-8")
        return umbel.simulate(
            HERE / "app",
            clients=CLIENTS,
            fleet=file,
            example_time=EXAMPLE_TIME if fleet == "phones" else None,
            seed=seed,
            run_config={
                "data": str(data),
                "seed": seed,
                "pause-tests-at": TARGET,
                "resume-tests-at": UPDATES - FINAL_UPDATES,
            },
            target=f"server.updates>={UPDATES}",
            workers=1,
            checkpoints=False,
            profiling=False,
            out=Path(scratch, "run"),
            observer=_Silent(),
            **options,
        ).rounds


def _measured(rounds: Sequence[umbel.Round]) -> Result:
    seconds, sent, final = 0.0, 0, []
    to_target = (math.inf, math.inf, math.inf)
    for finished in rounds:
        metrics = cast(dict[str, float], finished.metrics["server"])
        seconds += finished.simulated_seconds or 0
        sent += finished.download_bytes + finished.upload_bytes
        if math.isinf(to_target[0]) and metrics.get("accuracy", 0) >= TARGET:
            to_target = seconds, sent, metrics["updates"]
        if metrics["updates"] > UPDATES - FINAL_UPDATES:
            final.append(metrics["accuracy"])
    return Result(*to_target, sent / metrics["updates"], statistics.fmean(final))
