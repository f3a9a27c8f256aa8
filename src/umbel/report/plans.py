"""Draws plans as HTML pages, and redraws the paper's figures."""

import os
from collections.abc import Sequence
from pathlib import Path

from umbel.planning import findings
from umbel.planning.api import sweep_plan
from umbel.planning.results import AppPlan, Cohort, Plan, Sweep, Timing
from umbel.report.charts import Chart, Series, sections_of
from umbel.report.page import check_page, write_page
from umbel.report.parts import Column, Finding, HtmlPage, Listing, Section, StaticTable
from umbel.units import format_seconds

_DEVICES, _SECONDS = "Devices", "Completion time, s"
_FIGURES: dict[str, tuple[str, Sequence[object]]] = {
    "Fig. 3: completion time at several SNRs": ("snr", ["0dB", "10dB", "20dB", "30dB"]),
    "Fig. 4: completion time at several bandwidths": ("bandwidth", ["1MHz", "10MHz", "100MHz"]),
    "Fig. 5: completion time at several local accuracies": ("local_accuracy", [0.1, 0.01, 0.001]),
}


def draw_plan(plan: Plan | Sweep | AppPlan, out: str | os.PathLike[str]) -> None:
    """Write a new HTML page with the curves of a plan, or of a sweep."""
    if isinstance(plan, Sweep):
        page = _sweep_page(plan)
    else:
        page = _app_page(plan) if isinstance(plan, AppPlan) else _plan_page(plan)
    write_page(Path(out), page)


def draw_plan_figures(out: str | os.PathLike[str], channel: str = "jensen") -> None:
    """Redraw Figs. 2 to 5 of Song and Kountouris on a new page. Their channel is "jensen"."""
    check_page(Path(out), "--figures")
    gaps = sweep_plan("gap", [0.1, 0.01, 0.001], channel=channel)
    lines = [
        Series(f"gap {gap}", [t.devices for t in plan.curve], [t.rounds for t in plan.curve])
        for gap, plan in zip(gaps.values, gaps.plans, strict=True)
    ]
    charts = [
        Chart(
            title="Fig. 2: rounds to reach a gap", x_label=_DEVICES, y_label="Rounds", lines=lines
        )
    ]
    for title, (setting, values) in _FIGURES.items():
        charts.append(_sweep_chart(title, sweep_plan(setting, values, channel=channel)))
    words = [
        "After Song and Kountouris, Optimal Number of Edge Devices in Distributed Learning Over "
        "Wireless Channels. The rounds are their worst case, and a diamond marks the best count.",
        f"{findings.describe_scenario(gaps.plans[0].scenario)}.",
    ]
    page = HtmlPage(
        title="How many devices?", findings=_findings(words), sections=sections_of(charts)
    )
    write_page(Path(out), page, "--figures")


def _findings(words: Sequence[str]) -> list[Finding]:
    return [Finding(text) for text in words]


def _sweep_page(sweep: Sweep) -> HtmlPage:
    pairs = zip(sweep.values, sweep.plans, strict=True)
    return HtmlPage(
        title=f"Plans by {sweep.setting}",
        findings=[Finding(f"{value}. {findings.headline(plan)}.") for value, plan in pairs],
        sections=sections_of([_sweep_chart("Completion time", sweep)]),
    )


def _app_page(plan: AppPlan) -> HtmlPage:
    return HtmlPage(
        title=findings.app_headline(plan),
        findings=_findings([*findings.app_findings(plan), *findings.speedup_findings(plan)]),
        figures=_figures("Clients a round", plan.best),
        sections=[
            *_commands(plan),
            *sections_of([_app_chart(plan)]),
            _counts("Clients a round", plan.curve, []),
        ],
    )


def _commands(plan: AppPlan) -> list[Section]:
    """A row with the time and the command for the best count, and for each flag that would run."""
    if not plan.command:
        return []
    rows = [["none", format_seconds(plan.best.seconds), "", plan.command]]
    for each in plan.speedups:
        if each.command and each.seconds is not None:
            rows.append(
                [each.flags, format_seconds(each.seconds), f"{each.gain:.1f}x", each.command]
            )
    table = StaticTable(
        headings=["Flags", "Time", "Speed-up", "Command"],
        rows=rows,
        prose=(0, 3),
        marked_row=[row[-1] for row in rows].index(findings.advised_command(plan) or ""),
        caption="The marked row is advised. A speed-up compares pilots with the same seeds.",
    )
    return [Section("Buffering and compression", [table])]


def _plan_page(plan: Plan) -> HtmlPage:
    phases = [Column(name, "seconds", seconds) for name, seconds in _phase_seconds(plan).items()]
    return HtmlPage(
        title=findings.headline(plan),
        subtitle=f"{findings.describe_scenario(plan.scenario, plan.shares)}.",
        findings=_findings(findings.findings(plan)),
        figures=_figures(_DEVICES, plan.best),
        sections=[*sections_of(_plan_charts(plan)), _counts(_DEVICES, plan.curve, phases)],
    )


def _phase_seconds(plan: Plan) -> dict[str, list[float]]:
    """Return the seconds of each phase at each count, by the phase's name."""
    return {
        name: [getattr(timing, f"{phase}_seconds") for timing in plan.curve]
        for phase, name in findings.PHASE_NAMES.items()
    }


def _figures(label: str, best: Timing | Cohort) -> list[tuple[str, str]]:
    return [
        (label, f"{best.devices:,}"),
        ("Rounds", f"{best.rounds:,.0f}"),
        ("Completion time", format_seconds(best.seconds)),
    ]


def _counts(label: str, curve: Sequence[Timing | Cohort], more: Sequence[Column]) -> Section:
    columns = [
        Column(label, "id", [point.devices for point in curve]),
        Column("Rounds", "count", [round(point.rounds, 1) for point in curve]),
        Column("In all", "seconds", [point.seconds for point in curve]),
    ]
    return Section("Each count", [Listing(title="", columns=[*columns, *more])])


def _time_line(name: str, curve: Sequence[Timing | Cohort]) -> Series:
    seconds = [point.seconds for point in curve]
    return Series(name, [point.devices for point in curve], seconds, seconds.index(min(seconds)))


def _sweep_chart(title: str, sweep: Sweep) -> Chart:
    name, pairs = sweep.setting.replace("_", " "), zip(sweep.values, sweep.plans, strict=True)
    lines = [_time_line(f"{name} {value}", plan.curve) for value, plan in pairs]
    return Chart(
        title=title, x_label=_DEVICES, y_label=_SECONDS, lines=lines, is_log_x=True, is_log_y=True
    )


def _plan_charts(plan: Plan) -> list[Chart]:
    counts = [timing.devices for timing in plan.curve]
    phases = [
        Series(name, counts, seconds, is_dashed=True)
        for name, seconds in _phase_seconds(plan).items()
    ]
    rounds = Series("Rounds", counts, [timing.rounds for timing in plan.curve])
    return [
        Chart(
            title="Completion time, and its phases",
            x_label=_DEVICES,
            y_label="Seconds",
            lines=[_time_line("In all", plan.curve), *phases],
            is_log_x=True,
            is_log_y=True,
        ),
        Chart(
            title=f"Rounds, {'as the pilots forecast them' if plan.evidence else 'at worst'}",
            x_label=_DEVICES,
            y_label="Rounds",
            lines=[rounds],
            is_log_x=True,
        ),
    ]


def _app_chart(plan: AppPlan) -> Chart:
    times: dict[int, list[float]] = {}
    for pilot in plan.evidence.pilots:
        if pilot.is_finished:
            times.setdefault(pilot.devices, []).append(pilot.simulated_seconds or 0)
    spread = [
        Series(name, list(times), list(map(pick, times.values())), is_dashed=True)
        for name, pick in (("Slowest pilot", max), ("Quickest pilot", min))
    ]
    return Chart(
        title=f"Simulated time to {plan.target}",
        x_label="Clients a round",
        y_label="Seconds",
        lines=[_time_line("Forecast", plan.curve), *spread],
        is_log_x=True,
    )
