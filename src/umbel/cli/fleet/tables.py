"""Prints a fleet's devices and latencies as tables in the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.table import Table

from umbel.cli.layout import add_row, new_table, show
from umbel.fleet.api import FleetSummary
from umbel.units import format_bytes, format_count, format_rate, format_seconds

_Row = Sequence[float | None]

_MAX_COLUMNS = 8
_MAX_ROWS = 10
_HOURS_PER_COLUMN = 3
_MAX_DEVICE_ROWS = 1000
_FIGURES: dict[str, tuple[str, Callable[[Any], str], object]] = {
    "example_seconds": ("An example", format_seconds, None),
    "evaluation_seconds": ("To evaluate", format_seconds, None),
    "overhead_seconds": ("Overhead", format_seconds, None),
    "warmup_seconds": ("Warm-up", format_seconds, None),
    "speed": ("Speed", "{:g}x".format, 1),
    "ram_bytes": ("RAM", format_bytes, None),
    "flash_bytes": ("Flash", format_bytes, None),
    "uplink_bps": ("Uplink", format_rate, None),
    "downlink_bps": ("Downlink", format_rate, None),
    "snr_up_db": ("SNR up", "{:g} dB".format, None),
    "snr_down_db": ("SNR down", "{:g} dB".format, None),
    "latency_seconds": ("Latency", format_seconds, 0),
    "jitter_seconds": ("Jitter", format_seconds, 0),
    "loss": ("Loss", lambda share: f"{share * 100:g}%", 0),
    "availability": ("Online", lambda share: f"{share * 100:.3g}%", 1),
    "dropout": ("Dropout", lambda share: f"{share * 100:g}%", 0),
}
"""Each figure's heading, formatter and default. A column of nothing but defaults is left out."""


def print_fleet(fleet: FleetSummary) -> None:
    """Print a fleet's devices, and its latencies too if one of the nodes aggregates."""
    first, devices = fleet.first_aggregator, _device_table(fleet.devices)
    role = "a server outside them aggregates" if first is None else f"{first} aggregates first"
    parts: list[Table | str] = [devices] if devices else []
    if fleet.online_by_hour:
        parts += [_schedule_table(fleet.devices), _hours_table(fleet.online_by_hour)]
    costs = {"the server's own work": fleet.server_seconds, "its commit": fleet.commit_seconds}
    if given := [f"{format_seconds(time)} for {what}" for what, time in costs.items() if time]:
        parts.append(f"Each round also takes {' and '.join(given)}.")
    if fleet.server_warmup_seconds:
        parts.append(f"The first round takes {format_seconds(fleet.server_warmup_seconds)} more.")
    if first is not None and fleet.latency_ms is not None:
        gaps = sum(row.count(None) for row in fleet.latency_ms)
        lack = f"{format_count(gaps, 'link')} not measured, or down\n" if gaps else ""
        parts.append(latency_table(fleet.nodes, fleet.latency_ms, fleet.mean_latency_ms))
        parts.append(f"{lack}Best aggregator: {fleet.best_aggregator}")
    show(f"{format_count(len(fleet.nodes), 'node')}; {role}", *parts)


def _device_table(devices: tuple[Mapping[str, Any], ...]) -> Table | None:
    shown = [
        key
        for key, (*_, default) in _FIGURES.items()
        if any(device[key] != default for device in devices)
    ]
    if not shown:
        return None
    table = new_table("Device", "Count", *(_FIGURES[key][0] for key in shown))
    for device in devices[:_MAX_DEVICE_ROWS]:
        given = {**device} | ({} if device["example_seconds"] is None else {"speed": None})
        figures = ("" if given[k] is None else _FIGURES[k][1](given[k]) for k in shown)
        add_row(table, device["name"], f"{device['count']:,}", *figures)
    if len(devices) > _MAX_DEVICE_ROWS:
        table.add_row(f"({len(devices) - _MAX_DEVICE_ROWS:,} more, with --json)", style="dim")
    return table


def _schedule_table(devices: tuple[Mapping[str, Any], ...]) -> Table:
    table = new_table("Device")
    table.add_column("Is online")
    for device in [device for device in devices if device["schedule"]][:_MAX_DEVICE_ROWS]:
        add_row(table, device["name"], _describe_schedule(device["schedule"]))
    return table


def _describe_schedule(schedule: Mapping[str, Any]) -> str:
    if "daily" in schedule:
        hours, minutes = divmod(int(schedule["start_seconds"] // 60), 60)
        text = (
            f"daily {', '.join(schedule['daily'])} in {schedule['time_zone']}, "
            f"where a run begins at {hours:02}:{minutes:02}"
        )
    else:
        text = (
            f"as in {schedule['trace']}, which has "
            f"{format_count(schedule['trace_devices'], 'device')} and "
            f"{'repeats' if schedule['repeat_seconds'] else 'ends'} after "
            f"{format_seconds(schedule['trace_seconds'])}"
        )
    spread = schedule["spread_seconds"]
    return f"{text}; spread {format_seconds(spread)}" if spread else text


def _hours_table(counts: Sequence[float]) -> Table:
    hours = range(0, len(counts), _HOURS_PER_COLUMN)
    table = new_table("Hours later", *map(str, hours))
    add_row(table, "Nodes online", *(f"{counts[hour]:,.0f}" for hour in hours))
    return table


def latency_table(nodes: Sequence[str], rows: Sequence[_Row], means: _Row) -> Table:
    """A table of all round trips, or a ranking of the nodes if there are too many columns."""
    if len(nodes) > _MAX_COLUMNS:
        return _ranking(nodes, rows, means)
    table = new_table("Round trip, ms", *nodes, "Mean")
    for index, (name, row) in enumerate(zip(nodes, rows, strict=True)):
        cells = ("" if column == index else _ms(value) for column, value in enumerate(row))
        add_row(table, name, *cells, _ms(means[index]))
    return table


def _ranking(nodes: Sequence[str], rows: Sequence[_Row], means: _Row) -> Table:
    """A table of the nodes with the lowest and the highest mean round trips."""
    order = sorted(range(len(means)), key=lambda node: (means[node] is None, means[node]))
    table = new_table("Round trip, ms", "Mean", "Nearest", "Farthest")
    for place, node in enumerate(order):
        if min(place, len(order) - 1 - place) < _MAX_ROWS // 2:
            known = [ms for other, ms in enumerate(rows[node]) if other != node and ms is not None]
            figures = (means[node], min(known, default=None), max(known, default=None))
            add_row(table, nodes[node], *map(_ms, figures))
        elif place == _MAX_ROWS // 2:
            table.add_row(f"({len(order) - _MAX_ROWS:,} more)", style="dim")
    return table


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
