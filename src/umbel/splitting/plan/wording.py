"""The sentences about a plan that the terminal and the HTML page share."""

from umbel.splitting.plan.results import SplitPlan
from umbel.units import format_count, format_joules, format_seconds


def plan_title(plan: SplitPlan) -> str:
    """Name the network and the number of nodes."""
    name = format_count(len(plan.cuts), "layer") if plan.cuts else "-".join(map(str, plan.sizes))
    return f"{name} on {format_count(len(plan.nodes), 'node')}"


def cost_sentences(plan: SplitPlan) -> list[str]:
    """Give the cost in values, the bytes on the air and, if they are known, time and energy."""
    memory = f" + {plan.memory_weight:g} x memory" if plan.memory_weight else ""
    bound = f"none can cost less than {plan.lower_bound:,}"
    worst = max(node.rx_bytes + node.tx_bytes for node in plan.nodes)
    total = sum(node.tx_bytes for node in (*plan.nodes, plan.sink))
    sentences = [
        f"The cost is {plan.cost:,}, the worst node's Rx + Tx{memory}; "
        + ("that is optimal." if plan.cost <= plan.lower_bound else f"{bound}."),
        f"The radio carries {total:,} B, and the worst node receives and sends {worst:,} B.",
    ]
    if plan.seconds is not None and plan.joules is not None:
        most = max(node.joules or 0 for node in plan.nodes)
        sentences.append(
            f"An inference takes {format_seconds(plan.seconds)} and {format_joules(plan.joules)}, "
            f"of which one node spends up to {format_joules(most)}."
        )
    return sentences
