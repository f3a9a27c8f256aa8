"""Merges the views of several nodes into one `ClusterStatus`. There is no I/O here."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from umbel.cluster.membership.roster import Member, Roster
from umbel.cluster.results import ClusterStatus, NodeStatus
from umbel.cluster.state.records import MeasuredLink, NodeProfile, NodeView, TelemetryTable
from umbel.cluster.telemetry.latency import mean_rtts
from umbel.cluster.telemetry.profiles import warmup_seconds


def status_of(
    roster: Roster, live: Mapping[str, NodeView], stored: NodeView | None
) -> ClusterStatus:
    """Use the freshest of the `live` views, which voters have sent, or else the `stored` one."""
    view = max(live.values(), key=_freshness, default=stored)
    table, term, ending = (
        (view.table, view.term, view.ending) if view else (TelemetryTable(), None, None)
    )
    names = [member.name for member in roster.members]
    means = mean_rtts(table.links, names)
    heard = {name for other in live.values() for name in other.heard}
    online = {*live, *(table.online if view and view.is_aggregator else heard)}

    def describe(member: Member) -> NodeStatus:
        name, is_aggregator = member.name, term and term.node == member.name
        profile = table.profiles.get(name, NodeProfile())
        rates: dict[str, Any] = {
            "uplink_bps": table.overheads.uplink_bps.get(name, profile.uplink_bps),
            "downlink_bps": table.overheads.downlink_bps.get(name, profile.downlink_bps),
        }
        version = live[name].manifest.version if name in live else table.versions.get(name)
        return NodeStatus(
            name=name,
            partition=member.partition,
            role="aggregator" if is_aggregator else "voter" if member.is_voter else "client",
            address=member.address and str(member.address),
            is_online=name in online,
            waiting=live[name].waiting if name in live else None,
            mean_latency_ms=_ms(means[name]) or None,
            overhead_seconds=table.overheads.call_seconds.get(name),
            warmup_seconds=warmup_seconds(profile),
            umbel_version=version.umbel if version else None,
            flower_version=version.flower if version else None,
            protocol=version.protocol if version else None,
            oldest_protocol=version.oldest_protocol if version else None,
            **profile.model_dump(exclude={"evaluations", "first_train_seconds"}) | rates,
        )

    def matrix(
        figure: Callable[[MeasuredLink], float | None],
    ) -> tuple[tuple[float | None, ...], ...]:
        rows = ({**table.links.get(source, {}), source: MeasuredLink()} for source in names)
        return tuple(tuple(figure(row[to]) if to in row else None for to in names) for row in rows)

    return ClusterStatus(
        aggregator=term.node if term else None,
        round=max((other.round for other in (view, *live.values()) if other), default=0),
        nodes=tuple(map(describe, roster.members)),
        run=view.manifest.run if view else None,
        epoch=term.epoch if term else 0,
        state=_state(view, is_live=bool(live)),
        is_live=bool(live),
        waiting=view.waiting if view and not ending else None,
        error=ending.error if ending else None,
        weights_sha256=ending.weights if ending else None,
        metrics=view.finished["metrics"] if view and view.finished else {},
        latency_ms=matrix(lambda link: _ms(link.rtt_seconds) if link.loss < 1 else None),
        jitter_ms=matrix(lambda link: _ms(link.jitter_seconds) if link.loss < 1 else None),
        loss=matrix(lambda link: link.loss),
        server_seconds=table.overheads.server_seconds,
        commit_seconds=table.overheads.commit_seconds,
        server_warmup_seconds=table.overheads.server_warmup_seconds,
        reached=ending.reached if ending else None,
    )


def _freshness(view: NodeView) -> tuple[int, bool, bool, int]:
    return view.term.epoch if view.term else 0, bool(view.ending), view.is_aggregator, view.round


def _state(
    view: NodeView | None, *, is_live: bool
) -> Literal["new", "training", "waiting", "stopped", "done", "failed"]:
    if not view:
        return "new"
    if view.ending:
        return "failed" if view.ending.error else "done"
    if not is_live:
        return "stopped"
    return "training" if view.is_aggregator and not view.waiting else "waiting"


def _ms(seconds: float) -> float | None:
    return round(seconds * 1000, 3) if math.isfinite(seconds) else None
