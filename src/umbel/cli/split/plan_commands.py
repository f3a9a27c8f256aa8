"""The subcommands of `umbel split` that make or cost plans: plan, cost, tradeoff and figures."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli.options import Json, Plot
from umbel.cli.split import options
from umbel.cli.split.options import model_or_sizes, parse_numbers, parse_sensors
from umbel.cli.text import note, print_json, wrote
from umbel.files import check_new
from umbel.report.page import check_page
from umbel.splitting.packets import MICA2_PACKET_BYTES


def plan_command(
    model: options.Model = None,
    layers: options.Layers = None,
    nodes: Annotated[
        int | None, Option(metavar="P", help="How many nodes.  [default: all of the fleet]")
    ] = None,
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="A fleet file or preset, for flash and RAM.")
    ] = None,
    flash: Annotated[str | None, Option(metavar="SIZE", help="Every node's flash.")] = None,
    ram: Annotated[str | None, Option(metavar="SIZE", help="Every node's RAM.")] = None,
    fewest: Annotated[bool, Option("--fewest", help="Use as few nodes as will do.")] = False,
    sensors: options.Sensors = None,
    private_inputs: Annotated[
        bool, Option("--private-inputs", help="Keep each input's weights on its sensor.")
    ] = False,
    layout: Annotated[
        str,
        Option(
            metavar="NAME", help="best, tiling, centralised, horizontal, vertical, columns or swap."
        ),
    ] = "best",
    protocol: options.Protocol = "direct",
    memory_weight: options.MemoryWeight = 0,
    imbalance: Annotated[
        str | None,
        Option(metavar="SHARE", help="How far above an even share a node may go.  [default: 0.03]"),
    ] = None,
    precision: options.Precision = "float",
    packet_size: Annotated[
        str, Option(metavar="SIZE", help="The payload of a radio packet.")
    ] = str(MICA2_PACKET_BYTES),
    seconds: options.Seconds = "10",
    steps: Annotated[
        int | None, Option(metavar="N", help="Moves to try, in place of --seconds. Reproducible.")
    ] = None,
    seed: options.Seed = 0,
    out: Annotated[Path | None, Option(metavar="PLAN.json", help="Save the plan.")] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Decide which node holds each weight, and show what that costs.

    MODEL is a fully connected network in ONNX, or an earlier plan.

    \b
    Example:
      umbel split plan --layers 64,32,10 --nodes 4
      umbel split plan model.onnx --fleet motes --fewest --precision int8 --out plan.json
    """
    if out:
        check_new(out, "--out", ".json")
    if plot:
        check_page(plot)
    plan = umbel.plan_split(
        model_or_sizes(model, layers),
        nodes=nodes,
        fleet=fleet,
        flash=flash,
        ram=ram,
        fewest=fewest,
        sensors=parse_sensors(sensors) if sensors else None,
        private_inputs=private_inputs,
        layout=layout,
        protocol=protocol,
        memory_weight=memory_weight,
        imbalance=imbalance,
        precision=precision,
        packet_size=packet_size,
        seconds=seconds,
        steps=steps,
        seed=seed,
    )
    if out:
        plan.save(out)
    _show_plan(plan, plot, as_json=as_json)
    if out:
        wrote(out)


def cost_command(
    file: Annotated[Path, Argument(hidden=True)],
    nodes: Annotated[
        int | None, Option(metavar="P", help="For a bare assignment.  [default: those it names]")
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="direct|owner", help="Who adds up a neuron.")
    ] = None,
    memory_weight: Annotated[
        float | None, Option(metavar="K", help="The weight of memory.")
    ] = None,
    precision: options.OtherPrecision = None,
    packet_size: Annotated[str | None, Option(metavar="SIZE", help="A packet's payload.")] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show what a plan, or any assignment, costs each node.

    FILE is a plan, or JSON with an (outputs x inputs) matrix of node numbers for each layer.

    \b
    Example:
      umbel split cost plan.json --protocol owner
    """
    if plot:
        check_page(plot)
    plan = umbel.cost_split(
        file,
        nodes=nodes,
        protocol=protocol,
        memory_weight=memory_weight,
        precision=precision,
        packet_size=packet_size,
    )
    _show_plan(plan, plot, as_json=as_json)


def tradeoff_command(
    model: options.Model = None,
    layers: options.Layers = None,
    nodes: Annotated[
        str, Option(metavar="COUNTS", help="The numbers of nodes to try.")
    ] = "1,2,4,8,16,32,64",
    protocol: options.Protocol = "direct",
    memory_weight: options.MemoryWeight = 0,
    precision: options.Precision = "float",
    seconds: options.Seconds = "20",
    seed: options.Seed = 0,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show how communication trades against memory as nodes are added.

    \b
    Example:
      umbel split tradeoff --layers 64,32,10 --plot tradeoff.html
    """
    if plot:
        check_page(plot)
    points = umbel.split_tradeoff(
        model_or_sizes(model, layers),
        nodes=parse_numbers(nodes, int, "--nodes", "2,4,8"),
        protocol=protocol,
        memory_weight=memory_weight,
        precision=precision,
        seconds=seconds,
        seed=seed,
    )
    if as_json:
        print_json({"points": points})
    else:
        from umbel.cli.split.tables import print_tradeoff

        print_tradeoff(points)
    if plot:
        from umbel.report import splits

        splits.write_tradeoff(plot, points)
        wrote(plot)


def figures_command(
    width: Annotated[int, Option(metavar="N", help="Neurons in each layer.")] = 10,
    depth: Annotated[int, Option(metavar="L", help="Layers of weights.")] = 2,
    nodes: Annotated[int, Option(metavar="P", help="Nodes.")] = 10,
    seed: options.Seed = 0,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Redraw the paper's Figs. 3 to 5, and list its costs of regular layouts.

    N, L and P are for Figs. 3 and 4.

    \b
    Example:
      umbel split figures --plot paper.html
    """
    if plot:
        check_page(plot)
    figures = umbel.split_figures(width=width, depth=depth, nodes=nodes, seed=seed)
    if as_json:
        print_json(figures)
    else:
        from umbel.cli.split.tables import print_regular

        print_regular(figures)
    if plot:
        from umbel.report import splits

        splits.write_figures(plot, figures)
        wrote(plot)


def _show_plan(plan: "umbel.SplitPlan", plot: Path | None, *, as_json: bool) -> None:
    note(*plan.remarks)
    if as_json:
        print_json(plan)
    else:
        from umbel.cli.split.tables import print_plan

        print_plan(plan)
    if plot:
        umbel.draw_split(plan, plot)
        wrote(plot)
