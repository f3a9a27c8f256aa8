"""What each client used."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.report.charts import BLUE, axis, time_unit, whole_ticks
from umbel.report.parts import Column, Drawing, Finding, Listing, Paragraph, Part, Section, Unit
from umbel.report.runs.census import MAX_LISTED, Census
from umbel.report.runs.run import Run
from umbel.report.runs.words import FEW, few_clients, listed, percent
from umbel.units import MB, format_bytes, format_seconds

_STANDS_OUT = 3  # times the median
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


def findings(run: Run, census: Census) -> Iterator[Finding]:
    """The clients that stand out, in their time or in their memory."""
    if not census.calls.any():
        return
    busy, usual = census.busy_seconds, float(np.nanmedian(census.mean_seconds))
    is_slow = census.mean_seconds > _STANDS_OUT * usual
    is_slow &= 10 * busy >= busy.max(where=is_slow, initial=0)  # else it only rides along
    slow = [index for index in np.argsort(-busy * is_slow, kind="stable")[:FEW] if is_slow[index]]
    if slow and (share := busy[slow].sum() / busy.sum()) >= _NOTABLE_SHARE:
        names = listed([run.name(client) for client in census.clients[slow].tolist()])
        mean = format_seconds(busy[slow].sum() / census.calls[slow].sum())
        whole = "training time" if census.profiled else "time"
        yield Finding(
            f"{few_clients(len(slow))} took {percent(share)} of the workers' {whole}: "
            f"{names}, at {mean} a call against a median of {format_seconds(usual)}."
        )
    ram = census.peak_ram_bytes
    if np.nanmax(ram) > max(_STANDS_OUT * np.nanmedian(ram), _NOTABLE_BYTES):
        name = listed([run.name(int(census.clients[np.nanargmax(ram)]))])
        yield Finding(
            f"The most memory went to {name}: {format_bytes(np.nanmax(ram))}, against a median "
            f"of {format_bytes(np.nanmedian(ram))}."
        )


def section(run: Run, census: Census) -> Section:
    """How time and memory are spread, and a row for each client."""
    parts: list[Part] = []
    if census.calls.any():
        unit, seconds = time_unit(np.nanmax(census.mean_seconds))
        call = "Mean time to train" if census.profiled else "Mean time of a call"
        parts.append(_histogram(call, f"Wall time, {unit}", census.mean_seconds / seconds))
        parts.append(_histogram("Peak memory", "RAM, MB", census.peak_ram_bytes / MB))
    elif not run.nodes:
        parts.append(Paragraph("No call has been profiled."))
    if len(census.clients):
        parts.append(_listing(run, census))
    return Section("Client profiles", parts)


def _histogram(title: str, label: str, values: NDArray[np.float64]) -> Drawing:
    values = values[~np.isnan(values)]
    counts, edges = np.histogram(values, _BINS, (0, float(values.max()) or 1))
    bars = {
        "type": "bar",
        "x": ((edges[:-1] + edges[1:]) / 2).tolist(),
        "y": counts.tolist(),
        "marker": {"color": BLUE},
        "hovertemplate": "%{y:,} near %{x:.3~r}<extra></extra>",
    }
    is_lopsided = counts.max() > 100 * counts[counts > 0].min()  # the rare ones matter most
    ticks = {"dtick": 1} if is_lopsided else whole_ticks([0, int(counts.max())])
    layout = {
        "xaxis": axis(label),
        "yaxis": axis("Clients", is_log=bool(is_lopsided)) | ticks,
        "bargap": 0.08,
        "height": 240,
    }
    return Drawing(title=title, traces=[bars], layout=layout, is_narrow=True)


def _listing(run: Run, census: Census) -> Listing:
    rows = np.sort(np.argsort(-census.busy_seconds, kind="stable")[:MAX_LISTED])
    clients = census.clients[rows].tolist()
    figures: list[tuple[str, Unit, NDArray[Any]]] = [
        ("Late", "count", census.late),
        ("Failed calls", "count", census.failures),
        ("Waited for", "seconds", np.where(census.rounds_waited, census.waited_seconds, np.nan)),
        ("Mean time", "seconds", census.mean_seconds),
        ("CPU load", "share", census.cpu_load),
        ("Peak RAM", "bytes", census.peak_ram_bytes),
        ("GPU load", "share", census.gpu_load),
        ("Peak VRAM", "bytes", census.peak_vram_bytes),
    ]
    names = [run.given_name(client) for client in clients]
    columns = [
        Column("Client", "id", clients),
        *[Column("Name", "text", names)] * any(names),
        Column("Asked", "count", census.asked[rows].tolist()),
        Column("Took part", "count", census.used[rows].tolist()),
        *(
            Column(h, unit, _short(values[rows]))
            for h, unit, values in figures
            if (values > 0).any()
        ),
        *_node_columns(run, clients),
    ]
    headings = [column.heading for column in columns]
    order = [headings.index(h) for h in ("Waited for", "Mean time") if h in headings]
    notes = [
        "Click a heading to sort.",
        *['"Waited for" adds up the training that ended with this client\'s answer.']
        * ("Waited for" in headings),
        *["Time, load and memory are those of its training on a worker."] * bool(census.profiled),
        *[f"Of {run.clients:,} clients, the {len(rows):,} busiest that were called are listed."]
        * (len(rows) < run.clients),
    ]
    return Listing(
        title="Each client",
        caption=" ".join(notes),
        columns=columns,
        sorted_by=next(iter(order), None),
    )


def _node_columns(run: Run, clients: list[int]) -> Iterator[Column]:
    nodes = {node.partition: node for node in run.nodes}
    for key, (heading, unit) in _NODE_FIGURES.items():
        if any(getattr(node, key) is not None for node in run.nodes):
            yield Column(heading, unit, [getattr(nodes.get(c), key, None) for c in clients])


def _short(values: NDArray[Any]) -> list[Any]:
    """Four digits are more than the page shows, and keep it small."""
    if values.dtype.kind == "i":
        return list(values.tolist())
    return [float(f"{value:.4g}") if value == value else None for value in values.tolist()]
