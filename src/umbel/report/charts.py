"""Line charts on a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import write_new

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_DOTS = 40
_CONFIG = {
    "displaylogo": False,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],  # none that uploads
    "toImageButtonOptions": {"format": "svg"},
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 56rem; margin: 2rem auto; }}
h1, h2, p {{ margin: 0.5rem 1rem; }}
h2 {{ font-size: 1.1rem; margin-top: 2rem; }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


@dataclass(frozen=True, slots=True)
class Line:
    """One series. `marked` is the index of a point to single out, such as the best."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    marked: int | None = None
    is_dashed: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """Lines that share their axes."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    caption: str = ""
    is_log_x: bool = False
    is_log_y: bool = False


def check_page(file: Path, flag: str = "--plot") -> None:
    """Refuse now what `write_page` would refuse after the work is done."""
    require("plots", "plotly")
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{flag} is {file}; the name of a page ends in .html")
    if file.expanduser().exists():
        raise InputError(f"{file} exists already; give {flag} a new name")
    if not file.expanduser().parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}")


def write_page(
    file: Path, title: str, findings: Sequence[str], charts: Sequence[Chart], flag: str = "--plot"
) -> None:
    """Write a new page: a paragraph for each finding, and then the charts."""
    check_page(file, flag)
    parts = [f"<p>{escape(finding)}</p>" for finding in findings]
    for number, chart in enumerate(charts):
        drawing = _figure(chart).to_html(
            full_html=False,
            include_plotlyjs=number == 0,
            div_id=f"chart-{number}",
            config=_CONFIG,
        )
        parts += [f"<h2>{escape(chart.title)}</h2><p>{escape(chart.caption)}</p>", drawing]
    write_new(file, _PAGE.format(title=escape(title), body="\n".join(parts)), flag)


def _figure(chart: Chart) -> Any:
    from plotly.graph_objects import Figure

    figure = Figure()
    for number, line in enumerate(chart.lines):
        colour = _COLOURS[number % len(_COLOURS)]
        shared = {"name": _plain(line.name), "legendgroup": str(number)}
        figure.add_scatter(
            x=list(line.x),
            y=list(line.y),
            mode="lines" if len(line.x) > _MOST_DOTS else "lines+markers",
            line={"color": colour, "dash": "dash" if line.is_dashed else "solid"},
            marker={"size": 5},
            **shared,
        )
        if line.marked is not None:
            figure.add_scatter(
                x=[line.x[line.marked]],
                y=[line.y[line.marked]],
                mode="markers",
                marker={"color": colour, "size": 13, "symbol": "diamond"},
                showlegend=False,
                **shared,
            )
    return figure.update_layout(
        template="plotly_white",
        height=420,
        margin={"t": 20, "b": 50},
        xaxis=_axis(chart.x_label, is_log=chart.is_log_x),
        yaxis=_axis(chart.y_label, is_log=chart.is_log_y),
    )


def _axis(label: str, *, is_log: bool) -> dict[str, str]:
    kind = "log" if is_log else "linear"
    return {"title": _plain(label), "type": kind, "minorloglabels": "complete"}


def _plain(text: str) -> str:
    """Plotly obeys some HTML in its labels, links among it."""
    return escape(text, quote=False)
