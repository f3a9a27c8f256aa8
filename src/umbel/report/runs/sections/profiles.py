"""The section on client profiles: the time and memory that each client used."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.report.charts import BLUE, axis, integer_ticks, time_unit
from umbel.report.parts import Column, Drawing, Finding, Listing, Paragraph, Part, Section, Unit
from umbel.report.runs.client_statistics import MAX_LISTED, ClientStatistics
from umbel.report.runs.run import RunData
from umbel.report.runs.wording import MAX_NAMED_CLIENTS, few_clients, join_names, percent
from umbel.units import MB, format_bytes, format_seconds

_OUTLIER_RATIO = 3  # times the median
_NOTABLE_SHARE = 0.25
_NOTABLE_BYTES = 50 * MB
_BINS = 40
_NODE_FIGURES: dict[str, tuple[str, Unit]] = {
    "train_seconds": ("Time to train", "seconds"),
    "cpu_load": ("CPU load", "share"),
    "peak_ram_bytes": ("Peak RAM", "bytes"),
    "cores": ("Cores", "count"),
    "uplink_bps": ("Uplink", "rate"),
    "downlink_bps": ("Downlink", "rate"),
}


def findings(run: RunData, stats: ClientStatistics) -> Iterator[Finding]:
    """Name the clients that took far more time or memory than the median."""
    if not stats.calls.any():
        return
    busy, usual = stats.busy_seconds, float(np.nanmedian(stats.mean_seconds))
    is_slow = stats.mean_seconds > _OUTLIER_RATIO * usual
    # A client with under a tenth of the slowest one's total time is not worth naming beside it.
    is_slow &= 10 * busy >= busy.max(where=is_slow, initial=0)
    slow = [
        index
        for index in np.argsort(-busy * is_slow, kind="stable")[:MAX_NAMED_CLIENTS]
        if is_slow[index]
    ]
    if slow and (share := busy[slow].sum() / busy.sum()) >= _NOTABLE_SHARE:
        names = join_names([run.name(client) for client in stats.clients[slow].tolist()])
        mean = format_seconds(busy[slow].sum() / stats.calls[slow].sum())
        whole = "training time" if stats.is_training_only else "time"
        yield Finding(
            f"{few_clients(len(slow))} took {percent(share)} of the workers' {whole}: "
            f"{names}, at {mean} a call against a median of {format_seconds(usual)}."
        )
    ram = stats.peak_ram_bytes
    if np.nanmax(ram) > max(_OUTLIER_RATIO * np.nanmedian(ram), _NOTABLE_BYTES):
        name = join_names([run.name(int(stats.clients[np.nanargmax(ram)]))])
        yield Finding(
            f"The most memory went to {name}: {format_bytes(np.nanmax(ram))}, against a median "
            f"of {format_bytes(np.nanmedian(ram))}."
        )


def section(run: RunData, stats: ClientStatistics) -> Section:
    """Draw histograms of time and memory, and a table with a row for each client."""
    parts: list[Part] = []
    if stats.calls.any():
        unit, seconds = time_unit(np.nanmax(stats.mean_seconds))
        call = "Mean time to train" if stats.is_training_only else "Mean time of a call"
        parts.append(_histogram(call, f"Time per call, {unit}", stats.mean_seconds / seconds))
        parts.append(_histogram("Peak memory", "RAM, MB", stats.peak_ram_bytes / MB))
    elif not run.nodes:
        parts.append(Paragraph("No call has been profiled."))
    if len(stats.clients):
        parts.append(_listing(run, stats))
    return Section("Client profiles", parts)


def _histogram(title: str, label: str, values: Floats) -> Drawing:
    values = values[~np.isnan(values)]
    counts, edges = np.histogram(values, _BINS, (0, float(values.max()) or 1))
    bars = {
        "type": "bar",
        "x": ((edges[:-1] + edges[1:]) / 2).tolist(),
        "y": counts.tolist(),
        "marker": {"color": BLUE},
        "hovertemplate": "%{y:,} near %{x:.3~r}<extra></extra>",
    }
    is_lopsided = counts.max() > 100 * counts[counts > 0].min()  # a log axis shows outliers
    ticks = {"dtick": 1} if is_lopsided else integer_ticks([0, int(counts.max())])
    layout = {
        "xaxis": axis(label),
        "yaxis": axis("Clients", is_log=bool(is_lopsided)) | ticks,
        "bargap": 0.08,
        "height": 240,
    }
    return Drawing(title=title, traces=[bars], layout=layout, is_narrow=True)


def _listing(run: RunData, stats: ClientStatistics) -> Listing:
    rows = np.sort(np.argsort(-stats.busy_seconds, kind="stable")[:MAX_LISTED])
    clients = stats.clients[rows].tolist()
    figures: list[tuple[str, Unit, NDArray[Any]]] = [
        ("Late", "count", stats.late),
        ("Failed calls", "count", stats.failures),
        ("Waited for", "seconds", np.where(stats.rounds_waited, stats.waited_seconds, np.nan)),
        ("Mean time", "seconds", stats.mean_seconds),
        ("CPU load", "share", stats.cpu_load),
        ("Peak RAM", "bytes", stats.peak_ram_bytes),
        ("GPU load", "share", stats.gpu_load),
        ("Peak VRAM", "bytes", stats.peak_vram_bytes),
    ]
    columns = [Column("Client", "id", clients)]
    if any(names := [run.given_name(client) for client in clients]):
        columns.append(Column("Name", "text", names))
    columns += [
        Column("Asked", "count", stats.asked[rows].tolist()),
        Column("Took part", "count", stats.used[rows].tolist()),
        *(
            Column(h, unit, _rounded(values[rows]))
            for h, unit, values in figures
            if (values > 0).any()
        ),
        *_node_columns(run, clients),
    ]
    headings = [column.heading for column in columns]
    order = [headings.index(h) for h in ("Waited for", "Mean time") if h in headings]
    notes = ["Click a heading to sort."]
    if "Waited for" in headings:
        notes.append('"Waited for" adds up the training that ended with this client\'s answer.')
    if stats.is_training_only:
        notes.append("Time, load and memory are those of its training on a worker.")
    if len(rows) < run.clients:
        notes.append(
            f"Of {run.clients:,} clients, the {len(rows):,} busiest that were called are listed."
        )
    return Listing(
        title="Each client",
        caption=" ".join(notes),
        columns=columns,
        sorted_by=next(iter(order), None),
    )


def _node_columns(run: RunData, clients: list[int]) -> Iterator[Column]:
    nodes = {node.partition: node for node in run.nodes}
    for key, (heading, unit) in _NODE_FIGURES.items():
        if any(getattr(node, key) is not None for node in run.nodes):
            yield Column(heading, unit, [getattr(nodes.get(c), key, None) for c in clients])


def _rounded(values: NDArray[Any]) -> list[Any]:
    """Round to four digits, which is more than the page shows and keeps the file small."""
    if values.dtype.kind == "i":
        return list(values.tolist())
    return [float(f"{value:.4g}") if value == value else None for value in values.tolist()]
