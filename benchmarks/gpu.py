"""Flower and Umbel on GPUs: the experiments of the Protea paper (its sections 4.2 and 4.3)."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.runners import FailedRunError, Timing, Workload, flower, measure, umbel
from benchmarks.samples import in_turn, median, spread
from benchmarks.suites import Table
from umbel.profiling.cards import visible_cards
from umbel.profiling.machine import usable_cores

_HEAD = ["Workload", "Engine", "Whole run, s", "Speed-up", "Steady round, s", "Speed-up", "GPU use"]


def gpu(data: Path, repeats: int) -> Table:
    """Compare the engines on equal ResNet-18 clients."""
    yield _HEAD
    for per_round in (10, 50, 100):
        yield from compare(Workload("resnet", 100, per_round, data, gpu=True), repeats)


def gpu_mixed(data: Path, repeats: int) -> Table:
    """Compare the engines on ResNet-18 clients with three sizes of batch."""
    yield _HEAD
    yield from compare(Workload("resnet-mixed", 100, 100, data, rounds=2, gpu=True), repeats)


def gpu_fit(data: Path, repeats: int) -> Table:
    """Compare the engines on small models, which Umbel also trains with `umbel.batched.fit`."""
    yield _HEAD
    for name, clients, per_round in (("tiny", 3597, 500), ("cnn", 100, 100)):
        workload = Workload(name, clients, per_round, data, rounds=4, gpu=True)
        yield from compare(workload, repeats, first_sharers=usable_cores() // 2 or 1, with_fit=True)


def compare(
    workload: Workload, repeats: int, *, first_sharers: int = 1, with_fit: bool = False
) -> Table:
    """Time one workload on each engine. The speed-ups are over Flower's first setting."""
    timed = partial(measure, cards=visible_cards())
    trials = _try_shares(lambda count: timed(flower(1, 1 / count), workload), first_sharers)
    labels = {count: f"Flower, num_gpus=1/{count}" for count in trials}
    counts = dict.fromkeys([first_sharers, min(trials, key=lambda count: trials[count].steady)])
    flowers = {labels[n]: partial(timed, flower(1, 1 / n), workload) for n in counts}
    ours = {"Umbel": partial(timed, umbel(), workload)}
    if with_fit:
        ours["Umbel with `fit`"] = partial(timed, umbel(), replace(workload, fit=True))
    samples = {labels[count]: [timing] for count, timing in trials.items()} | in_turn(ours, 1)
    for label, timings in in_turn(flowers | ours, repeats - 1).items():
        samples[label] += timings
    baseline = samples[labels[first_sharers]]
    for label, timings in samples.items():
        cells = [f"`{workload.name}`, {workload.per_round} a round", label]
        for figure in ("whole", "steady"):
            speedup = median(baseline, figure) / median(timings, figure)
            cells += [spread(timings, figure), f"{speedup:.1f}x"]
        yield [*cells, f"{median(timings, 'gpu_load'):.0%}"]


def _try_shares(run: Callable[[int], Timing], count: int) -> dict[int, Timing]:
    """Put more clients on a GPU until Flower gets slower or runs out of VRAM, as a user would."""
    trials = {count: run(count)}
    while (more := max(4, 2 * count)) <= usable_cores():
        print(f"Flower, 1/{count}: {trials[count]}", file=sys.stderr)
        try:
            trials[more] = run(more)
        except FailedRunError:
            print(f"Flower fails with {more} clients on a GPU", file=sys.stderr)
            break
        if trials[more].steady > trials[count].steady:
            break
        count = more
    return trials
