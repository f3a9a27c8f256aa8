"""The layouts that need no search."""

from collections.abc import Callable, Sequence

import numpy as np

from umbel.splitting.arrays import Bools, Ints
from umbel.splitting.plan.placement import NO_NODE


def centralised(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Put every weight on the first node."""
    return vertical(masks, 1)


def horizontal(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Build a pipeline: each node holds a run of consecutive weights, mostly of one layer."""
    return to_assignment(masks, equal_runs(sum(int(mask.sum()) for mask in masks), nodes))


def vertical(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Give each node some of the outputs (rows) of every layer."""
    return [to_assignment([mask], equal_runs(int(mask.sum()), nodes))[0] for mask in masks]


def columns(masks: Sequence[Bools], nodes: int) -> list[Ints]:
    """Give each node some of the inputs (columns) of every layer."""
    return [layer.T for layer in vertical([mask.T for mask in masks], nodes)]


def equal_runs(count: int, nodes: int) -> Ints:
    """Divide `count` consecutive weights into equal runs, and return the node of each weight."""
    return np.arange(count) * nodes // max(count, 1)


def to_assignment(masks: Sequence[Bools], holders: Ints) -> list[Ints]:
    """Reshape a node for each weight, in the order of layer, output and input, into matrices."""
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
