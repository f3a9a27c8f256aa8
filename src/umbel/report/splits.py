"""Pages for `umbel split`."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from umbel.report.charts import Chart, Line, write_page
from umbel.splitting.results import RegularCost, SemanticSplit, SplitFigures, TradeoffPoint

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

_COMMUNICATION = "Values received and sent by the worst node"


def write_tradeoff(file: Path, points: Sequence[TradeoffPoint]) -> None:
    """Communication against memory, and each against the number of nodes."""
    layouts = _grouped(points, lambda point: point.layout)
    best = layouts["best"]
    layouts = {"best": best, **layouts}

    def lines(x: str, y: str) -> list[Line]:
        return [
            Line(name, [getattr(p, x) for p in own], [getattr(p, y) for p in own])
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
        f"On {point.nodes} {'node' if point.nodes == 1 else 'nodes'}, the worst sends and receives "
        f"{point.communication:,} values and the fullest keeps {point.memory:,}."
        for point in dict.fromkeys([best[0], best[-1]])
    ]
    write_page(file, "Communication and memory, for one inference", findings, charts)


def write_figures(file: Path, figures: SplitFigures) -> None:
    """Figs. 3 to 5 of the paper."""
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
                Line("mean", [statistics.fmean(each) for each in degrees], list(costs)),
                Line("least", [min(each) for each in degrees], list(costs), is_dashed=True),
                Line("greatest", [max(each) for each in degrees], list(costs), is_dashed=True),
            ],
        ),
    ]
    findings = [
        "After Holenderski, Lukkien and Tham, Trade-offs in the Distribution of Neural Networks in "
        "a Wireless Sensor Network.",
        "Figs. 3 and 4 use the formulas of its Section IV as printed. They leave out the inputs, "
        "so Umbel plans with those of Section V.",
    ]
    write_page(file, "The paper's figures, redrawn", findings, charts)


def write_semantic(file: Path, result: SemanticSplit) -> None:
    """Values sent against accuracy, or for a regression against the deviation."""
    figure = "deviation" if result.whole.accuracy is None else "accuracy"
    factor, label = (
        (100, "Accuracy, %") if figure == "accuracy" else (1, "Deviation of the outputs")
    )
    points = sorted((*result.points, result.whole), key=lambda p: (p.values_sent, p.weights))
    lines = [
        Line(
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
    write_page(file, f"Values sent against {figure}", [], [chart])


def _regular(title: str, figures: SplitFigures, cost_of: Callable[[RegularCost], float]) -> Chart:
    lines = [
        Line(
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
