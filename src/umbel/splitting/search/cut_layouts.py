"""The layouts of a graph that need no search, and mixtures of them for a search to start from."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from umbel.splitting.models.graph import GraphLayer
from umbel.splitting.plan.cuts import Cut
from umbel.splitting.search.cut_problem import CutProblem, Cuts

_Layout = Callable[[Sequence[GraphLayer], Sequence[int]], Cuts]
_MAX_SWITCHES = 12


def on_one_node(layers: Sequence[GraphLayer], nodes: Sequence[int]) -> Cuts:
    """Put every layer on the first node."""
    return by_channels(layers, nodes[:1])


def by_channels(layers: Sequence[GraphLayer], nodes: Sequence[int]) -> Cuts:
    """Give each node some of the channels of every layer."""
    return tuple(Cut.of(layer.shape, "channels", nodes) for layer in layers)


def by_rows(layers: Sequence[GraphLayer], nodes: Sequence[int]) -> Cuts:
    """Give each node a band of every layer, or some channels of one that has a single row."""
    return tuple(
        Cut.of(layer.shape, "rows" if layer.shape.rows > 1 else "channels", nodes)
        for layer in layers
    )


def as_pipeline(layers: Sequence[GraphLayer], nodes: Sequence[int]) -> Cuts:
    """Give each node an equal run of the weights, which is mostly whole layers."""
    ends = np.cumsum([0, *(max(layer.filter_size * layer.shape.channels, 1) for layer in layers)])
    bounds = np.linspace(0, ends[-1], len(nodes) + 1)
    return tuple(
        Cut.of(layer.shape, "channels", nodes, np.diff(bounds.clip(start, stop)).tolist())
        for layer, start, stop in zip(layers, ends, ends[1:], strict=False)
    )


CUT_LAYOUTS: dict[str, _Layout] = {
    "centralised": on_one_node,
    "horizontal": as_pipeline,
    "vertical": by_channels,
    "rows": by_rows,
}


def mixtures(problem: CutProblem) -> Iterator[Cuts]:
    """Yield layouts on some of the largest nodes, with bands of rows up to some layer.

    Early layers have most of the activations, and late ones most of the weights.
    """
    layers = problem.network.layers
    largest = np.lexsort((-problem.flash_limits, -problem.ram_limits)).tolist()
    counts = sorted({round(count) for count in np.geomspace(1, problem.nodes, 8)})
    with_rows = sum(layer.shape.rows > 1 for layer in layers)
    switches = sorted({round(each) for each in np.linspace(0, with_rows, _MAX_SWITCHES)})
    for nodes in (largest[:count] for count in counts):
        for switch in switches:
            for layout in (as_pipeline, by_channels, on_one_node):
                yield by_rows(layers[:switch], nodes) + layout(layers[switch:], nodes)
    if sensors := [node for node in problem.sensed if node < problem.nodes]:
        for switch in range(1, len(layers) + 1):
            for layout in (by_rows, by_channels):
                yield layout(layers[:switch], sensors) + as_pipeline(layers[switch:], largest)
