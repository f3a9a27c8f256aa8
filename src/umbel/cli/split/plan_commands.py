"""The subcommands of `umbel split` that make or cost plans: plan, cost, tradeoff and figures."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli.options import Json, Plot
from umbel.cli.plan.options import given
from umbel.cli.split import options, tables
from umbel.cli.split.options import check_outputs, model_or_sizes, parse_numbers, parse_sensors
from umbel.cli.split.tables import show_result
from umbel.cli.text import note, wrote
from umbel.splitting.packets import MICA2_PACKET_BYTES


def plan_command(
    model: options.Model = None,
    layers: options.Layers = None,
    nodes: Annotated[
        int | None, Option(metavar="P", help="How many nodes.  [default: all of the fleet]")
    ] = None,
    fleet: Annotated[
        Path | None,
        Option(metavar="FILE", help="A fleet file or preset, for memory, speed and radio."),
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
            metavar="NAME",
            help="best, centralised, horizontal, vertical, rows, tiling, columns or swap.",
        ),
    ] = "best",
    objective: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Minimise values, bytes, time or energy.  [default: bytes in int8, else values]",
        ),
    ] = None,
    protocol: options.Protocol = "direct",
    memory_weight: options.MemoryWeight = 0,
    imbalance: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="How far above an even share a node may go.  [default: 0.03, if dense]",
        ),
    ] = None,
    precision: options.Precision = None,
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
    """Decide what each node holds and computes, and show what that costs.

    MODEL is a TFLite file, an ONNX file or an earlier plan.

    \b
    Example:
      umbel split plan --layers 64,32,10 --nodes 4
      umbel split plan model.tflite --nodes 4 --ram 32kB --flash 128kB --out plan.json
      umbel split plan model.onnx --fleet motes --fewest --precision int8 --out plan.json
    """
    flags = given(locals(), "model", "layers", "sensors", "out", "plot", "as_json")
    check_outputs(out=out, plot=plot)
    plan = umbel.plan_split(
        model_or_sizes(model, layers), sensors=parse_sensors(sensors) if sensors else None, **flags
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
    flags = given(locals(), "file", "plot", "as_json")
    check_outputs(plot=plot)
    _show_plan(umbel.cost_split(file, **flags), plot, as_json=as_json)


def tradeoff_command(
    model: options.Model = None,
    layers: options.Layers = None,
    nodes: Annotated[
        str, Option(metavar="COUNTS", help="The numbers of nodes to try.")
    ] = "1,2,4,8,16,32,64",
    protocol: options.Protocol = "direct",
    memory_weight: options.MemoryWeight = 0,
    precision: options.Precision = None,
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
    flags = given(locals(), "model", "layers", "nodes", "plot", "as_json")
    check_outputs(plot=plot)
    points = umbel.split_tradeoff(
        model_or_sizes(model, layers), nodes=parse_numbers(nodes, int, "--nodes", "2,4,8"), **flags
    )
    show_result(points, tables.describe_tradeoff, as_json=as_json, json_object={"points": points})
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
    check_outputs(plot=plot)
    figures = umbel.split_figures(width=width, depth=depth, nodes=nodes, seed=seed)
    show_result(figures, tables.describe_regular, as_json=as_json)
    if plot:
        from umbel.report import splits

        splits.write_figures(plot, figures)
        wrote(plot)


def _show_plan(plan: "umbel.SplitPlan", plot: Path | None, *, as_json: bool) -> None:
    note(*plan.remarks)
    show_result(plan, tables.describe_plan, as_json=as_json)
    if plot:
        umbel.draw_split(plan, plot)
        wrote(plot)
