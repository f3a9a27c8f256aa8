"""Communication against memory, as a network is spread over more nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.planning import plan_request
from umbel.splitting.search.request import AnyRequest
from umbel.splitting.search.results import TradeoffPoint


def tradeoff(
    request: AnyRequest, counts: Sequence[int], budget: SearchBudget
) -> Iterator[TradeoffPoint]:
    """Plan each of the compared layouts on each number of nodes, within one shared budget."""
    third = "rows" if isinstance(request.network, GraphNetwork) else "columns"
    for done, count in enumerate(counts):
        for layout in ("horizontal", "vertical", third, "best"):
            case = replace(request, nodes=tuple(plain_nodes(count)), layout=layout)
            share = budget.part(1 / (len(counts) - done))
            plan = summarise(plan_request(case, share)[0])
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
