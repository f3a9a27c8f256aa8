"""The page that compares runs."""

from collections.abc import Iterator, Sequence

from umbel.report.parts import Finding, Page, Part, Section, Table
from umbel.report.runs import metrics
from umbel.report.runs.run import SIMULATED, Metric, Run
from umbel.report.runs.single import STATES
from umbel.report.runs.words import brief, figure, listed
from umbel.units import format_count, format_seconds

_NOT_GIVEN = "not given"


def comparison_page(runs: Sequence[Run], pages: Sequence[Page]) -> Page:
    """The runs side by side, and below that the page of each."""
    leading = metrics.ranked(runs)[:1]
    differing = _differences(runs)
    findings = [
        *(finding for metric in leading for finding in _race(runs, metric)),
        Finding(
            f"The settings differ in {listed(list(differing), 5)}."
            if differing
            else "The runs have the same settings."
        ),
        *(
            Finding(f"{_name(run)} {STATES[run.state]}.", is_warning=True)
            for run in runs
            if run.state != "done"
        ),
        *(Finding(f"{_name(run)}: {text}", True) for run in runs for text in run.remarks),
    ]
    tables: list[Part] = [_overview(runs, pages, leading)]
    if differing:
        rows = [
            [run.label, *(brief(v[n]) for v in differing.values())] for n, run in enumerate(runs)
        ]
        headings = ["Run", *map(brief, differing)]
        tables.append(Table(title="Settings that differ", headings=headings, rows=rows))
    return Page(
        title=f"{len(runs)} runs compared",
        subtitle=listed([run.label for run in runs], 8),
        findings=findings,
        sections=[Section("Side by side", tables), metrics.section(runs)],
        subpages=pages,
    )


def _name(run: Run) -> str:
    return f'"{brief(run.label, 58)}"'


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    settings = [{"the app": run.app, **run.settings} for run in runs]
    names = dict.fromkeys(name for each in settings for name in each)
    values = {name: [each.get(name, _NOT_GIVEN) for each in settings] for name in names}
    return {name: each for name, each in values.items() if len(set(each)) > 1}


def _race(runs: Sequence[Run], metric: Metric) -> Iterator[Finding]:
    """Which run ended best, and which was first at the level that all of them reached."""
    runs, way = [run for run in runs if metric in run.curves], metrics.direction(metric)
    finals = [(value, run) for run in runs if (value := metrics.last(run, metric)) is not None]
    if len(finals) < 2:
        return
    finals.sort(key=lambda pair: -(way or 1) * pair[0])
    (best, _), (worst, loser), name = finals[0], finals[-1], metrics.title(metric)
    if figure(best) == figure(worst):
        yield Finding(f"The last {name} is {figure(best)} in {format_count(len(finals), 'run')}.")
    else:
        winners = listed([_name(run) for value, run in finals if figure(value) == figure(best)])
        yield Finding(
            f"The {'best' if way else 'highest'} last {name} is {figure(best)}, for {winners}, "
            f"against {figure(worst)} for {_name(loser)}."
        )
    if way:
        simulated = [run for run in runs if run.clock == SIMULATED]
        yield from _first_there(simulated if len(simulated) > 1 else runs, metric, way)


def _first_there(runs: Sequence[Run], metric: Metric, way: int) -> Iterator[Finding]:
    curves = [{i: way * value for i, value in metrics.known(run, metric).items()} for run in runs]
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
    yield Finding(
        f"{_name(first)} reached {figure(way * level)} in {metrics.title(metric)} first: "
        f"after {soon}{f' of {first.clock.lower()}' * is_timed}, against {late} for {_name(last)} "
        f"({max(costs) / min(costs):.1f}x)."
    )


def _overview(runs: Sequence[Run], pages: Sequence[Page], leading: Sequence[Metric]) -> Table:
    figures = [dict(page.figures) for page in pages]
    labels = list(dict.fromkeys(key for each in sorted(figures, key=len)[::-1] for key in each))
    rows = [
        [
            run.label,
            run.state,
            *(figure(metrics.last(run, m)) if m in run.curves else "" for m in leading),
            *(own.get(label, "") for label in labels),
        ]
        for run, own in zip(runs, figures, strict=True)
    ]
    headings = ["Run", "State", *(f"Last {metrics.title(m)}" for m in leading), *labels]
    return Table(headings=headings, rows=rows, prose=(0, 1))
