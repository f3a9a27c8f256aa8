"""`umbel cocoa` and `umbel predict`."""

import csv
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli.options import Decimal, Drop, Header, Json, Label, SkipBrokenRows
from umbel.cli.plan import options as shared
from umbel.cli.plan.options import Text, given, text_option
from umbel.cli.text import note, print_json, printable, wrote
from umbel.errors import RunError
from umbel.units import format_count

_PROGRESS_SECONDS = 2.0


def cocoa_command(
    data: Annotated[Path, Argument(hidden=True)],
    label: Label = None,
    loss: shared.Loss = None,
    regularization: shared.Regularization = None,
    devices: Annotated[int | None, text_option("K", "How many share the examples.", "1")] = None,
    gap: Annotated[Text, text_option("E", "The duality gap to reach.", "1e-4")] = None,
    out: Annotated[Path | None, text_option("FILE.json", "Save it, for umbel predict.")] = None,
    holdout: Annotated[
        bool, Option("--holdout/--no-holdout", help="Measure it on held-out rows.")
    ] = True,
    intercept: shared.Intercept = None,
    scale: shared.Scale = None,
    positive: shared.Positive = None,
    drop: Drop = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_broken_rows: SkipBrokenRows = None,
    gamma: Annotated[
        Text, text_option("average|add|NUMBER", "The weight of an update.", "add")
    ] = None,
    solver: shared.Solver = None,
    passes: shared.Passes = None,
    momentum: shared.Momentum = None,
    max_rounds: Annotated[int | None, text_option("N", "Give up after these.", "100000")] = None,
    threads: Annotated[
        int | None, text_option("N", "It never changes the result.", "one a core")
    ] = None,
    seed: shared.Seed = None,
    scenario: Annotated[
        Path | None, text_option("FILE.toml", "Settings, as for umbel plan.")
    ] = None,
    channel: shared.Channel = None,
    coherence: shared.Coherence = None,
    bandwidth: shared.Bandwidth = None,
    snr: shared.Snr = None,
    snr_up: shared.SnrUp = None,
    snr_down: shared.SnrDown = None,
    compute_cost: shared.ComputeCost = None,
    example_size: shared.ExampleSize = None,
    update_size: shared.UpdateSize = None,
    model_size: shared.ModelSize = None,
    as_json: Json = False,
) -> None:
    """Train a linear model by CoCoA, and time it on a radio channel.

    It minimises mean loss + L/2 |w|^2. DATA is a LIBSVM file, or a table such as CSV.

    \b
    Example:
      umbel cocoa rooms.csv --label occupied --devices 8 --out model.json
    """
    flags = given(locals(), "as_json")
    shown = time.monotonic()

    def show_round(rounds: int, gap: float, objective: float) -> None:
        nonlocal shown
        if rounds and time.monotonic() > shown + _PROGRESS_SECONDS:
            print(f"round {rounds:,}: objective {objective:.8g}, gap {gap:.2g}", file=sys.stderr)
            shown = time.monotonic()

    training = umbel.train_cocoa(**flags, on_round=show_round, on_remark=note)
    if as_json:
        print_json(training)
    else:
        from umbel.cli.plan.tables import print_training

        print_training(training)
    if not training.is_converged:
        raise RunError(
            f"the gap is still {training.gap:.2g} after {format_count(training.rounds, 'round')}; "
            f"raise --max-rounds{', or leave out --no-scale' if scale is False else ''}"
            + (f". {out} was not written" if out else "")
        )
    if out:
        wrote(out)


def predict_command(
    model: Annotated[Path, Argument(hidden=True)],
    data: Annotated[Path, Argument(hidden=True)],
    decimal: Decimal = None,
    header: Header = None,
    skip_broken_rows: SkipBrokenRows = None,
    as_json: Json = False,
) -> None:
    """Apply a model from umbel cocoa --out to new rows, and print CSV.

    DATA needs the columns that MODEL uses. Each prediction comes with its row's line in DATA.

    \b
    Example:
      umbel predict model.json today.csv > predictions.csv
    """
    result = umbel.predict(**given(locals(), "as_json"))
    note(*result.remarks)
    if as_json:
        print_json(result)
        return
    columns: dict[str, Iterable[object]] = {
        "line": result.lines,
        "prediction": map(_spreadsheet_cell, result.predictions),
    }
    if result.probabilities:
        columns["probability"] = (f"{chance:.4f}" for chance in result.probabilities)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))


def _spreadsheet_cell(prediction: str | float) -> object:
    """Keep a class's name from acting as a formula. A class such as -1 stays a number."""
    from umbel.datasets.cells import is_number
    from umbel.report.runs.csv_export import csv_cell

    if isinstance(prediction, float) or is_number(prediction):
        return prediction
    return csv_cell(printable(prediction))
