"""Communication against memory, as a network is spread over more nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.fitting import SplitRequest, fit
from umbel.splitting.search.results import TradeoffPoint

_COMPARED = ("horizontal", "vertical", "columns", "best")


def tradeoff(
    request: SplitRequest, counts: Sequence[int], budget: SearchBudget
) -> Iterator[TradeoffPoint]:
    """Plan each of the compared layouts on each number of nodes, within one shared budget."""
    for done, count in enumerate(counts):
        for layout in _COMPARED:
            case = replace(request, nodes=tuple(plain_nodes(count)), layout=layout)
            share = budget.part(1 / (len(counts) - done))
            plan = summarise(fit(case, share)[0])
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
