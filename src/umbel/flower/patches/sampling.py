"""Lets a selector answer Flower's `sample_nodes`. The strategy still says how many nodes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, strategy_utils

from umbel.flower.app.strategies import layers

Sample = tuple[list[int], list[int]]
"""The nodes that were chosen, and all that there were."""
Sampler = Callable[[Grid, int, int], Sample]
Steering = Callable[[Grid, int, int], Sample | None]
"""Takes the grid, the least number of nodes and the sample's size. None leaves it to Flower."""

_steering: ContextVar[Steering | None] = ContextVar("steering", default=None)
flowers_sample: Sampler = strategy_utils.sample_nodes


def _sample_nodes(grid: Grid, min_available_nodes: int, sample_size: int) -> Sample:
    steer = _steering.get()
    sample = steer(grid, max(min_available_nodes, sample_size), sample_size) if steer else None
    return sample or flowers_sample(grid, min_available_nodes, sample_size)


def hook_sampling(strategy: object = None) -> None:
    """Take the place of `sample_nodes` in Flower, and in the modules of a strategy's classes.

    FedXgbCyclic is left alone: it takes all nodes, in order to go round them.
    """
    kinds = (kind for layer in layers(strategy) for kind in type(layer).__mro__)
    own = (sys.modules.get(k.__module__) for k in kinds if not k.__module__.startswith("flwr."))
    for module in (strategy_utils, fedavg, *own):
        if getattr(module, "sample_nodes", None) is flowers_sample:
            vars(module)["sample_nodes"] = _sample_nodes


@contextmanager
def steering(steer: Steering) -> Iterator[None]:
    """Have `steer` answer, on this thread and for this long."""
    token = _steering.set(steer)
    try:
        yield
    finally:
        _steering.reset(token)
