"""Builds line charts and bar charts in Plotly's JSON format."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from umbel.report.parts import Drawing, Section

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, RED, GREEN, _, AMBER = COLOURS[:5]
_DASHES = ("solid", "dot", "dashdot", "longdash")
_MAX_DOTS = 40
_MAX_BARS = 300


@dataclass(frozen=True, slots=True)
class Series:
    """One line of a chart. `marked` is the index of a point to highlight, such as the best."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    marked: int | None = None
    is_dashed: bool = False
    style: int | None = None
    """Lines with the same style look alike on all charts. By default, the line's index."""
    spread: Sequence[float] = ()
    """If given, a band reaches this far above and below each point."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """Lines that share their axes."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Series]
    caption: str = ""
    is_log_x: bool = False
    is_log_y: bool = False

    def drawing(self, *, is_narrow: bool = False) -> Drawing:
        """Convert the chart to a part of a page."""
        xs = [x for line in self.lines for x in line.x]
        layout = {
            "xaxis": axis(self.x_label, is_log=self.is_log_x)
            | ({} if self.is_log_x else integer_ticks(xs)),
            "yaxis": axis(self.y_label, is_log=self.is_log_y),
            "showlegend": len(self.lines) > 1 or self.lines[0].name != "",
            "height": 300 if is_narrow else 420,
        }
        traces = [trace for place, line in enumerate(self.lines) for trace in _traces(place, line)]
        bands = [
            _band(place, line, is_log=self.is_log_y)
            for place, line in enumerate(self.lines)
            if line.spread
        ]
        return Drawing(
            title=self.title,
            caption=self.caption,
            traces=bands + traces,
            layout=layout,
            is_narrow=is_narrow,
        )


@dataclass(frozen=True, slots=True)
class Bars:
    """One layer of stacked bars."""

    name: str
    heights: Sequence[float]
    colour: str = BLUE


def sections_of(charts: Sequence[Chart]) -> list[Section]:
    """Return a section for each chart, under the chart's title."""
    return [Section(chart.title, [chart.drawing()]) for chart in charts]


def stacked_bars(
    title: str, labels: tuple[str, str], x: Sequence[float], layers: Sequence[Bars]
) -> Drawing:
    """Draw stacked bars, with `labels` for x and y. Too many bars become filled steps."""
    traces = []
    for layer in layers:
        look: dict[str, object] = {"type": "bar", "marker": {"color": layer.colour}}
        if len(x) > _MAX_BARS:
            line = {"shape": "hvh", "width": 0, "color": layer.colour}
            look = {"mode": "lines", "stackgroup": "all", "line": line, "fillcolor": layer.colour}
        traces.append({"name": escape_label(layer.name), "x": x, "y": layer.heights, **look})
    tops = [sum(heights) for heights in zip(*(layer.heights for layer in layers), strict=True)]
    layout = {
        "xaxis": axis(labels[0]) | integer_ticks(x),
        "yaxis": axis(labels[1]) | integer_ticks([0, *tops]),
        "barmode": "stack",
        "showlegend": len(layers) > 1,
        "height": 300,
    }
    return Drawing(title=title, traces=traces, layout=layout, is_narrow=True)


def axis(label: str, *, is_log: bool = False) -> dict[str, Any]:
    """Return the layout of a numeric axis."""
    kind = "log" if is_log else "linear"
    return {"title": {"text": escape_label(label)}, "type": kind, "minorloglabels": "complete"}


def integer_ticks(values: Sequence[float]) -> dict[str, Any]:
    """Return the layout that keeps a short axis of counts from showing ticks such as 1.5."""
    is_short = values and max(values) - min(values) < 8 and all(type(v) is int for v in values)
    return {"dtick": 1} if is_short else {}


def time_unit(max_seconds: float) -> tuple[str, float]:
    """Return the name and the length in seconds of the unit for an axis up to `max_seconds`."""
    for name, seconds in (("h", 3600.0), ("min", 60.0)):
        if max_seconds >= 5 * seconds:
            return name, seconds
    return ("s", 1.0) if max_seconds >= 1 else ("ms", 0.001)


def escape_label(text: str) -> str:
    """Escape a label, because Plotly renders some HTML in labels, including links."""
    return escape(text, quote=False)


def _band(place: int, line: Series, *, is_log: bool) -> dict[str, Any]:
    """An outline along the top of the band and back along its bottom."""
    edges = [(y or 0, spread) for y, spread in zip(line.y, line.spread, strict=True)]
    # A logarithmic axis has no zero, so there the band ends at a tenth of the line.
    lows = [max(y - spread, y / 10) if is_log else y - spread for y, spread in edges]
    return {
        "x": [*line.x, *reversed(line.x)],
        "y": [*(y + spread for y, spread in edges), *reversed(lows)],
        "mode": "none",
        "fill": "toself",
        "fillcolor": COLOURS[(place if line.style is None else line.style) % len(COLOURS)],
        "opacity": 0.18,
        "legendgroup": str(place),
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _traces(place: int, line: Series) -> list[dict[str, Any]]:
    turn, index = divmod(place if line.style is None else line.style, len(COLOURS))
    colour, dash = COLOURS[index], "dash" if line.is_dashed else _DASHES[turn % len(_DASHES)]
    shared = {"name": escape_label(line.name), "legendgroup": str(place)}
    curve = {
        "x": line.x,
        "y": line.y,
        "mode": "lines" if len(line.x) > _MAX_DOTS else "lines+markers",
        "line": {"color": colour, "dash": dash},
        "marker": {"size": 5},
    }
    if line.marked is None:
        return [curve | shared]
    mark = {
        "x": [line.x[line.marked]],
        "y": [line.y[line.marked]],
        "mode": "markers",
        "marker": {"color": colour, "size": 13, "symbol": "diamond"},
        "showlegend": False,
    }
    return [curve | shared, mark | shared]
