"""Reads a run from the folder of one cluster node. It needs no other node and no private key."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from umbel.cluster.admin.status import status_of
from umbel.cluster.membership.node_folder import ROSTER, read_roster
from umbel.cluster.results import ClusterStatus
from umbel.cluster.state.manifest import PROTOCOL
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_bytes
from umbel.report.runs.readers.events import (
    FailureLine,
    LatencyLine,
    LoggedEvents,
    NoticeLine,
    RoundLine,
    TermLine,
)
from umbel.report.runs.run import WALL, AggregatorMove, RunData
from umbel.runs.folder import RunFolder
from umbel.units import format_count


def read_node(path: Path, run: str | None, label: str) -> RunData:
    """Read the run named `run`, or the node's latest if that is None."""
    home = NodeRunFolder(path, run) if run else NodeRunFolder.latest(path)
    if home is None:
        raise InputError(f"{path} has not taken part in a run; start it with `umbel node`")
    if (view := home.read_view()) is None:
        raise InputError(f"cannot read status.json in {home.path}; give another node's folder")
    _, roster = read_roster(path / ROSTER, read_bytes(path / "ca.crt", CREDENTIAL))
    status, names, remarks = status_of(roster, {}, view), roster.names, list[str]()
    events = LoggedEvents(RunFolder(home.path).events_path, remarks)
    rounds, terms = events.rounds(), events.of(TermLine)
    if (missed := view.round - len(rounds)) > 0:
        remarks.append(
            f"This node did not hear of {missed:,} of {format_count(view.round, 'round')}, so "
            "they are left out. An aggregator's folder has all of its own."
        )
    began = _start_time(rounds, terms)
    settings = {
        name.replace("the run config's", "run config:"): value.strip('"')
        for name, value in (view.manifest.shared | view.manifest.rules).items()
        if name != PROTOCOL
    }
    return RunData(
        label=label,
        folder=home.path,
        app=settings.pop("the app's name", ""),
        began=_format_date(began),
        state="unfinished" if not view.ending else "failed" if status.error else "done",
        error=status.error,
        settings={"--run": view.manifest.run, **settings},
        clients=len(names),
        given_name=dict(enumerate(names)).get,
        rounds=rounds,
        clock=WALL,
        elapsed_seconds=[max((line.at or began) - began, 0) for line in rounds],
        failures=events.of(FailureLine),
        notices=events.of(NoticeLine),
        latencies=_latencies(status),
        moves=list(_moves(events.lines)),
        nodes=status.nodes,
        remarks=remarks,
    )


def _start_time(rounds: Sequence[RoundLine], terms: Sequence[TermLine]) -> float:
    """Return when round 1 began, or when the first term did if the node missed that round.

    The wait for nodes to start is left out, because it would dominate a comparison of short runs.
    """
    if rounds and (not terms or (rounds[0].round == 1 and rounds[0].at)):
        return (rounds[0].at or 0) - rounds[0].wall_seconds
    return terms[0].at if terms else 0


def _format_date(timestamp: float) -> str:
    if not 0 < timestamp < 1e11:
        return ""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(timestamp))


def _latencies(status: ClusterStatus) -> list[LatencyLine]:
    if all(node.mean_latency_ms is None for node in status.nodes):
        return []
    table = LatencyLine(
        round=status.round,
        nodes=[node.partition for node in status.nodes],
        latency_ms=[list(row) for row in status.latency_ms],
        mean_latency_ms=[node.mean_latency_ms for node in status.nodes],
    )
    return [table]


def _moves(lines: Sequence[object]) -> Iterator[AggregatorMove]:
    aggregator, finished = None, 0
    for line in lines:
        if isinstance(line, RoundLine):
            finished = line.round
        elif isinstance(line, TermLine):
            if aggregator and line.node != aggregator:
                yield AggregatorMove(
                    round=finished + 1, source=aggregator, target=line.node, reason=line.reason
                )
            aggregator = line.node
