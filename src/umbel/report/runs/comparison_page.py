"""The page that compares runs."""

from collections.abc import Iterator, Sequence

from umbel.report.parts import Finding, HtmlPage, Part, Section, StaticTable
from umbel.report.runs.run import SIMULATED, RunData
from umbel.report.runs.run_page import STATE_PHRASES, time_definitions
from umbel.report.runs.sections import metrics
from umbel.report.runs.wording import format_metric, join_names, one_line
from umbel.runs.metrics import Metric, direction
from umbel.units import format_count, format_seconds

_NOT_GIVEN = "not given"
_ONE_RUN_EACH = (
    "With one run of each setting, any difference may be chance; run more seeds to tell."
)


def comparison_page(runs: Sequence[RunData], pages: Sequence[HtmlPage]) -> HtmlPage:
    """Build a page that shows the runs side by side, followed by each run's own page."""
    leading = metrics.ranked(runs)[:1]
    differing = _differences(runs)
    findings = [
        *(finding for metric in leading for finding in _ranking_findings(runs, metric)),
        *([Finding(_ONE_RUN_EACH)] if leading and differing else []),
        Finding(
            f"The settings differ in {join_names(list(differing), 5)}."
            if differing
            else "The runs have the same settings."
        ),
        *(
            Finding(f"{_name(run)} {STATE_PHRASES[run.state]}.", is_warning=True)
            for run in runs
            if run.state != "done"
        ),
        *(Finding(f"{_name(run)}: {text}", True) for run in runs for text in run.remarks),
    ]
    tables: list[Part] = [_overview(runs, pages, leading)]
    if differing:
        rows = [
            [run.label, *(one_line(v[n]) for v in differing.values())] for n, run in enumerate(runs)
        ]
        headings = ["Run", *map(one_line, differing)]
        tables.append(StaticTable(title="Settings that differ", headings=headings, rows=rows))
    return HtmlPage(
        title=f"{len(runs)} runs compared",
        subtitle=join_names([run.label for run in runs], 8),
        findings=findings,
        sections=[Section("Side by side", tables), metrics.section(runs)],
        subpages=pages,
    )


def _name(run: RunData) -> str:
    return f'"{one_line(run.label, 58)}"'


def _differences(runs: Sequence[RunData]) -> dict[str, list[str]]:
    """Return each setting that is not the same in all runs, with its value in each."""
    settings = [{"the app": run.app, **run.settings} for run in runs]
    names = dict.fromkeys(name for each in settings for name in each)
    values = {name: [each.get(name, _NOT_GIVEN) for each in settings] for name in names}
    return {name: each for name, each in values.items() if len(set(each)) > 1}


def _ranking_findings(runs: Sequence[RunData], metric: Metric) -> Iterator[Finding]:
    """Say which run ended best, and which was first at the level that all of them reached."""
    runs, sign = [run for run in runs if metric in run.curves], direction(metric)
    finals = [
        (value, run) for run in runs if (value := metrics.last_value(run, metric)) is not None
    ]
    if len(finals) < 2:
        return
    finals.sort(key=lambda pair: -(sign or 1) * pair[0])
    (best, _), (worst, loser), name = finals[0], finals[-1], metrics.title(metric)
    if format_metric(best) == format_metric(worst):
        count = format_count(len(finals), "run")
        yield Finding(f"The last {name} is {format_metric(best)} in {count}.")
    else:
        winners = join_names(
            [_name(run) for value, run in finals if format_metric(value) == format_metric(best)]
        )
        yield Finding(
            f"The {'best' if sign else 'highest'} last {name} is {format_metric(best)}, "
            f"for {winners}, against {format_metric(worst)} for {_name(loser)}."
        )
    if sign:
        simulated = [run for run in runs if run.clock == SIMULATED]
        yield from _first_to_common_level(simulated if len(simulated) > 1 else runs, metric, sign)


def _first_to_common_level(runs: Sequence[RunData], metric: Metric, sign: int) -> Iterator[Finding]:
    """Compare by time if all runs have the same clock, and otherwise by rounds."""
    curves = [
        {i: sign * value for i, value in metrics.finite_values(run, metric).items()} for run in runs
    ]
    level = min(max(curve.values()) for curve in curves)
    indexes = [next(i for i, value in curve.items() if value >= level) for curve in curves]
    is_timed = len({run.clock for run in runs}) == 1
    costs = [
        run.elapsed_seconds[index] if is_timed else run.rounds[index].round
        for run, index in zip(runs, indexes, strict=True)
    ]
    if not 0 < min(costs) < max(costs):
        return
    first, last = (runs[costs.index(pick(costs))] for pick in (min, max))
    soon, late = (
        format_seconds(cost) if is_timed else format_count(int(cost), "round")
        for cost in (min(costs), max(costs))
    )
    if is_timed:
        soon += f" of {first.clock.lower()}"
    yield Finding(
        f"{_name(first)} reached {format_metric(sign * level)} in {metrics.title(metric)} first: "
        f"after {soon}, against {late} for {_name(last)} "
        f"({max(costs) / min(costs):.1f}x)."
    )


def _overview(
    runs: Sequence[RunData], pages: Sequence[HtmlPage], leading: Sequence[Metric]
) -> StaticTable:
    figures = [dict(page.figures) for page in pages]
    labels = list(dict.fromkeys(key for each in sorted(figures, key=len)[::-1] for key in each))
    rows = [
        [
            run.label,
            run.state,
            *(
                format_metric(metrics.last_value(run, m)) if m in run.curves else ""
                for m in leading
            ),
            *(own.get(label, "") for label in labels),
        ]
        for run, own in zip(runs, figures, strict=True)
    ]
    headings = ["Run", "State", *(f"Last {metrics.title(m)}" for m in leading), *labels]
    caption = " ".join(dict.fromkeys(text for run in runs for text in time_definitions(run)))
    return StaticTable(headings=headings, rows=rows, caption=caption, prose=(0, 1))
