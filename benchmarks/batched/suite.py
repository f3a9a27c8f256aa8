"""The suite `batched`, which times a steady round of `tiny` on each engine."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.batched.rivals import pfl, plain
from benchmarks.runners import Workload, final_weights, flower, measure, umbel
from benchmarks.samples import in_turn, median, spread
from benchmarks.suites import Table


def batched(data: Path, repeats: int) -> Table:
    """Compare the engines. Flower runs the app's ordinary loop, which is the faster one there."""
    ordinary = Workload("tiny", 3597, 500, data)
    opted_in = replace(ordinary, batched=True)
    runs = {
        "Flower, num_cpus=1": partial(measure, flower(1), ordinary),
        "Umbel": partial(measure, umbel(), ordinary),
        "Umbel, batched": partial(measure, umbel(), opted_in),
        "A plain loop on all cores": partial(measure, plain(), ordinary),
    }
    if sys.version_info < (3, 13):  # pfl does not support later versions
        runs["pfl 0.6 on all cores"] = partial(measure, pfl(data / "pfl"), ordinary)
    samples = in_turn(runs, repeats)
    baseline = median(samples["Flower, num_cpus=1"], "steady")
    one, other = (final_weights(umbel(), workload) for workload in (ordinary, opted_in))
    difference = max(float(np.abs(one[name] - other[name]).max()) for name in one)
    yield ["`tiny`", "Steady round, s", "Speed-up", "Largest difference in a weight"]
    for label, timings in samples.items():
        yield [
            *(label, spread(timings, "steady"), f"{baseline / median(timings, 'steady'):.1f}x"),
            f"{difference:.0e}" if label == "Umbel, batched" else "",
        ]
