"""The section on workers: a timeline of the calls that each worker ran."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from umbel.report.charts import AMBER, BLUE, GREEN, RED, axis, escape_label, time_unit
from umbel.report.parts import Drawing, Finding, Paragraph, Section
from umbel.report.runs.run import RunData
from umbel.report.runs.sections.lanes import WorkerLanes
from umbel.report.runs.wording import one_line, percent
from umbel.units import format_count, format_seconds

_MAX_BARS = 3000
_MAX_CELLS = 100_000
_MAX_BINS = 600
_MAX_LABELS = 40
_MAX_CROSSES = 500
_IDLE_BELOW = 0.5
_NOTABLE_SECONDS = 10.0


def findings(lanes: WorkerLanes | None) -> Iterator[Finding]:
    """Say if the workers were mostly idle, in a run that is long enough for it to matter."""
    if lanes and lanes.seconds >= _NOTABLE_SECONDS and (busy := _busy(lanes)) < _IDLE_BELOW:
        yield Finding(
            f"The workers were idle for {percent(1 - busy)} of the time from the first call to "
            "the last. That is the server's work, the passing of messages, and waits for a "
            "round's last client."
        )


def section(run: RunData, lanes: WorkerLanes | None) -> Section:
    """Draw a bar for each call, or a heatmap of the workers' load if the calls are too many."""
    if lanes is None:
        why = "Each node is its own worker" if run.nodes else "No call has been profiled"
        return Section("Workers", [Paragraph(f"{why}, so there is no timeline.")])
    unit, seconds = time_unit(lanes.seconds)
    count, is_detailed = len(lanes.names), len(lanes.lane) <= _MAX_BARS
    labelled = range(0, count, -(-count // _MAX_LABELS))
    rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "width": 1}}
    layout = {
        "xaxis": axis(f"Time since the first call, {unit}"),
        "yaxis": {
            "tickvals": list(labelled),
            "ticktext": [escape_label(lanes.names[lane]) + " " for lane in labelled],
            "range": [count - 0.5, -0.5],
            "showgrid": False,
            "fixedrange": True,
        },
        "shapes": [rule | {"x0": at / seconds, "x1": at / seconds} for at in lanes.resumptions],
        "barmode": "overlay",
        "showlegend": True,
        "height": 100 + min(36 * count, max(360, min(16 * count, 720))),
    }
    caption = [
        f"{format_count(len(lanes.lane), 'call')} kept the workers busy for "
        f"{percent(_busy(lanes))} of the time from the first call to the last.",
        "Unlike the run's wall time, this axis includes the checkpoints between rounds.",
        "Each bar is a call; drag to zoom." if is_detailed else "The darker, the busier.",
    ]
    if lanes.resumptions:
        caption.append("A dotted line is a resumption; the pause is left out.")
    traces = [*(_bars if is_detailed else _heatmap)(run, lanes, seconds)]
    drawing = Drawing(title="", caption=" ".join(caption), traces=traces, layout=layout)
    return Section("Workers", [drawing])


def _busy(lanes: WorkerLanes) -> float:
    return float(lanes.busy_shares(1).mean())


def _bars(run: RunData, lanes: WorkerLanes, seconds: float) -> Iterator[dict[str, Any]]:
    calls = run.calls
    is_ok, trains, evaluates = calls.is_ok, *map(calls.in_category, ("train", "evaluate"))
    for name, colour, chosen in (
        ("train", BLUE, is_ok & trains),
        ("evaluate", GREEN, is_ok & evaluates),
        ("other", AMBER, is_ok & ~trains & ~evaluates),
        ("failed", RED, ~is_ok),
    ):
        if chosen.any():
            yield {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "y": lanes.lane[chosen].tolist(),
                "base": (lanes.starts[chosen] / seconds).round(6).tolist(),
                "x": (calls.rows["wall_seconds"][chosen] / seconds).round(6).tolist(),
                "width": 0.7,
                # The outline keeps a call visible that is shorter than a pixel.
                "marker": {
                    "color": colour,
                    "opacity": 0.8,
                    "line": {"color": colour, "width": 0.5},
                },
                "hovertext": [_describe(run, call) for call in calls.rows[chosen]],
                "hoverinfo": "text",
            }


def _heatmap(run: RunData, lanes: WorkerLanes, seconds: float) -> Iterator[dict[str, Any]]:
    bins = max(1, min(_MAX_BINS, _MAX_CELLS // len(lanes.names)))
    step = (lanes.seconds or 1) / bins / seconds
    yield {
        "type": "heatmap",
        "z": (100 * lanes.busy_shares(bins)).round().astype(int).tolist(),
        "x0": step / 2,
        "dx": step,
        "zmin": 0,
        "zmax": 100,
        "ygap": 2 if len(lanes.names) <= _MAX_LABELS else 0,
        "colorscale": [[0, "#ffffff"], [0.01, "#dcecf5"], [1, BLUE]],
        "colorbar": {"thickness": 10, "ticksuffix": "%", "outlinewidth": 0},
        "hovertemplate": "%{z}% busy<extra></extra>",
    }
    if len(failed := np.flatnonzero(~run.calls.is_ok)):
        shown = failed[:: -(-len(failed) // _MAX_CROSSES)]
        part = f" ({len(shown):,} of {len(failed):,})" if len(shown) < len(failed) else ""
        yield {
            "name": f"failed{part}",
            "mode": "markers",
            "x": (lanes.ends[shown] / seconds).tolist(),
            "y": lanes.lane[shown].tolist(),
            "marker": {"color": RED, "symbol": "x", "size": 7},
            "hovertext": [_describe(run, call) for call in run.calls.rows[shown]],
            "hoverinfo": "text",
        }


def _describe(run: RunData, call: Any) -> str:
    calls = run.calls
    outcome = calls.outcomes[call["outcome"]]
    words = [
        run.name(int(call["client"])),
        f"round {call['round']}",
        calls.message_types[call["message_type"]],
        format_seconds(call["wall_seconds"]),
    ]
    if call["group"] > 1:
        words.append(f"one of {call['group']} together")
    if outcome != "ok":
        words.append(outcome)
    return escape_label(", ".join(one_line(word, 60) for word in words))
