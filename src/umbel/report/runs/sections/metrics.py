"""The section on metrics: charts against rounds and against time, for one run or several."""

from collections.abc import Iterator, Sequence

from umbel.report.charts import Chart, Series, time_unit
from umbel.report.parts import Drawing, Finding, Paragraph, Part, Section, StaticTable
from umbel.report.runs.run import WALL, RunData
from umbel.report.runs.wording import format_metric, join_names, one_line
from umbel.runs.metrics import Metric, direction, rank_metrics, source_rank
from umbel.units import format_count, format_seconds

_MAX_CHARTS = 8
_MAX_ROWS = 200

_MetricLine = tuple[str, RunData, Metric, int]
"""One line of a chart: its name, the run and metric that give its values, and its style."""


def ranked(runs: Sequence[RunData]) -> list[Metric]:
    """Return the metrics that can be drawn, with the most informative first."""
    return rank_metrics(run.curves for run in runs)


def title(metric: Metric) -> str:
    """Return a metric's name for display, such as `server accuracy`."""
    return one_line(" ".join(metric), 80)


def finite_values(run: RunData, metric: Metric) -> dict[int, float]:
    """Return a metric's finite values, by the index of their round."""
    return {i: value for i, value in run.curves.get(metric, {}).items() if value is not None}


def last_value(run: RunData, metric: Metric) -> float | None:
    """Return the metric's value in the last round that reported it."""
    return next(reversed(run.curves[metric].values()))


def findings(run: RunData) -> Iterator[Finding]:
    """Say where the top-ranked metric ended, and warn of metrics that became NaN or infinite."""
    for metric in ranked([run])[:1]:
        if (final := last_value(run, metric)) is not None:
            yield Finding(_progress(run, metric, final))
    lost = [m for m, values in run.metrics.items() if next(reversed(values.values())) is None]
    if lost:
        since = max(finite_values(run, lost[0]), default=-1)
        index = next(i for i, v in run.metrics[lost[0]].items() if i > since and v is None)
        text = f"The {title(lost[0])} became NaN or infinite in round {run.rounds[index].round:,}."
        if others := [title(metric) for metric in lost[1:]]:
            text += f" So did {join_names(others)}, in the end."
        yield Finding(text, is_warning=True)


def section(runs: Sequence[RunData]) -> Section:
    """Draw a pair of charts for each metric. For a single run, sources of one name share a pair."""
    groups: dict[str, list[_MetricLine]] = {}
    for metric in ranked(runs):
        source, name = metric
        if len(runs) == 1:
            groups.setdefault(name, []).append((source, runs[0], metric, source_rank(source)))
        else:
            groups[" ".join(metric)] = [
                (run.label, run, metric, n) for n, run in enumerate(runs) if metric in run.curves
            ]
    parts: list[Part] = []
    for name, series in list(groups.items())[:_MAX_CHARTS]:
        parts += _drawings(one_line(name, 80), series)
    if parts and len({run.clock for run in runs if run.rounds}) > 1:
        parts.append(
            Paragraph("Runs without a fleet are left out of the charts by simulated time.")
        )
    if (more := len(groups) - _MAX_CHARTS) > 0:
        parts.append(Paragraph(f"Not drawn: {format_count(more, 'metric')}. --csv exports all."))
    if len(runs) == 1 and runs[0].metrics:
        parts.append(_table(runs[0]))
    return Section("Metrics", parts or [Paragraph("No round has reported a metric to draw.")])


def _progress(run: RunData, metric: Metric, final: float) -> str:
    values, sign = finite_values(run, metric), direction(metric)
    first, end = min(values), max(values)
    when = f"round {run.rounds[end].round:,}"
    if first == end:
        return f"The {title(metric)} was {format_metric(final)} in {when}."
    # Without this, the time would seem to contradict the longer one that `umbel simulate` prints.
    scope = ", counting only the rounds" if run.clock == WALL and not run.nodes else ""
    text = (
        f"The {title(metric)} went from {format_metric(values[first])} in round "
        f"{run.rounds[first].round:,} to {format_metric(final)} in {when}, after "
        f"{format_seconds(run.elapsed_seconds[end])} of {run.clock.lower()}{scope}."
    )
    best = max(values, key=lambda index: sign * values[index])
    if sign and format_metric(values[best]) != format_metric(final):
        text += f" Its best was {format_metric(values[best])}, in round {run.rounds[best].round:,}."
    return text


def _drawings(name: str, series: Sequence[_MetricLine]) -> Iterator[Drawing]:
    by_round = [_line(one, [line.round for line in one[1].rounds]) for one in series]
    chart = Chart(title=f"{name}, by round", x_label="Round", y_label="", lines=by_round)
    yield chart.drawing(is_narrow=True)
    clock = min(run.clock for _, run, _, _ in series)  # simulated time, if any run has it
    timed = [one for one in series if one[1].clock == clock]
    unit, seconds = time_unit(max(run.elapsed_seconds[-1] for _, run, _, _ in timed))
    chart = Chart(
        title=f"{name}, by {clock.lower()}",
        x_label=f"{clock}, {unit}",
        y_label="",
        lines=[_line(one, [s / seconds for s in one[1].elapsed_seconds]) for one in timed],
    )
    yield chart.drawing(is_narrow=True)


def _line(series: _MetricLine, x: Sequence[float]) -> Series:
    name, run, metric, style = series
    curve = run.curves[metric]
    return Series(
        one_line(name, 60), [x[index] for index in curve], list(curve.values()), style=style
    )


def _table(run: RunData) -> StaticTable:
    rows = []
    for metric in list(dict.fromkeys([*ranked([run]), *run.metrics]))[:_MAX_ROWS]:
        final, values = next(reversed(run.metrics[metric].values())), finite_values(run, metric)
        if values:
            ends = (values[min(values)], last_value(run, metric))
            spread = (min(values.values()), max(values.values()))
            rows.append([title(metric), *map(format_metric, (*ends, *spread))])
        else:
            shown = format_metric(None) if final is None else one_line(str(final), 60)
            rows.append([title(metric), "", shown, "", ""])
    return StaticTable(headings=["Metric", "First", "Last", "Least", "Greatest"], rows=rows)
