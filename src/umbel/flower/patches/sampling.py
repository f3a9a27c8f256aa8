"""Lets Umbel choose the nodes where Flower samples them. The strategy still says how many."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import cast

from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, strategy_utils

from umbel.flower.app.strategies import layers

Sample = tuple[list[int], list[int]]
"""What `sample_nodes` returns: the ids of the chosen nodes, and those of all nodes."""
Sampler = Callable[[Grid, int, int], Sample]
SamplingOverride = Callable[[Grid, int, int], Sample | None]
"""Takes the grid, the minimum number of nodes and the sample size. None lets Flower sample."""

_override: ContextVar[SamplingOverride | None] = ContextVar("sampling_override", default=None)
stock_sample_nodes: Sampler = strategy_utils.sample_nodes


def _sample_nodes(grid: Grid, min_available_nodes: int, sample_size: int) -> Sample:
    override = _override.get()
    sample = (
        override(grid, max(min_available_nodes, sample_size), sample_size) if override else None
    )
    return sample or stock_sample_nodes(grid, min_available_nodes, sample_size)


def sample_among(nodes: Callable[[], list[int]], count: int) -> list[int] | None:
    """The override's choice for a legacy client manager, or None to let that sample by itself."""
    override = _override.get()
    grid = cast(Grid, SimpleNamespace(get_node_ids=nodes))
    sample = override(grid, count, count) if override else None
    return sample[0] if sample else None


def patch_sample_nodes(strategy: object = None) -> None:
    """Make `sample_nodes` obey `override_sampling`, in Flower and in a strategy's own modules.

    FedXgbCyclic is left alone: it samples all nodes, in order to visit them in turn.
    """
    kinds = (kind for layer in layers(strategy) for kind in type(layer).__mro__)
    own = (sys.modules.get(k.__module__) for k in kinds if not k.__module__.startswith("flwr."))
    for module in (strategy_utils, fedavg, *own):
        if getattr(module, "sample_nodes", None) is stock_sample_nodes:
            vars(module)["sample_nodes"] = _sample_nodes


@contextmanager
def override_sampling(override: SamplingOverride) -> Iterator[None]:
    """Have `override` answer Flower's sampling in this block, on this thread."""
    token = _override.set(override)
    try:
        yield
    finally:
        _override.reset(token)
