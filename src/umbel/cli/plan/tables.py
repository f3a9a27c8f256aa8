"""Prints plans and trained models in the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from umbel.cli.layout import add_row, new_table, say, wide_console
from umbel.planning import findings
from umbel.planning.results import PHASES, AppPlan, Cohort, Plan, Share, Sweep, Timing, Training
from umbel.units import format_count, format_hertz, format_seconds

_BAR = 30
_ALL_ROWS_UP_TO = 16
_MAX_LISTED = 20
_MAX_CLASSES_LISTED = 10


def print_plan(plan: Plan | Sweep | AppPlan) -> None:
    """Print the advice, and the curve behind it."""
    console = wide_console()
    if isinstance(plan, Sweep):
        console.print(_sweep_table(plan))
        if not plan.plans[0].evidence:
            say(console, "\nThe rounds are the paper's worst case; --data FILE measures them.")
        return
    if isinstance(plan, AppPlan):
        say(console, findings.app_headline(plan), "bold")
        tables, words = [], findings.app_findings(plan)
    else:
        say(console, findings.describe_scenario(plan.scenario, plan.shares), "dim")
        say(console, f"\n{findings.headline(plan)}", "bold")
        tables, words = [_phase_table(plan.best)], findings.findings(plan)
        tables += [_share_table(plan.shares)] if plan.shares else []
    for table in (
        *tables,
        _curve_table(plan, "#" if console.options.ascii_only else "\N{FULL BLOCK}"),
    ):
        console.print()
        console.print(table)
    say(console, "\n" + "\n".join(words))
    if isinstance(plan, AppPlan) and (command := findings.advised_command(plan)):
        advice = [*findings.speedup_findings(plan), "To simulate the quickest:", f"  {command}"]
        say(console, "\n" + "\n".join(advice))


def print_training(training: Training) -> None:
    """Print where the training stopped, the weights, and the time on a radio channel."""
    console, wireless = wide_console(), training.wireless
    say(
        console,
        f"{'Trained' if training.is_converged else 'Stopped'} after "
        f"{format_count(training.rounds, 'round')} on {format_count(wireless.devices, 'device')}: "
        f"{training.loss} objective {training.objective:.10g}, duality gap {training.gap:.2g}",
        "bold",
    )
    for line in _quality(training):
        say(console, line)
    console.print()
    console.print(_weight_table(training))
    say(
        console,
        f"\nIt took {format_seconds(training.wall_seconds)} here, "
        f"and would take {format_seconds(wireless.seconds)} by radio",
    )
    say(console, f"{findings.describe_scenario(training.scenario)}\n", "dim")
    console.print(_phase_table(wireless))


def _quality(training: Training) -> Iterator[str]:
    """Yield what the scores mean, and how well they predict."""
    if training.accuracy is not None:
        meaning = f"The highest of {len(training.classes):,} scores names the class"
        if training.positive is not None:
            meaning = f'A score above 0 means "{training.positive}"'
        yield f"{meaning}. That is right for {training.accuracy:.1%} of the training examples."
    if not (test := training.held_out):
        return
    if test.accuracy is not None:
        yield (
            f"On {test.rows:,} held-out rows, the accuracy is {test.accuracy:.1%}. "
            f"Always giving the commonest class has {test.baseline_accuracy:.1%}."
        )
    else:
        yield (
            f"On {test.rows:,} held-out rows, the error (RMSE) is {test.rmse:.4g}. "
            f"Always giving the mean has {test.baseline_rmse:.4g}."
        )


def _weight_table(training: Training) -> Table:
    """Tabulate the first weights, with a column for each of the first classes."""
    weights: Any = training.weights
    intercepts: Any = training.intercept
    headings = list(training.classes[:_MAX_CLASSES_LISTED])
    if len(training.classes) <= 2:
        headings, weights, intercepts = ["Weight"], [weights], [intercepts]
    table, count = new_table("Feature", *headings), len(weights[0])
    digits = 6 if len(headings) == 1 else 3
    for index in range(min(count, _MAX_LISTED)):
        number = str(index + (training.first_index or 0))
        cells = (f"{row[index]:.{digits}g}" for row in weights[: len(headings)])
        add_row(table, training.features[index] if training.features else number, *cells)
    if count > _MAX_LISTED:
        table.add_row(f"({count - _MAX_LISTED:,} more, with --json)", style="dim")
    if any(intercepts):
        add_row(table, "(intercept)", *(f"{x:.{digits}g}" for x in intercepts[: len(headings)]))
    if (more := len(weights) - len(headings)) > 0:
        table.add_row(f"({more:,} of the classes only with --json)", style="dim")
    return table


def _phase_table(timing: Timing) -> Table:
    table = new_table("Phase", "Time", "Share")
    for phase in PHASES:
        seconds = getattr(timing, f"{phase}_seconds")
        add_row(
            table,
            findings.PHASE_NAMES[phase],
            format_seconds(seconds),
            f"{seconds / (timing.seconds or 1):.0%}",
        )
    return table


def _share_table(shares: Sequence[Share]) -> Table:
    bands = ["Band for examples", "Band for updates"] if any(s.upload_hz for s in shares) else []
    table = new_table("Device", "Examples", *bands)
    for share in sorted(shares, key=lambda share: -share.examples)[:_MAX_LISTED]:
        hertz = (format_hertz(hz) for hz in (share.distribute_hz, share.upload_hz) if hz)
        add_row(table, share.name, f"{share.examples:,}", *hertz)
    if len(shares) > _MAX_LISTED:
        table.add_row(f"({len(shares) - _MAX_LISTED:,} more, with --json)", style="dim")
    return table


def _curve_table(plan: Plan | AppPlan, block: str) -> Table:
    """Tabulate the time at each count as a bar of `block`. A long curve is sampled."""
    curve: Sequence[Timing | Cohort] = plan.curve
    if len(curve) > _ALL_ROWS_UP_TO:
        places = {round(len(curve) ** (step / 10)) - 1 for step in range(11)}
        kept = {plan.best.devices, plan.near_best[0], plan.near_best[-1]}
        curve = [p for place, p in enumerate(curve) if place in places or p.devices in kept]
    full = min(max(point.seconds for point in curve), 3 * plan.best.seconds) or 1
    table = new_table("Devices" if isinstance(plan, Plan) else "Clients", "Rounds", "Time")
    table.add_column()
    for point in curve:
        bar = block * round(_BAR * min(point.seconds / full, 1))
        mark = " best" if point is plan.best else ">" if point.seconds > full else ""
        add_row(
            table, f"{point.devices:,}", _rounds(point), format_seconds(point.seconds), bar + mark
        )
    return table


def _sweep_table(sweep: Sweep) -> Table:
    fewest = ["Fewest in time"] if sweep.plans[0].deadline else []
    checked = ["Monte Carlo"] if sweep.plans[0].monte_carlo else []
    table = new_table(
        sweep.setting,
        "Devices",
        "Within 5%",
        "Rounds",
        "Time",
        "95% of runs",
        "Bottleneck",
        *fewest,
        *checked,
    )
    for value, plan in zip(sweep.values, sweep.plans, strict=True):
        best, near = plan.best, plan.near_best
        add_row(
            table,
            value,
            f"{best.devices:,}",
            f"{near[0]:,} to {near[-1]:,}",
            _rounds(best),
            format_seconds(best.seconds),
            format_seconds(plan.p95_seconds),
            plan.bottleneck,
            *([str(plan.deadline.devices or "none")] if plan.deadline else []),
            *([format_seconds(plan.monte_carlo.seconds)] if plan.monte_carlo else []),
        )
    return table


def _rounds(point: Timing | Cohort) -> str:
    return f"{point.rounds:,.0f}" if point.rounds >= 100 else f"{point.rounds:.3g}"
