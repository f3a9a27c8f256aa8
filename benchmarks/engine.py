"""What the engine's guarantees cost: replies in simulated order, and checkpoints."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.runners import Workload, checkpoint_share, measure, umbel
from benchmarks.samples import in_turn, median, spread
from benchmarks.suites import Table

_FLEETS = {
    "none": (),
    "equal devices": ("--fleet", str(Path(__file__).with_name("equal.toml"))),
    "`phones`": ("--fleet", "phones"),
}


def asynchronous(data: Path, repeats: int) -> Table:
    """Compare the updates a second of FedAsync, with 20 `cnn` clients in flight, and of FedAvg."""
    rounds = Workload("cnn", 100, 20, data, rounds=8)
    loop = replace(rounds, asynchronous=True)
    runs = {"FedAvg": partial(measure, umbel(), rounds)}
    for fleet, flags in _FLEETS.items():
        runs[f"FedAsync, fleet: {fleet}"] = partial(measure, umbel(*flags), loop)
    samples = in_turn(runs, repeats)
    yield ["`cnn`, 20 in flight", "20 updates, s", "Rate"]
    for label, timings in samples.items():
        rate = median(samples["FedAvg"], "steady") / median(timings, "steady")
        yield [label, spread(timings, "steady"), f"{rate:.0%}"]


def checkpoints(data: Path, repeats: int) -> Table:
    """Measure the time between one round's end and the next one's start, against the rounds'."""
    yield ["Checkpoints", "Added time", "With a test set and a scratch model in a closure"]
    for workload in (Workload("tiny", 3597, 500, data, 6), Workload("cnn", 100, 20, data, 6)):
        cells = []
        for variant in (workload, replace(workload, evaluates=True)):
            shares = [checkpoint_share(variant) for _ in range(repeats)]
            cells.append(
                f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
            )
        yield [f"`{workload.name}`", *cells]
