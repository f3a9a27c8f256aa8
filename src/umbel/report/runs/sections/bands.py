"""The section of a sweep's curves: each setting's mean over seeds, in a band of their spread."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from umbel.arrays import Floats
from umbel.report.charts import Chart, Series, time_unit
from umbel.report.parts import Drawing, Paragraph, Part, Section
from umbel.report.runs.run import SIMULATED, RunData
from umbel.report.runs.sections.metrics import finite_values, ranked, title
from umbel.runs.metrics import Metric
from umbel.simulation.sweeps.findings import label_of
from umbel.simulation.sweeps.results import SweepRun
from umbel.simulation.sweeps.summary import by_setting, direction_of, finite, setting_of, summarise
from umbel.units import format_count

_MAX_CHARTS = 6
_MAX_SETTINGS = 12
_TIMES = 200
_LOG_RATIO = 1000
_LEGEND_ROW_PIXELS = 19


def section(
    runs: Sequence[RunData], results: Sequence[SweepRun], *, stops_at_target: bool
) -> Section:
    """Draw each metric against rounds and, with a fleet, against simulated time."""
    data = {result.folder: run for run, result in zip(runs, results, strict=True)}
    groups = by_setting(result for result in results if result.state == "done")
    metrics = ranked([data[result.folder] for group in groups for result in group])
    if not metrics:
        return Section("Curves", [Paragraph("No run that is done has reported a metric to draw.")])
    text = "A line is the mean of a setting's runs that are done, and its band is one standard "
    text += "deviation to either side."
    if stops_at_target:
        text += " It ends where the first of them stopped at the target."
    if len(groups) > _MAX_SETTINGS:
        text += f" Only the {_MAX_SETTINGS} settings that lead in {title(metrics[0])} are drawn."
        groups = _leading(groups, ".".join(metrics[0]))
    if (more := len(metrics) - _MAX_CHARTS) > 0:
        text += f" Not drawn: {format_count(more, 'metric')}. --csv exports all."
    settings = [(label_of(setting_of(g[0])), [data[each.folder] for each in g]) for g in groups]
    parts: list[Part] = [Paragraph(text)]
    for metric in metrics[:_MAX_CHARTS]:
        charts = filter(None, (_by_round(settings, metric), _by_time(settings, metric)))
        parts += map(_drawing, charts)
    return Section("Curves", parts)


_Settings = Sequence[tuple[str, Sequence[RunData]]]


def _drawing(chart: Chart) -> Drawing:
    """Settings have long names, so the legend gets a row for each, beyond the usual height."""
    values = [y or 0 for line in chart.lines for y in line.y]
    is_wide = 0 < _LOG_RATIO * min(values) < max(values)  # as when one setting's loss explodes
    drawing = replace(chart, is_log_y=is_wide).drawing(is_narrow=True)
    drawing.layout["height"] += _LEGEND_ROW_PIXELS * len(chart.lines)
    return drawing


def _leading(groups: list[list[SweepRun]], name: str) -> list[list[SweepRun]]:
    def shortfall(index: int) -> float:
        spread = summarise(groups[index]).metrics.get(name)
        return -(direction_of(name) or 1) * spread.mean if spread else np.inf

    return [groups[n] for n in sorted(sorted(range(len(groups)), key=shortfall)[:_MAX_SETTINGS])]


def _by_round(settings: _Settings, metric: Metric) -> Chart | None:
    """Only rounds that all runs have are drawn, or the mean would jump where one of them ends."""
    lines = []
    for style, (name, runs) in enumerate(settings):
        curves = [dict(_points(run, metric, [line.round for line in run.rounds])) for run in runs]
        if rounds := [x for x in curves[0] if all(x in curve for curve in curves)]:
            values = np.array([[curve[x] for x in rounds] for curve in curves])
            lines.append(_band(name, rounds, values, style))
    heading = f"{title(metric)}, by round"
    return Chart(title=heading, x_label="Round", y_label="", lines=lines) if lines else None


def _by_time(settings: _Settings, metric: Metric) -> Chart | None:
    """Runs end their rounds at different times, so each is interpolated at the same times."""
    timed = [run for _, runs in settings for run in runs if run.clock == SIMULATED]
    unit, seconds = time_unit(max((run.elapsed_seconds[-1] for run in timed), default=0))
    lines = []
    for style, (name, runs) in enumerate(settings):
        points = [_points(run, metric, run.elapsed_seconds) for run in runs]
        if not all(points) or any(run.clock != SIMULATED for run in runs):
            continue
        curves = [np.array(each).T for each in points]
        first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
        if first <= last:
            times = np.linspace(first, last, _TIMES if first < last else 1)
            values = np.array([np.interp(times, x, y) for x, y in curves])
            lines.append(_band(name, (times / seconds).tolist(), values, style))
    heading, label = f"{title(metric)}, by simulated time", f"{SIMULATED}, {unit}"
    return Chart(title=heading, x_label=label, y_label="", lines=lines) if lines else None


def _points(run: RunData, metric: Metric, x: Sequence[float]) -> list[tuple[float, float]]:
    """A run's finite values against `x`, which is by the index of their round, after round 0's."""
    initial = finite(run.initial.get(metric[0], {}).get(metric[1]))
    later = [(x[index], value) for index, value in finite_values(run, metric).items()]
    return later if initial is None else [(0, initial), *later]


def _band(name: str, x: Sequence[float], values: Floats, style: int) -> Series:
    with np.errstate(over="ignore", invalid="ignore"):
        spread = values.std(axis=0, ddof=1).tolist() if len(values) > 1 else ()
        return Series(name, x, values.mean(axis=0).tolist(), style=style, spread=spread)
