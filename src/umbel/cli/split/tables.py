"""Prints the results of `umbel split` as JSON or as tables. Rich is imported late."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

import umbel
from umbel.cli.text import print_json
from umbel.splitting.plan.wording import cost_sentences, plan_title
from umbel.units import format_count, format_some

if TYPE_CHECKING:
    from rich.table import Table

    _Output = tuple[str, *tuple[Table | str, ...]]
    """A headline, and the tables and texts below it."""

_Result = TypeVar("_Result")

_MAX_NODE_ROWS = 16


def show_result(
    result: _Result,
    describe: Callable[[_Result], _Output],
    *,
    as_json: bool,
    json_object: object = None,
) -> None:
    """Print what `describe` makes of a result, or as JSON the result or its `json_object`."""
    if as_json:
        print_json(json_object or result)
    else:
        from umbel.cli.layout import show

        show(*describe(result))


def describe_plan(plan: umbel.SplitPlan) -> _Output:
    """List each node (or the busiest, if there are many), and give the plan's cost."""
    shown = _busiest(plan)
    rows = [
        [
            node.name,
            node.weights,
            node.memory,
            node.rx,
            node.tx,
            f"{node.rx_packets:,} / {node.tx_packets:,}",
            f"{node.rx_bytes:,} / {node.tx_bytes:,}",
            *_memory(node),
        ]
        for node in (*shown, plan.sink)
    ]
    if more := len(plan.nodes) - len(shown):
        rows.insert(-1, [f"({more} more)"])
    headings = ["Weights", "Memory", "Rx", "Tx", "Packets in / out", "Bytes in / out"]
    table = _table(["One inference", *headings, "Flash, B", "RAM, B"], rows)
    title, costs = f"{plan_title(plan)}: {plan.layout} layout", "\n".join(cost_sentences(plan))
    if not plan.cuts:
        return f"{title}, {plan.protocol} protocol, {plan.precision}", table, costs
    layers = _table(["Layers", "Output", "Cut by", "Nodes"], _cut_rows(plan))
    return f"{title}, {plan.precision}", layers, table, costs


def describe_tradeoff(points: Sequence[umbel.TradeoffPoint]) -> _Output:
    """List the worst node's figures for each number of nodes."""
    plain = list(dict.fromkeys(point.layout for point in points if point.layout != "best"))
    traffic = {(point.nodes, point.layout): point.communication for point in points}
    rows = [
        [p.nodes, p.memory, p.flash_bytes, p.ram_bytes, p.sink_rx, p.communication]
        + [traffic[p.nodes, layout] for layout in plain]
        for p in points
        if p.layout == "best"
    ]
    headings = ["Nodes", "Memory", "Flash, B", "RAM, B", "Sink Rx", "Rx + Tx"]
    return (
        "The worst node in the best layout, and its Rx + Tx in the plain ones",
        _table([*headings, *map(str.capitalize, plain)], rows),
    )


def describe_regular(figures: umbel.SplitFigures) -> _Output:
    """List the costs of regular layouts, by Section IV of the paper."""
    rows = [
        [
            c.depth,
            c.lower,
            c.upper,
            c.rx,
            c.tx,
            c.rx + c.tx,
            c.memory,
            f"{smooth.rx + smooth.tx:.1f}",
            f"{smooth.memory:.1f}",
        ]
        for c, smooth in zip(figures.printed, figures.smooth, strict=True)
    ]
    return (
        "Section IV as printed; Figs. 3 and 4 drop its ceilings",
        _table(["l", "d", "u", "Rx", "Tx", "Rx + Tx", "Memory", "Fig. 3", "Fig. 4"], rows),
    )


def describe_semantic(result: umbel.SemanticSplit) -> _Output:
    """List the values sent and the accuracy of each method and setting."""
    rows = [
        [p.method, p.values_sent, p.weights, _share(p.accuracy), f"{p.deviation:.3g}"]
        for p in (result.whole, *result.points)
    ]
    return (
        f"On {format_count(result.held_out, 'held-out example')}",
        _table(["Method", "Values sent", "Weights", "Accuracy", "Deviation"], rows),
    )


def describe_run(run: umbel.SplitRun) -> _Output:
    """List what each mote counted, beside what the plan predicts."""
    headings = ["Mote", "Rx", "Predicted", "Tx", "Predicted"]
    title = f"{format_count(len(run.outputs), 'example')} on {format_count(len(run.motes), 'mote')}"
    if run.losses:
        headings += ["Backward Rx", "Backward Tx"]
        title += f", after {format_count(len(run.losses), 'epoch')}"
    rows = [
        [mote.name, mote.rx, node.rx * run.passes, mote.tx, node.tx * run.passes]
        + ([mote.backward_rx, mote.backward_tx] if run.losses else [])
        + [mote.packets, mote.resent_packets, mote.control_packets]
        for mote, node in zip((*run.motes, run.sink), (*run.plan.nodes, run.plan.sink), strict=True)
    ]
    accuracy = "" if run.accuracy is None else f" Accuracy: {run.accuracy:.1%}."
    return (
        title,
        _table([*headings, "Packets", "Sent again", "Control"], rows),
        f"The outputs are within {run.largest_error:.2g} of the whole network's.{accuracy}",
    )


def describe_alarms(alarms: Sequence[umbel.FireAlarm]) -> _Output:
    """List the fire alarm's runs with one brain and with two, side by side."""
    names = [alarm.layout.capitalize() for alarm in alarms]
    packets = [[phase, *(a.packets[phase] for a in alarms)] for phase in alarms[0].packets]
    scenes = [
        [sounds[0][0], *("alarm" if sound else "quiet" for _, sound in sounds)]
        for sounds in zip(*(alarm.alarms for alarm in alarms), strict=True)
    ]
    losses = alarms[-1].losses
    return (
        "The fire alarm: two sensors, one brain or two, and an actuator",
        _table(["Packets", *names], packets),
        f"In {len(losses)} iterations the loss fell from {losses[0]:.2g} to {losses[-1]:.2g}.",
        _table(["Scene", *names], scenes),
    )


def describe_firmware(firmware: umbel.Firmware) -> _Output:
    """List which file is for which node, and the memory that each needs."""
    plan = firmware.plan
    is_library, folder = "library.json" in firmware.files, shlex.quote(str(firmware.folder))
    file = "examples/{}" if is_library else "{}.c"
    rows = [
        [file.format(f"node_{n}"), each.name, *_memory(each)] for n, each in enumerate(plan.nodes)
    ]
    rows.append([file.format("sink"), plan.sink.name, *_memory(plan.sink)])
    advice = f"Try it with: make -C {folder} host"
    if is_library:
        advice = f"Copy {folder} to Arduino's libraries folder, or to a PlatformIO project's lib."
    lines = []
    if firmware.largest_error is not None:
        lines.append(f"On those inputs, scores are within {firmware.largest_error:.3g} of float's.")
    if firmware.agreement is not None:
        lines.append(f"The best output is the same for {firmware.agreement:.1%} of them.")
    return (
        f"Wrote {plan.precision} firmware to {firmware.folder}",
        _table(["File", "Node", "Flash, B", "RAM, B"], rows),
        "\n".join([*lines, advice]),
    )


def _cut_rows(plan: umbel.SplitPlan) -> Iterator[list[str]]:
    """Yield a row for each run of layers that are cut along the same axis, on the same nodes."""
    for (by, nodes), run in groupby(
        enumerate(plan.cuts, 1), lambda each: (each[1].by, each[1].nodes)
    ):
        (first, _), (last, cut) = (layers := list(run))[0], layers[-1]
        numbers = f"{first}-{last}" if first < last else f"{first} ({cut.kind.replace('_', ' ')})"
        names = format_some([plan.nodes[node].name for node in nodes], _MAX_NODE_ROWS // 2)
        yield [numbers, " x ".join(map(str, cut.shape)), by, names]


def _busiest(plan: umbel.SplitPlan) -> Sequence[umbel.NodeCost]:
    working = [node for node in plan.nodes if node.memory or not plan.cuts]
    if len(working) <= _MAX_NODE_ROWS:
        return working
    by_cost = sorted(plan.nodes, key=lambda n: -(n.rx + n.tx + plan.memory_weight * n.memory))
    return by_cost[: _MAX_NODE_ROWS // 2]


def _memory(node: umbel.NodeCost) -> list[str]:
    uses = (node.flash_bytes, node.flash_limit_bytes), (node.ram_bytes, node.ram_limit_bytes)
    return [f"{used:,}" + (f" of {limit:,}" if limit else "") for used, limit in uses]


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    from umbel.cli.layout import add_row, new_table

    table = new_table(*headings)
    for row in rows:
        add_row(table, *(cell if isinstance(cell, str) else f"{cell:,}" for cell in row))
    return table
