"""The suite `batched`, which times a steady round with and without `umbel.batched`."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.batched.rivals import pfl, plain
from benchmarks.runners import Engine, Workload, final_weights, flower, measure, umbel
from benchmarks.samples import in_turn, median, spread
from benchmarks.suites import Table


def batched(data: Path, repeats: int) -> Table:
    """Compare the engines. Flower runs the app's ordinary loop, which is the faster one there."""
    yield ["Workload", "Engine", "Steady round, s", "Speed-up", "Largest difference in a weight"]
    tiny = Workload("tiny", 3597, 500, data)
    rivals = {"Flower, num_cpus=1": flower(1), "A plain loop on all cores": plain()}
    if sys.version_info < (3, 13):  # pfl does not support later versions
        rivals["pfl 0.6 on all cores"] = pfl(data / "pfl")
    forms = {"Umbel, `train`": replace(tiny, batched=True), **_with_fit(tiny)}
    yield from _compare(tiny, rivals, forms, repeats)
    cnn = Workload("cnn", 100, 20, data)
    yield from _compare(cnn, {}, _with_fit(cnn), repeats)


def _with_fit(workload: Workload) -> dict[str, Workload]:
    return {
        "Umbel, `fit`, own `forward`": replace(workload, fit=True, own_forward=True),
        "Umbel, `fit`": replace(workload, fit=True),
    }


def _compare(
    ordinary: Workload, rivals: dict[str, Engine], forms: dict[str, Workload], repeats: int
) -> Table:
    """Time the ordinary app on the rivals and on Umbel, and its other forms on Umbel.

    Speed-ups are over the first row. Differences are from the ordinary app's weights on Umbel.
    """
    runs = {label: partial(measure, engine, ordinary) for label, engine in rivals.items()}
    for label, workload in {"Umbel": ordinary, **forms}.items():
        runs[label] = partial(measure, umbel(), workload)
    samples = in_turn(runs, repeats)
    baseline = median(next(iter(samples.values())), "steady")
    usual = final_weights(umbel(), ordinary)
    for label, timings in samples.items():
        difference = ""
        if label in forms:
            weights = final_weights(umbel(), forms[label])
            difference = f"{max(np.abs(usual[name] - weights[name]).max() for name in usual):.0e}"
        speed_up = f"{baseline / median(timings, 'steady'):.2f}x"
        yield [f"`{ordinary.name}`", label, spread(timings, "steady"), speed_up, difference]
