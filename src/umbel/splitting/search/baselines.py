"""The layouts that need no search."""

from collections.abc import Callable, Sequence

import numpy as np

from umbel.splitting.arrays import Bools, Ints
from umbel.splitting.plan.placement import NO_NODE


def centralised(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Everything on the first node."""
    return vertical(masks, 1)


def horizontal(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """A pipeline: each node has a run of whole neurons, mostly of one layer."""
    return fill(masks, equal_runs(sum(int(mask.sum()) for mask in masks), nodes))


def vertical(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Each node computes some neurons of every layer."""
    return [fill([mask], equal_runs(int(mask.sum()), nodes))[0] for mask in masks]


def columns(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Each node reads some neurons of every layer."""
    return [layer.T for layer in vertical([mask.T for mask in masks], nodes)]


def equal_runs(count: int, nodes: int) -> Ints:
    """The node of each of `count` weights in a row."""
    return np.arange(count) * nodes // max(count, 1)


def fill(masks: Sequence[Bools], holders: Ints) -> list[Ints]:
    """Shape a list of nodes, in the order of layer, output and input, into an assignment."""
    layers: list[Ints] = []
    for mask in masks:
        layers.append(np.full(mask.shape, NO_NODE, np.int16))
        layers[-1][mask], holders = np.split(holders, [mask.sum()])
    return layers


BASELINES: dict[str, Callable[[Sequence[Bools], int], list[Ints]]] = {
    "centralised": centralised,
    "horizontal": horizontal,
    "vertical": vertical,
    "columns": columns,
}
