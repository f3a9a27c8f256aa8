"""A run's rounds as HTML for a notebook: a table, and a plot of each metric.

The plots are plain SVG. They need no extra and no script, so they also show in a saved notebook.
"""

import math
from collections.abc import Sequence
from html import escape
from pathlib import Path

from umbel.runs.events import Round
from umbel.units import format_count, format_seconds

_MAX_METRICS = 12
_MAX_ROWS = 10
_MAX_DOTS = 40
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 288, 26, 150


def result_html(rounds: Sequence[Round], wall_seconds: float, folder: Path) -> str:
    """A finished run: what it took, the plots, and the table."""
    took = f"{format_count(len(rounds), 'round')} in {format_seconds(wall_seconds)}"
    plots = "".join(_plot(name, points) for name, points in _curves(rounds).items())
    return (
        f"<p><b>{took}</b>, kept in <code>{escape(str(folder))}</code></p>"
        f"<div>{plots}</div>{table_html(rounds)}"
    )


def table_html(rounds: Sequence[Round]) -> str:
    """A row for each round. The middle of a long run is left out."""
    if not rounds:
        return ""
    curves, rows = _curves(rounds), []
    has_failures = any(finished.failed for finished in rounds)
    for finished in rounds:
        row = {"round": f"{finished.round:,}", "clients": f"{len(finished.clients):,}"}
        if has_failures:
            row["failed"] = f"{finished.failed:,}"
        if finished.simulated_seconds is not None:
            row["simulated"] = format_seconds(finished.simulated_seconds)
        for name, points in curves.items():
            row[name] = f"{points[finished.round]:#.4g}" if finished.round in points else ""
        rows.append(row)
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [dict.fromkeys(rows[0], "…")]
    head = "".join(f"<th>{escape(name)}</th>" for name in rows[0])
    body = "".join(f"<tr><td>{'</td><td>'.join(row.values())}</td></tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _curves(rounds: Sequence[Round]) -> dict[str, dict[int, float]]:
    """The values of each of the first few numeric metrics, by round."""
    curves: dict[str, dict[int, float]] = {}
    for finished in rounds:
        for source, metrics in finished.metrics.items():
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    curves.setdefault(f"{source} {name}", {})[finished.round] = value
    return dict(list(curves.items())[:_MAX_METRICS])


def _plot(name: str, values: dict[int, float]) -> str:
    if not (finite := {x: y for x, y in values.items() if math.isfinite(y)}):
        return ""
    first, last, low, high = min(finite), max(finite), min(finite.values()), max(finite.values())
    points = [
        (_scaled(x, first, last, _LEFT, _RIGHT), _scaled(y, low, high, _BOTTOM, _TOP))
        for x, y in finite.items()
    ]
    middle, below = (_LEFT + _RIGHT) / 2, _BOTTOM + 20
    labels = [_label(middle, 14, name), _label(middle, below + 12, "round")]
    labels += [
        _label(_scaled(x, first, last, _LEFT, _RIGHT), below, f"{x:,}") for x in {first, last}
    ]
    for y in {low, high}:
        labels.append(
            _label(_LEFT - 8, _scaled(y, low, high, _BOTTOM, _TOP) + 4, f"{y:.3g}", "end")
        )
    line = " ".join(f"{x},{y}" for x, y in points)
    dots = (f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in points if len(points) <= _MAX_DOTS)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="305" height="192" role="img">'
        f'<path d="M{_LEFT - 5} {_TOP - 5}V{_BOTTOM + 5}H{_RIGHT + 5}" fill="none" stroke="gray"/>'
        f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="2"/>'
        f'<g fill="#0072b2">{"".join(dots)}</g>'
        f'<g fill="currentColor" font-size="12">{"".join(labels)}</g></svg>'
    )


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _scaled(value: float, low: float, high: float, start: int, end: int) -> float:
    share = (value - low) / (high - low) if high > low else 0.5
    return round(start + share * (end - start), 1)
