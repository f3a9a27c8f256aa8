"""The paper's figures, and its trade-off for the user's own network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from umbel.splitting.costs import Costs
from umbel.splitting.fitting import Request, fit
from umbel.splitting.hardware import plain_nodes
from umbel.splitting.network import Network
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.regular import regular_cost
from umbel.splitting.results import SplitFigures, TradeoffPoint
from umbel.splitting.routes import NOBODY, Placement
from umbel.splitting.search.problem import Budget

_COMPARED = ("horizontal", "vertical", "columns", "best")
_FIG_5_SIZES, _FIG_5_NODES = (5, 5, 5), 4
_FIG_5_STARTS, _FIG_5_STEPS = 20, 200_000


def tradeoff(request: Request, counts: Sequence[int], budget: Budget) -> Iterator[TradeoffPoint]:
    """More nodes need less memory each, and talk more."""
    for done, count in enumerate(counts):
        for layout in _COMPARED:
            case = replace(request, nodes=tuple(plain_nodes(count)), layout=layout)
            share = budget.part(1 / (len(counts) - done))
            plan = fit(case, share)[0].summary()
            yield TradeoffPoint(
                layout=layout,
                nodes=count,
                communication=max(node.rx + node.tx for node in plan.nodes),
                memory=max(node.memory for node in plan.nodes),
                flash_bytes=max(node.flash_bytes for node in plan.nodes),
                ram_bytes=max(node.ram_bytes for node in plan.nodes),
                sink_rx=plan.sink.rx,
                lower_bound=plan.lower_bound,
            )


def figures(width: int, layers: int, nodes: int, seed: int) -> SplitFigures:
    """Figs. 3 and 4 for this N, L and P, and Fig. 5 for the paper's own."""
    shapes = [(depth, lower) for depth in range(1, layers + 1) for lower in range(1, width + 1)]
    smooth, printed = (
        tuple(regular_cost(width, layers, nodes, *shape, smooth=smooth) for shape in shapes)
        for smooth in (True, False)
    )
    return SplitFigures(smooth=smooth, printed=printed, visited=tuple(_visited(seed)))


def horizontal_degree(placement: Placement) -> float:
    """Section V-C: lower over upper neurons, times the weights of a layer; the nodes' mean."""
    lower = np.sum([level.reads[:-1].sum(axis=1) for level in placement.levels[:-1]], axis=0)
    upper = np.sum([level.makes[:-1].sum(axis=1) for level in placement.levels[1:]], axis=0)
    held = placement.held[:, :-1]
    return float(np.mean(lower / upper * held.sum(axis=0) / np.count_nonzero(held, axis=0)))


def _visited(seed: int) -> Iterator[tuple[float, float]]:
    """Where each search starts, and every solution with which it beats its best."""
    from umbel.splitting.search.ledger import to_placement
    from umbel.splitting.search.swaps import visits

    problem = Request(
        network=Network.random(_FIG_5_SIZES, seed),
        nodes=tuple(plain_nodes(_FIG_5_NODES)),
        sensors=np.full(_FIG_5_SIZES[0], NOBODY),
        precision="float",
        packet_bytes=MICA2_PACKET_BYTES,
    ).problem(imbalance=0)
    for start in range(_FIG_5_STARTS):
        least = np.inf
        for cost, ledger in visits(problem, Budget(steps=_FIG_5_STEPS), seed + start):
            if cost < least:
                least, placement = cost, to_placement(problem, ledger.holder, ledger.owner)
                yield horizontal_degree(placement), Costs.of(placement).objective(0)
