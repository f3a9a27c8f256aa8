"""The subcommands of `umbel split` that work on examples: semantic, run, export and demo."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import umbel
from umbel.cli.flags import with_keywords_of
from umbel.cli.options import Json, Plot
from umbel.cli.split import options, tables
from umbel.cli.split.options import check_outputs, data_file, parse_numbers, parse_sensors
from umbel.cli.split.tables import show_result
from umbel.cli.text import note, wrote
from umbel.errors import InputError


@with_keywords_of(data_file)
def semantic_command(
    model: Annotated[Path, Argument(hidden=True)],
    data: Annotated[
        Path, Option(metavar="FILE", help="Examples, as a table or in LIBSVM's format.")
    ],
    sensors: options.Sensors,
    classes: options.Classes = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="prune, collapse, low-rank or distil.  [default: all]"),
    ] = None,
    values: Annotated[
        str | None,
        Option(metavar="COUNTS", help="What all sensors may send.  [default: 1, 2 and 4 each]"),
    ] = None,
    sparsity: Annotated[
        str, Option(metavar="SHARES", help="The weights to prune.")
    ] = "50%,75%,90%",
    test: Annotated[Path | None, Option(metavar="FILE", help="Examples to judge on.")] = None,
    held_out: Annotated[
        str, Option(metavar="SHARE", help="Without --test, the part of the data to judge on.")
    ] = "25%",
    width: Annotated[int, Option(metavar="N", help="Hidden neurons of a distilled sensor.")] = 16,
    steps: Annotated[int, Option(metavar="N", help="Batches to distil on.")] = 6000,
    seed: options.Seed = 0,
    *,
    out: Annotated[
        Path | None, Option(metavar="PLAN.json", help="Save the plan of one method and setting.")
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Change a network so that its sensors send less, and show the accuracy.

    MODEL is a trained network in ONNX, or a plan.

    \b
    Example:
      umbel split semantic digits.onnx --data digits.csv --sensors 2x2
      umbel split semantic digits.onnx --data digits.csv --sensors 2x2 \\
          --method distil --values 8 --out plan.json
    """
    check_outputs(out=out, plot=plot)
    setting = {"prune": sparsity, "collapse": ""}.get(method or "", values)
    if out and (method is None or setting is None or "," in setting):
        raise InputError("--out saves one plan; give --method, and one of --values or --sparsity")
    result = umbel.semantic_split(
        model,
        data_file(data, **reading),
        sensors=parse_sensors(sensors or []),
        classes=None if classes is None else classes.split(","),
        method=method,
        values=None if values is None else parse_numbers(values, int, "--values", "4,8,16"),
        sparsity=sparsity.split(","),
        test=data_file(test, **reading) if test else None,
        held_out=held_out,
        width=width,
        steps=steps,
        seed=seed,
    )
    note(*result.remarks)
    show_result(result, tables.describe_semantic, as_json=as_json)
    if out:
        result.points[0].plan.save(out)
        wrote(out)
    if plot:
        from umbel.report import splits

        splits.write_semantic(plot, result)
        wrote(plot)


@with_keywords_of(data_file)
def run_command(
    plan: options.PlanFile,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Examples: a table, LIBSVM or .npy.  [default: random inputs]"),
    ] = None,
    classes: options.Classes = None,
    examples: Annotated[int | None, Option(metavar="N", help="Use only the first N.")] = None,
    epochs: Annotated[int, Option(metavar="N", help="Train on the motes first.")] = 0,
    rate: Annotated[float, Option(metavar="R", help="The learning rate.")] = 0.01,
    radio: options.Radio = "udp",
    loss: options.Loss = "0",
    seed: options.Seed = 0,
    *,
    out: Annotated[
        Path | None, Option(metavar="PLAN.json", help="Save the plan with the trained weights.")
    ] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Run a plan on motes that exchange real packets, and count them.

    \b
    Example:
      umbel split run plan.json --loss 10%
      umbel split run plan.json --data digits.csv --epochs 1 --out trained.json
    """
    check_outputs(out=out)
    result = umbel.run_split(
        plan,
        data_file(data, **reading),
        classes=None if classes is None else classes.split(","),
        examples=examples,
        epochs=epochs,
        rate=rate,
        radio=radio,
        loss=loss,
        seed=seed,
        on_epoch=lambda epoch, mean: print(f"Epoch {epoch}: loss {mean:.4g}", file=sys.stderr),
    )
    if out:
        result.plan.save(out)
    note(*result.remarks)
    show_result(result, tables.describe_run, as_json=as_json)
    if out:
        wrote(out)


@with_keywords_of(data_file)
def export_command(
    plan: options.PlanFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")] = Path("firmware"),
    precision: options.OtherPrecision = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="For int8: typical inputs.")] = None,
    input_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="For int8, in place of --data.")
    ] = None,
    library: Annotated[
        bool, Option("--library", help="Write a library for Arduino and PlatformIO.")
    ] = False,
    *,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write C99 for each node of a plan.

    \b
    Example:
      umbel split export plan.json --precision int8 --data digits.csv --out firmware
      make -C firmware host avr cortex-m4
      umbel split export plan.json --library --out UmbelSplit
    """
    bounds = None
    if input_range is not None:
        bounds = parse_numbers(input_range, float, "--input-range", "0,1")
    firmware = umbel.export_split(
        plan,
        out,
        precision=precision,
        data=data_file(data, **reading),
        input_range=bounds,
        library=library,
    )
    note(*firmware.remarks)
    show_result(firmware, tables.describe_firmware, as_json=as_json)


def demo_command(
    radio: options.Radio = "udp", loss: options.Loss = "0", as_json: Json = False
) -> None:
    """Run the paper's fire alarm, with one brain and with two.

    Two light sensors, the brains and an actuator discover each other, gather data, train, and
    then watch for a fire.

    \b
    Example:
      umbel split demo
    """
    alarms = umbel.split_demo(radio=radio, loss=loss)
    by_layout = {alarm.layout: alarm for alarm in alarms}
    show_result(alarms, tables.describe_alarms, as_json=as_json, json_object=by_layout)
