"""The HTML pages that the commands of `umbel split` write for --plot."""

import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TypeVar

from umbel.report.charts import AMBER, COLOURS, Bars, Chart, Series, sections_of, stacked_bars
from umbel.report.page import write_page
from umbel.report.parts import Column, Finding, HtmlPage, Listing, Section, Unit
from umbel.splitting.plan.results import LayerCut, SplitPlan
from umbel.splitting.plan.wording import cost_sentences, plan_title
from umbel.splitting.search.results import RegularCost, SplitFigures, TradeoffPoint
from umbel.splitting.semantic.results import SemanticPoint, SemanticSplit
from umbel.units import format_bytes, format_count

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

_COMMUNICATION = "Values received and sent by the worst node"
_NODE_FIGURES: dict[str, tuple[str, Unit]] = {
    "name": ("Node", "text"),
    "weights": ("Weights", "count"),
    "memory": ("Memory", "count"),
    "rx": ("Rx", "count"),
    "tx": ("Tx", "count"),
    "rx_packets": ("Packets in", "count"),
    "tx_packets": ("Packets out", "count"),
    "rx_bytes": ("Bytes in", "count"),
    "tx_bytes": ("Bytes out", "count"),
    "flash_bytes": ("Flash", "bytes"),
    "ram_bytes": ("RAM", "bytes"),
}


def draw_split(plan: SplitPlan, out: str | os.PathLike[str]) -> None:
    """Write a new HTML page with what one inference costs each node of a split."""
    nodes, numbers = plan.nodes, list(range(len(plan.nodes)))
    is_int8 = plan.precision == "int8"
    received, sent = zip(
        *((n.rx_bytes, n.tx_bytes) if is_int8 else (n.rx, n.tx) for n in nodes), strict=True
    )
    traffic = [Bars("received", received), Bars("sent", sent, AMBER)]
    weights = [Bars(*each, colour) for each, colour in zip(_weights(plan).items(), cycle(COLOURS))]
    drawings = [
        stacked_bars("Communication", ("Node", "Bytes" if is_int8 else "Values"), numbers, traffic),
        stacked_bars("Weights", ("Node", "Weights"), numbers, weights),
    ]
    columns = [
        Column(heading, unit, [getattr(node, key) for node in (*nodes, plan.sink)])
        for key, (heading, unit) in _NODE_FIGURES.items()
    ]
    protocol = "" if plan.cuts else f" and the {plan.protocol} protocol"
    page = HtmlPage(
        title=plan_title(plan),
        subtitle=f"The {plan.layout} layout{protocol}, in {plan.precision}",
        findings=_split_findings(plan),
        figures=[
            ("Cost", f"{plan.cost:,}"),
            ("Lower bound", f"{plan.lower_bound:,}"),
            ("Most flash", format_bytes(max(node.flash_bytes for node in nodes))),
            ("Most RAM", format_bytes(max(node.ram_bytes for node in nodes))),
        ],
        sections=[
            Section("One inference", drawings),
            Section("Each node", [Listing(title="", columns=columns)]),
            *([Section("Each layer", [_cuts(plan)])] if plan.cuts else []),
        ],
    )
    write_page(Path(out), page)


def write_tradeoff(file: Path, points: Sequence[TradeoffPoint]) -> None:
    """Write a page with communication against memory, and each against the number of nodes."""
    layouts = _grouped(points, lambda point: point.layout)
    best = layouts["best"]
    layouts = {"best": best, **layouts}

    def lines(x: str, y: str) -> list[Series]:
        return [
            Series(name, [getattr(p, x) for p in own], [getattr(p, y) for p in own])
            for name, own in layouts.items()
        ]

    counts = ", ".join(str(point.nodes) for point in best)
    charts = [
        Chart(
            title="Communication against memory",
            caption=f"From right to left, the dots are {counts} nodes.",
            x_label="Weights and neurons on the fullest node",
            y_label=_COMMUNICATION,
            lines=lines("memory", "communication"),
            is_log_x=True,
        ),
        *(
            Chart(
                title=title,
                x_label="Nodes",
                y_label=label,
                lines=lines("nodes", figure),
            )
            for title, label, figure in (
                ("Communication", _COMMUNICATION, "communication"),
                ("Flash", "Bytes on the fullest node", "flash_bytes"),
                ("RAM", "Bytes on the fullest node", "ram_bytes"),
                ("The load on the sink", "Values received", "sink_rx"),
            )
        ),
    ]
    findings = [
        f"On {format_count(point.nodes, 'node')}, the worst sends and receives "
        f"{point.communication:,} values and the fullest keeps {point.memory:,}."
        for point in dict.fromkeys([best[0], best[-1]])
    ]
    _write(file, "Communication and memory, for one inference", findings, charts)


def write_figures(file: Path, figures: SplitFigures) -> None:
    """Write a page with Figs. 3 to 5 of the paper."""
    costs = _grouped(sorted(figures.visited, key=lambda pair: pair[1]), lambda pair: pair[1])
    degrees = [[degree for degree, _ in visits] for visits in costs.values()]
    charts = [
        _regular("Fig. 3. Communication cost per node", figures, lambda cost: cost.rx + cost.tx),
        _regular("Fig. 4. Memory usage per node", figures, lambda cost: cost.memory),
        Chart(
            title="Fig. 5. Search results for N = 5, P = 4 and L = 2",
            caption=f"{len(figures.visited)} solutions of the swap search from random starts. "
            "For each cost, the least, the mean and the greatest degree among those that have it.",
            x_label="Degree of horizontal decomposition",
            y_label="Cost",
            lines=[
                Series("mean", [statistics.fmean(each) for each in degrees], list(costs)),
                Series("least", [min(each) for each in degrees], list(costs), is_dashed=True),
                Series("greatest", [max(each) for each in degrees], list(costs), is_dashed=True),
            ],
        ),
    ]
    findings = [
        "After Holenderski, Lukkien and Tham, Trade-offs in the Distribution of Neural Networks in "
        "a Wireless Sensor Network.",
        "Figs. 3 and 4 use the formulas of its Section IV as printed. They leave out the inputs, "
        "so Umbel plans with those of Section V.",
    ]
    _write(file, "The paper's figures, redrawn", findings, charts)


def write_semantic(file: Path, result: SemanticSplit) -> None:
    """Write a page with the accuracy (or, without classes, the deviation) against values sent."""
    figure = "deviation" if result.whole.accuracy is None else "accuracy"
    factor, label = (
        (100, "Accuracy, %") if figure == "accuracy" else (1, "Deviation of the outputs")
    )
    points = sorted((*result.points, result.whole), key=lambda p: (p.values_sent, p.weights))
    lines = [
        Series(
            method,
            [p.values_sent for p in own],
            [factor * getattr(p, figure) for p in own],
            marked=0 if method == "whole" else None,
        )
        for method, own in _grouped(points, lambda point: point.method).items()
    ]
    chart = Chart(
        title=f"On {result.held_out:,} held-out examples",
        x_label="Values that the sensors send for one inference",
        y_label=label,
        lines=lines,
    )
    _write(file, f"Values sent against {figure}", _semantic_findings(result), [chart])


def _write(file: Path, title: str, findings: Sequence[str], charts: Sequence[Chart]) -> None:
    words = [Finding(text) for text in findings]
    write_page(file, HtmlPage(title=title, findings=words, sections=sections_of(charts)))


def _weights(plan: SplitPlan) -> dict[str, list[int]]:
    """Count each node's weights: by layer, or for the many layers of a graph, by kind of layer."""
    numbers = range(len(plan.nodes))
    groups = {
        f"layer {number}": [int((matrix == node).sum()) for node in numbers]
        for number, matrix in enumerate(plan.assignment, 1)
    }
    for cut in (cut for cut in plan.cuts if any(cut.weights)):
        for node, weights in zip(cut.nodes, cut.weights, strict=True):
            groups.setdefault(cut.kind, [0 for _ in numbers])[node] += weights
    return groups


def _cuts(plan: SplitPlan) -> Listing:
    def shares(cut: LayerCut) -> str:
        names = [plan.nodes[node].name for node in cut.nodes]
        return names[0] if cut.by == "layer" else ", ".join(map("{}: {}".format, names, cut.sizes))

    cuts = plan.cuts
    columns = [
        Column("Layer", "count", list(range(1, len(cuts) + 1))),
        Column("Kind", "text", [cut.kind.replace("_", " ") for cut in cuts]),
        Column("Output", "text", [" x ".join(map(str, cut.shape)) for cut in cuts]),
        Column("Cut by", "text", [cut.by for cut in cuts]),
        Column("Nodes", "text", list(map(shares, cuts))),
    ]
    return Listing(title="", columns=columns)


def _split_findings(plan: SplitPlan) -> list[Finding]:
    busiest = max(plan.nodes, key=lambda node: node.rx + node.tx)
    mean = statistics.fmean(node.rx + node.tx for node in plan.nodes)
    findings = [
        *cost_sentences(plan),
        f"The busiest node is {busiest.name}: it receives {busiest.rx:,} values and sends "
        f"{busiest.tx:,}. A node's mean is {mean:,.1f} in all.",
    ]
    for label, key in (("flash", "flash"), ("RAM", "ram")):
        uses = [
            (getattr(n, f"{key}_bytes"), getattr(n, f"{key}_limit_bytes"), n) for n in plan.nodes
        ]
        if limited := [use for use in uses if use[1]]:
            used, limit, node = max(limited, key=lambda use: use[0] / use[1])
            findings.append(
                f"In {label}, {node.name} is the fullest: {format_bytes(used)} of "
                f"{format_bytes(limit)} ({used / limit:.0%})."
            )
    return [
        *map(Finding, findings),
        *(Finding(f"Note: {r}", is_warning=True) for r in plan.remarks),
    ]


def _semantic_findings(result: SemanticSplit) -> list[str]:
    def outcome(point: SemanticPoint) -> str:
        sent = f"{format_count(point.values_sent, 'value')} sent"
        if point.accuracy is None:
            return f"a deviation of {point.deviation:.3g} with {sent}"
        return f"an accuracy of {point.accuracy:.1%} with {sent}"

    def quality(point: SemanticPoint) -> float:
        return -point.deviation if point.accuracy is None else point.accuracy

    findings = [f"The whole network has {outcome(result.whole)}."]
    if points := result.points:
        best = max(points, key=lambda point: (quality(point), -point.values_sent))
        leanest = min(points, key=lambda point: (point.values_sent, -quality(point)))
        findings.append(f"The best split, by {best.method}, has {outcome(best)}.")
        if leanest is not best:
            findings.append(
                f"The one that sends least, by {leanest.method}, has {outcome(leanest)}."
            )
    return findings


def _regular(title: str, figures: SplitFigures, cost_of: Callable[[RegularCost], float]) -> Chart:
    lines = [
        Series(
            f"l = {depth}{suffix}",
            [c.lower for c in own],
            list(map(cost_of, own)),
            is_dashed=bool(suffix),
        )
        for costs, suffix in ((figures.smooth, ""), (figures.printed, ", with ceilings"))
        for depth, own in _grouped(costs, lambda cost: cost.depth).items()
    ]
    last = figures.smooth[-1]
    return Chart(
        title=title,
        caption=f"N = {last.lower} and L = {last.depth}. The paper draws the solid lines.",
        x_label="d, the lower neurons of a layer on one node",
        y_label="Values",
        lines=lines,
    )


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
