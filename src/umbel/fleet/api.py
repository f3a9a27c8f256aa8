"""The public functions for fleets. numpy is imported only when one is called."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.fleet.ping import read_pings
from umbel.memory import check_memory
from umbel.units import parse_seconds

_BYTES_PER_MEAN = 40  # a float in a tuple
_MIN_MS = 0.001  # zero would mean "not measured"


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetSummary:
    """A fleet at one simulated time."""

    nodes: tuple[str, ...]
    latency_ms: tuple[tuple[float | None, ...], ...] | None
    """A row for each node that measured, with None for a gap or a link that is down. None for a
    fleet of more than 3,000 nodes."""
    mean_latency_ms: tuple[float | None, ...]
    """Each node's mean round trip to the others, or None if no node reaches it."""
    best_aggregator: str
    """The node with the lowest mean round trip."""
    first_aggregator: str | None
    """The node that aggregates first, or None if a server outside the fleet aggregates."""
    devices: tuple[dict[str, object], ...]
    """The figures of each kind of device, in base units, with None for those that are not given."""
    remarks: tuple[str, ...]
    """What had to be assumed to read the file."""
    server_seconds: float | None = None
    commit_seconds: float | None = None
    """The time that each round takes beyond its calls, if the fleet gives it."""
    server_warmup_seconds: float | None = None
    """How much longer those take in the first round."""
    online_by_hour: tuple[float, ...] | None = None
    """If a device has a daily cycle or a trace: how many nodes are online on average at this time,
    and after each of the next 23 hours."""


def describe_fleet(fleet: File, *, unit: str | None = None, at: float | str = 0) -> FleetSummary:
    """Read a fleet file, a bare latency matrix or a preset.

    Args:
        fleet: The file, or the name of a preset.
        unit: "ms" or "s", for a matrix that does not say. By default it is inferred.
        at: The simulated time to look at, for latencies and availability that change.

    Raises:
        InputError: The file is wrong.
    """
    import numpy as np

    from umbel.fleet.file import read_fleet
    from umbel.fleet.links import MAX_TABLE_NODES

    moment = parse_seconds(at, "--at", allow_zero=True)
    found = read_fleet(fleet, unit)
    means, table = found.mean_latencies(moment), None
    if found.size <= MAX_TABLE_NODES:
        links = found.measured_links(moment)
        table = tuple(map(in_ms, np.where(links.loss == 1, np.nan, links.rtt_seconds).tolist()))
    first = found.first_aggregator
    check_memory(found.size * _BYTES_PER_MEAN, found.source)
    mean_latency_ms = in_ms(map(float, means))
    hours = (float(found.online_chances(moment + 3600 * hour).sum()) for hour in range(24))
    return FleetSummary(
        nodes=found.names,
        latency_ms=table,
        mean_latency_ms=mean_latency_ms,
        best_aggregator=found.names[int(means.argmin())],
        first_aggregator=None if first is None else found.names[first],
        devices=tuple(kind.summary(moment) for kind in found.kinds),
        remarks=found.remarks,
        server_seconds=found.server_seconds,
        commit_seconds=found.commit_seconds,
        server_warmup_seconds=found.server_warmup_seconds,
        online_by_hour=tuple(hours) if found.timetable else None,
    )


def in_ms(seconds: Iterable[float]) -> tuple[float | None, ...]:
    """Convert round trips to milliseconds, with None for one that is not known."""
    return tuple(round(value * 1000, 6) if math.isfinite(value) else None for value in seconds)


def import_pings(
    captures: Iterable[tuple[str, File]],
    *,
    names: Mapping[str, str] | None = None,
) -> str:
    """Turn saved output of `ping` into the text of a fleet file. Nothing is sent anywhere.

    Args:
        captures: Pairs of the node that ran `ping` and its output file, which may hold many runs.
        names: The node's name for each host or address that was pinged, where they differ.

    Raises:
        InputError: A file is wrong.
    """
    import tomli_w

    from umbel.fleet.file import FORMAT_VERSION
    from umbel.fleet.links import MAX_TABLE_NODES

    names, used = names or {}, set()
    links: dict[tuple[str, str], dict[str, str]] = {}
    seen: set[str] = set()
    for source, file in captures:
        for ping in read_pings(user_path(file, "a capture")):
            used |= {ping.target, ping.address}
            target = names.get(ping.target) or names.get(ping.address or "") or ping.target
            if (source, target) in links:
                raise InputError(
                    f'{file} has a second ping from "{source}" to "{target}"; keep one of them, '
                    "or say which node ran it, as in NODE=FILE"
                )
            seen |= {source, target}
            if len(seen) > MAX_TABLE_NODES:
                raise InputError(
                    f"with {file}, there are over {MAX_TABLE_NODES:,} nodes, the most for a fleet "
                    "with links; give a part of it"
                )
            if source != target:
                link = links[source, target] = {"from": source, "to": target}
                if ping.rtt_ms is not None:
                    link["latency"] = f"{max(ping.rtt_ms, _MIN_MS):.6g}ms"
                    link["jitter"] = f"{ping.jitter_ms:.6g}ms"
                link["loss"] = f"{ping.loss * 100:.6g}%"
    if unused := sorted(set(names) - used):
        raise InputError(f'--name: no capture has a ping of "{unused[0]}"; mend the address')
    if not links:
        raise InputError("no capture has a ping from one node to another")
    nodes = dict.fromkeys([source for source, _ in links] + [target for _, target in links])
    parts = [f"format = {FORMAT_VERSION}\n"]
    parts += ["[[device]]\n" + tomli_w.dumps({"name": node}) for node in nodes]
    parts += ["[[link]]\n" + tomli_w.dumps(link) for link in links.values()]
    return "\n".join(parts)


def fleet_presets() -> dict[str, str]:
    """The fleets that come with Umbel: each one's name, and the text of its file."""
    from umbel.fleet.file import PRESETS, preset_names

    return {name: (PRESETS / f"{name}.toml").read_text(encoding="utf-8") for name in preset_names()}
