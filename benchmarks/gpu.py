"""The experiments of the Protea paper (its sections 4.2 and 4.3): ResNet-18 on GPUs."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.runners import FailedRunError, Timing, Workload, flower, measure, umbel
from benchmarks.samples import in_turn, median, spread
from benchmarks.suites import Table
from umbel.profiling.cards import visible_cards
from umbel.profiling.machine import usable_cores

_POOL = 100
_EXPERIMENTS = (("resnet", 10), ("resnet", 50), ("resnet", 100), ("resnet-mixed", 100))


def gpu(data: Path, repeats: int) -> Table:
    """Compare wall time and GPU use with the paper's baseline and with a well-tuned Flower."""
    yield ["Workload", "Clients a round", "Engine", "Whole run, s", "Speed-up", "GPU use", "Ratio"]
    for name, per_round in _EXPERIMENTS:
        yield from compare(Workload(name, _POOL, per_round, data, gpu=True), repeats)


def compare(workload: Workload, repeats: int) -> Table:
    """Time one workload on each engine. As in the paper, the baseline has one client per GPU."""
    timed = partial(measure, workload=workload, cards=visible_cards())
    sharers = _best_sharers(lambda count: timed(flower(1, 1 / count)))
    runs = {
        "Flower, num_gpus=1/1": partial(timed, flower(1, 1)),
        f"Flower, num_gpus=1/{sharers}": partial(timed, flower(1, 1 / sharers)),
        "Umbel": partial(timed, umbel()),
    }
    samples = in_turn(runs, repeats)
    baseline = next(iter(samples.values()))
    seconds, load = median(baseline, "whole"), median(baseline, "gpu_load")
    for label, timings in samples.items():
        yield [
            *(f"`{workload.name}`", str(workload.per_round), label, spread(timings, "whole")),
            f"{seconds / median(timings, 'whole'):.2f}x",
            f"{median(timings, 'gpu_load'):.0%}",
            f"{median(timings, 'gpu_load') / load:.2f}x" if load else "",
        ]


def _best_sharers(run: Callable[[int], Timing]) -> int:
    """Double the clients on a GPU until Flower gets slower or runs out of VRAM, as a user would."""
    count, seconds = 1, run(1).whole
    while 2 * count <= usable_cores():
        try:
            trial = run(2 * count).whole
        except FailedRunError:
            print(f"Flower fails with {2 * count} clients on a GPU", file=sys.stderr)
            break
        if trial > seconds:
            break
        count, seconds = 2 * count, trial
    return count
