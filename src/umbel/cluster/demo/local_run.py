"""A user's own app on real nodes of this machine, with delayed links."""

import itertools
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import tomli_w

from umbel.cluster.api import cluster_status
from umbel.cluster.demo.local_cluster import LocalCluster
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.results import LocalRun
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import InputError, RunError
from umbel.files import File, parse_json
from umbel.fleet.file import read_fleet
from umbel.fleet.links import fill_gaps
from umbel.flower.app.project import Project
from umbel.profiling.machine import usable_cores
from umbel.runs.disk import write_whole
from umbel.runs.events import Failure, Notice, Round, Start, from_record
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runtime.processes import describe_exit
from umbel.units import parse_seconds, whole_number

Delays = dict[str, dict[str, LinkDelay]]
"""For each node, its links to the others."""

_MAX_NODES = 50
_USUAL_NODES = 4
_MAX_RTT_SECONDS = 0.5  # etcd holds no election over slower links
_LOOK_SECONDS = 0.1
_RUN_CONFIG = "_run-config.toml"  # no node's name begins like this


def equal_delays(nodes: int | None, latency: float | str | None) -> Delays:
    """Nodes that are all the same round trip apart."""
    count = whole_number(_USUAL_NODES if nodes is None else nodes, "--nodes", most=_MAX_NODES)
    seconds = 0 if latency is None else parse_seconds(latency, "--latency", allow_zero=True)
    _check_reach(seconds, f'--latency is "{latency}"')
    names = [f"node-{number}" for number in range(count)]
    return {name: {to: LinkDelay(seconds) for to in names if to != name} for name in names}


def fleet_delays(file: File, unit: str | None, nodes: int | None, observer: Observer) -> Delays:
    """The links that a fleet has at its start."""
    fleet = read_fleet(file, unit)
    if nodes is not None:
        fleet = fleet.scaled_to(whole_number(nodes, "--nodes", most=_MAX_NODES), "--nodes")
    if fleet.size > _MAX_NODES:
        raise InputError(
            f"{fleet.source} has {fleet.size:,} devices, and each would be a process here; "
            f"give --nodes, up to {_MAX_NODES}"
        )
    links, names = fleet.measured_links(0), fleet.names
    rtt_seconds = fill_gaps(links.rtt_seconds)
    delays: Delays = {name: {} for name in names}
    for i, j in itertools.permutations(range(fleet.size), 2):
        delay = LinkDelay(
            *(float(f[i, j]) for f in (rtt_seconds, links.jitter_seconds, links.loss))
        )
        where = f"in {fleet.source}, the link from {names[i]} to {names[j]}"
        if delay.loss == 1:
            raise InputError(f"{where} is down; give it a latency")
        _check_reach(delay.rtt_seconds, f"{where} takes {delay.rtt_seconds:.3g} s")
        delays[names[i]][names[j]] = delay
    remarks, devices = list(fleet.remarks), fleet.devices
    if (
        np.isfinite([devices.example_seconds, devices.uplink_bps, devices.downlink_bps]).any()
        or (np.array([devices.speed, devices.availability, 1 - devices.dropout]) != 1).any()
        or fleet.epoch_at(0) != fleet.epoch_at(math.inf)
        or fleet.first_aggregator
    ):
        remarks.append(
            f"of {fleet.source}, only the names and the first round trips, jitter and loss are used"
        )
    for text in remarks:
        observer.noticed(Notice(round=0, text=text, is_warning=False))
    return delays


def _check_reach(rtt_seconds: float, what: str) -> None:
    if rtt_seconds > _MAX_RTT_SECONDS:
        raise InputError(f'{what}; give a round trip of up to 500ms, with its unit, as in "80ms"')


def found(
    cluster: LocalCluster,
    delays: Delays,
    voters: int | None,
    ledger: str | None,
    observer: Observer,
) -> None:
    """Write the nodes' folders, and lay their links."""
    if ledger is None and not shutil.which("etcd"):
        ledger = "sqlite"
        text = (
            "etcd is not installed, so the ledger is a file, and commits are quicker than with it"
        )
        observer.noticed(Notice(round=0, text=text, is_warning=False))
    proxy = cluster.init_behind_proxy(list(delays), voters=voters, ledger=ledger or "etcd")
    proxy.links = {(name, to): delay for name, row in delays.items() for to, delay in row.items()}


def rehearse(
    cluster: LocalCluster,
    names: Sequence[str],
    project: Project,
    flags: Sequence[str],
    observer: Observer,
) -> LocalRun:
    """Start every node with `flags`, and follow them to their end."""
    write_whole(
        config := cluster.directory / _RUN_CONFIG, [tomli_w.dumps(project.overrides).encode()]
    )
    for name in names:
        # All will come or fail, however slowly they start on shared cores.
        cluster.start(
            name,
            "--app",
            project.directory,
            "--run-config",
            config.absolute(),
            "--wait-for-all",
            "1h",
            *flags,
        )
    observer.started(
        Start(
            app=project.name,
            clients=len(names),
            cores=usable_cores(),
            memory_bytes=psutil.virtual_memory().total,
        )
    )
    logs = f"the nodes are starting; what each prints goes to {cluster.log_path('NAME')}"
    observer.noticed(Notice(round=0, text=logs, is_warning=False))
    follower = _Follower(cluster, observer)
    follower.follow()
    return LocalRun(
        rounds=tuple(follower.rounds),
        round_seconds=follower.round_seconds(),
        status=cluster_status(cluster.directory / names[0]),
        folder=cluster.directory,
    )


class _Follower:
    """Passes on what the nodes record. Each record is read once, since they need the cores."""

    def __init__(self, cluster: LocalCluster, observer: Observer) -> None:
        self.rounds: list[Round] = []
        self._cluster = cluster
        self._observer = observer
        self._offsets = dict.fromkeys(cluster.processes, 0)
        self._epoch = 0
        self._ends: list[float] = []
        self._first_commit_seconds = 0.0

    def follow(self) -> None:
        while True:
            codes = {name: process.poll() for name, process in self._cluster.processes.items()}
            news = [event for name in codes for event in self._news_of(name)]
            for event in sorted(news, key=lambda event: event["at"]):
                self._take(event)
            if failed := next((name for name, code in codes.items() if code), None):
                raise self._error_of(failed)
            if None not in codes.values():
                return
            time.sleep(_LOOK_SECONDS)

    def round_seconds(self) -> tuple[float, ...]:
        first = [finished.wall_seconds + self._first_commit_seconds for finished in self.rounds[:1]]
        later = (end - before for before, end in itertools.pairwise(self._ends))
        return tuple(round(seconds, 3) for seconds in (*first, *later))

    def _news_of(self, name: str) -> Iterator[dict[str, Any]]:
        path = RunFolder(NodeRunFolder(self._cluster.directory / name, "default").path).events_path
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offsets[name])
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._offsets[name] += len(line)
                yield parse_json(line)

    def _take(self, event: Mapping[str, Any]) -> None:
        match event["event"]:
            case "term" if event["epoch"] > self._epoch:
                self._epoch = event["epoch"]
                self._observer.noticed(
                    Notice(round=len(self.rounds), text=event["reason"], is_warning=False)
                )
            case "commit" if event["round"] == 1:
                self._first_commit_seconds = event["seconds"]
            case "round" if event["round"] > (self.rounds[-1].round if self.rounds else 0):
                self._ends.append(event["at"])
                self.rounds.append(from_record(Round, event))
                self._observer.round_ended(self.rounds[-1])
            case "notice":
                self._observer.noticed(from_record(Notice, event))
            case "failure":
                self._observer.client_failed(from_record(Failure, event))

    def _error_of(self, name: str) -> InputError | RunError:
        code, log = self._cluster.processes[name].returncode, self._cluster.log_path(name)
        _, found, said = f"\n{log.read_text(errors='replace')}".rpartition("\nerror: ")
        # A node's last line tells how to go on, which only real devices can.
        text = re.sub(r"\nTo .*, mend the cause, .*", "", said.strip())
        error = (InputError if code == 2 else RunError)(
            text if found and code > 0 else f"{name} {describe_exit(code)}"
        )
        error.add_note(f"All that {name} printed is in {log}. To try again, give a new folder.")
        return error
