"""`umbel plan`."""

import inspect
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import umbel
from umbel.cli.options import (
    Decimal,
    Drop,
    Header,
    Json,
    Label,
    Plot,
    RunConfig,
    SkipBrokenRows,
    UnitOption,
)
from umbel.cli.plan import options as shared
from umbel.cli.plan.options import Text, given, text_option
from umbel.cli.text import note, print_json, print_result, wrote
from umbel.errors import InputError
from umbel.planning.scenario import flag_of
from umbel.report.page import check_page
from umbel.units import format_count, format_seconds

_FOR_APPS = ("target", "clients", "repeats", "run_config", "select", "example_time")


def plan_command(
    scenario: Annotated[Path | None, Argument(metavar="[SCENARIO.toml]", hidden=True)] = None,
    channel: shared.Channel = None,
    coherence: shared.Coherence = None,
    examples: Annotated[Text, text_option("N", "How many there are.", "10000")] = None,
    example_size: shared.ExampleSize = None,
    update_size: shared.UpdateSize = None,
    model_size: shared.ModelSize = None,
    bandwidth: shared.Bandwidth = None,
    snr: shared.Snr = None,
    snr_up: shared.SnrUp = None,
    snr_down: shared.SnrDown = None,
    regularization: shared.Regularization = None,
    gamma: Annotated[
        Text,
        text_option("average|add|NUMBER", "The weight of an update.", "average; add with --data"),
    ] = None,
    local_accuracy: Annotated[Text, text_option("E", "A round has 1/E passes.", "0.01")] = None,
    gap: Annotated[
        Text, text_option("E", "The duality gap to reach.", "0.01; 1e-4 with --data")
    ] = None,
    compute_cost: shared.ComputeCost = None,
    max_devices: Annotated[
        Text, text_option("K", "The most to try.", "100, or more if the last is best")
    ] = None,
    deadline: Annotated[Text, text_option("TIME", "Find the fewest devices that meet it.")] = None,
    check: Annotated[bool | None, Option("--check", help="Repeat the best by Monte Carlo.")] = None,
    sweep: Annotated[
        list[str] | None, text_option("NAME=A,B,...", "Plan for each value of a setting.")
    ] = None,
    fleet: Annotated[Text, text_option("FILE", "Choose among a fleet's unequal devices.")] = None,
    unit: UnitOption = None,
    data: Annotated[Text, text_option("FILE", "Measure CoCoA's rounds on these examples.")] = None,
    pilot_rounds: Annotated[
        int | None, text_option("N", "The most that a pilot runs.", "about 10 s of them")
    ] = None,
    label: Label = None,
    drop: Drop = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_broken_rows: SkipBrokenRows = None,
    positive: shared.Positive = None,
    loss: shared.Loss = None,
    solver: shared.Solver = None,
    passes: shared.Passes = None,
    momentum: shared.Momentum = None,
    intercept: shared.Intercept = None,
    scale: shared.Scale = None,
    app: Annotated[
        Text, text_option("APP", "Plan a Flower app's clients a round, on --fleet.")
    ] = None,
    target: Annotated[Text, text_option("METRIC>=VALUE", "What the app is to reach.")] = None,
    clients: Annotated[int | None, text_option("N", "The app's nodes.", "the fleet's")] = None,
    repeats: Annotated[int | None, text_option("N", "The app's pilots at each count.", "3")] = None,
    run_config: RunConfig = None,
    select: Annotated[Text, text_option("POLICY", "As for umbel simulate.", "random")] = None,
    example_time: Annotated[Text, text_option("TIME", "As for umbel simulate.")] = None,
    seed: shared.Seed = None,
    plot: Plot = None,
    figures: Annotated[
        Path | None, text_option("FILE.html", "Redraw the paper's Figs. 2 to 5.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find how many devices train soonest.

    With no arguments, it plans the scenario of Song and Kountouris. A SCENARIO file has the flags
    from --channel to --max-devices as its keys.

    \b
    Example:
      umbel plan --snr 20dB --deadline 6min
      umbel plan --data examples.csv --compute-cost 1ms
      umbel plan --app my-app --fleet phones --target 'accuracy>=0.85'
    """
    flags = given(locals(), "plot", "figures", "as_json")
    if figures:
        _refuse_others([*flags, "plot"] if plot else list(flags), {"channel"}, "with --figures")
        umbel.draw_plan_figures(figures, **flags)
        print_result({"page": figures}, f"Wrote {figures}", as_json=as_json)
        return
    if plot:
        check_page(plot)
    result = _plan_app(flags) if app is not None else _plan_or_sweep(flags)
    plans = result.plans if isinstance(result, umbel.Sweep) else [result]
    note(*dict.fromkeys(remark for each in plans for remark in each.remarks))
    if as_json:
        print_json(result)
    else:
        from umbel.cli.plan.tables import print_plan

        print_plan(result)
    if plot:
        umbel.draw_plan(result, plot)
        wrote(plot)


def _plan_or_sweep(flags: dict[str, Any]) -> "umbel.Plan | umbel.Sweep":
    _refuse_others(list(flags), set(flags) - set(_FOR_APPS), "without --app")
    if "sweep" not in flags:
        return umbel.plan(**flags)
    sweep, *more = flags.pop("sweep")
    if more:
        raise InputError("--sweep is given twice; sweep one setting at a time")
    setting, _, values = sweep.partition("=")
    return umbel.sweep_plan(
        setting, [value for value in values.split(",") if value.strip()], **flags
    )


def _plan_app(flags: dict[str, Any]) -> "umbel.AppPlan":
    _refuse_others(list(flags), set(inspect.signature(umbel.plan_app).parameters), "with --app")
    for name, example in (("fleet", "phones"), ("target", "'accuracy>=0.9'")):
        if name not in flags:
            raise InputError(f"--app needs --{name}, as in --{name} {example}")
    return umbel.plan_app(**flags, on_pilot=_show_pilot)


def _show_pilot(pilot: "umbel.Pilot") -> None:
    flags = f" and {pilot.flags}" if pilot.flags else ""
    print(
        f"pilot with {format_count(pilot.devices, 'client')} a round{flags}: "
        f"{'reached' if pilot.is_finished else 'short of'} the target after "
        f"{format_count(pilot.rounds, 'round')}, {format_seconds(pilot.simulated_seconds or 0)}",
        file=sys.stderr,
    )


def _refuse_others(names: list[str], allowed: set[str], when: str) -> None:
    """Refuse the first of the given flags that is not `allowed` in this mode."""
    for name in (name for name in names if name not in allowed):
        raise InputError(
            f"{'a scenario file' if name == 'scenario' else flag_of(name)} has no use {when}"
        )
