"""Metrics against rounds and against time, for one run or for several."""

import re
from collections.abc import Iterator, Sequence

from umbel.report.charts import Chart, Line, time_unit
from umbel.report.parts import Drawing, Finding, Paragraph, Part, Section, Table
from umbel.report.runs.run import Metric, Run
from umbel.report.runs.words import brief, figure, listed
from umbel.units import format_count, format_seconds

_MAX_CHARTS = 8
_MAX_ROWS = 200
_SOURCES = ("server", "evaluate", "train")
_RISING = {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "r2", "iou", "dice"}
_FALLING = {"loss", "error", "mse", "rmse", "mae", "gap", "perplexity", "wer"}

_Series = tuple[str, Run, Metric, int]
"""The name of a line, where its values are, and its style."""


def direction(metric: Metric) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not tell."""
    words = set(re.split(r"[^a-z0-9]+", metric[1].lower()))
    return bool(words & _RISING) - bool(words & _FALLING)


def ranked(runs: Sequence[Run]) -> list[Metric]:
    """All that can be drawn. The first says most: most runs have it, and it tests the model."""

    def rank(metric: Metric) -> tuple[int, bool, bool, int, int]:
        source, way = metric[0], direction(metric)
        place = _SOURCES.index(source) if source in _SOURCES else len(_SOURCES)
        return -sum(metric in run.curves for run in runs), not way, source == "train", -way, place

    return sorted(dict.fromkeys(metric for run in runs for metric in run.curves), key=rank)


def title(metric: Metric) -> str:
    """Such as `server accuracy`."""
    return brief(" ".join(metric), 80)


def known(run: Run, metric: Metric) -> dict[int, float]:
    """The finite values, by the index of their round."""
    return {i: value for i, value in run.curves.get(metric, {}).items() if value is not None}


def last(run: Run, metric: Metric) -> float | None:
    """The value of the last round that gave the metric."""
    return next(reversed(run.curves[metric].values()))


def findings(run: Run) -> Iterator[Finding]:
    """Where the leading metric ended, and any that stopped being a number."""
    for metric in ranked([run])[:1]:
        if (final := last(run, metric)) is not None:
            yield Finding(_progress(run, metric, final))
    lost = [m for m, values in run.metrics.items() if next(reversed(values.values())) is None]
    if lost:
        since = max(known(run, lost[0]), default=-1)
        index = next(i for i, v in run.metrics[lost[0]].items() if i > since and v is None)
        others = f" So did {listed([title(m) for m in lost[1:]])}, in the end." * (len(lost) > 1)
        text = f"The {title(lost[0])} became NaN or infinite in round {run.rounds[index].round:,}."
        yield Finding(text + others, is_warning=True)


def section(runs: Sequence[Run]) -> Section:
    """Of one run, a pair of charts for each name. Of several, a pair for each metric."""
    groups: dict[str, list[_Series]] = {}
    for metric in ranked(runs):
        source, name = metric
        if len(runs) == 1:
            style = _SOURCES.index(source) if source in _SOURCES else len(_SOURCES)
            groups.setdefault(name, []).append((source, runs[0], metric, style))
        else:
            groups[" ".join(metric)] = [
                (run.label, run, metric, n) for n, run in enumerate(runs) if metric in run.curves
            ]
    parts: list[Part] = []
    for name, series in list(groups.items())[:_MAX_CHARTS]:
        parts += _drawings(brief(name, 80), series)
    if parts and len({run.clock for run in runs if run.rounds}) > 1:
        parts.append(
            Paragraph("Runs without a fleet are left out of the charts by simulated time.")
        )
    if (more := len(groups) - _MAX_CHARTS) > 0:
        parts.append(Paragraph(f"Not drawn: {format_count(more, 'metric')}. --csv exports all."))
    if len(runs) == 1 and runs[0].metrics:
        parts.append(_table(runs[0]))
    return Section("Metrics", parts or [Paragraph("No round has reported a metric to draw.")])


def _progress(run: Run, metric: Metric, final: float) -> str:
    values, way = known(run, metric), direction(metric)
    first, end = min(values), max(values)
    when = f"round {run.rounds[end].round:,}"
    if first == end:
        return f"The {title(metric)} was {figure(final)} in {when}."
    text = (
        f"The {title(metric)} went from {figure(values[first])} in round "
        f"{run.rounds[first].round:,} to {figure(final)} in {when}, after "
        f"{format_seconds(run.elapsed_seconds[end])} of {run.clock.lower()}."
    )
    best = max(values, key=lambda index: way * values[index])
    if way and figure(values[best]) != figure(final):
        text += f" Its best was {figure(values[best])}, in round {run.rounds[best].round:,}."
    return text


def _drawings(name: str, series: Sequence[_Series]) -> Iterator[Drawing]:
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


def _line(series: _Series, x: Sequence[float]) -> Line:
    name, run, metric, style = series
    curve = run.curves[metric]
    return Line(brief(name, 60), [x[index] for index in curve], list(curve.values()), style=style)


def _table(run: Run) -> Table:
    rows = []
    for metric in list(dict.fromkeys([*ranked([run]), *run.metrics]))[:_MAX_ROWS]:
        final, values = next(reversed(run.metrics[metric].values())), known(run, metric)
        if values:
            ends = (values[min(values)], last(run, metric))
            spread = (min(values.values()), max(values.values()))
            rows.append([title(metric), *map(figure, (*ends, *spread))])
        else:
            shown = figure(None) if final is None else brief(str(final), 60)
            rows.append([title(metric), "", shown, "", ""])
    return Table(headings=["Metric", "First", "Last", "Least", "Greatest"], rows=rows)
