"""`umbel cluster local`: runs a user's app on real nodes of this machine, with delayed links."""

import itertools
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import psutil
import tomli_w

from umbel.cluster.admin.api import cluster_status
from umbel.cluster.demo.local_cluster import LocalCluster, default_ledger
from umbel.cluster.demo.options import LocalClusterOptions
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.options import PREDICTABLE_NOISE
from umbel.cluster.results import LocalRun
from umbel.errors import InputError, RunError
from umbel.files import File, user_path
from umbel.fleet.file import read_fleet
from umbel.fleet.links import fill_gaps
from umbel.flower.app.project import Project, read_project
from umbel.profiling.machine import usable_cores
from umbel.runs.disk import write_atomically
from umbel.runs.events import Failure, Notice, Round, Start, from_record
from umbel.runs.observer import Observer
from umbel.runtime.processes import describe_exit
from umbel.units import parse_seconds, whole_number

Delays = dict[str, dict[str, LinkDelay]]
"""For each node, its links to the others."""

_LOGGED_ERROR = re.compile(r"^(\S+ ERROR \S+ umbel): error: (.*(?:\n\1\| .*)*)", re.MULTILINE)
_MAX_NODES = 50
_DEFAULT_NODES = 4
_MAX_RTT_SECONDS = 0.5  # etcd cannot elect a Raft leader over slower links
_POLL_SECONDS = 0.1
_RUN_CONFIG = "_run-config.toml"  # no node's name begins like this


def run_locally(options: LocalClusterOptions, observer: Observer) -> LocalRun:
    """Create the cluster, start its nodes, and pass their events to `observer` until all exit."""
    project = read_project(options.app, options.run_config)
    if options.fleet is None:
        delays = equal_delays(options.nodes, options.latency)
    else:
        delays = fleet_delays(options.fleet, options.unit, options.nodes, observer)
    with LocalCluster(user_path(options.directory, "the cluster")) as cluster:
        _create_cluster(cluster, delays, options, observer)
        if options.seed is not None:
            _notice(observer, PREDICTABLE_NOISE)
        _start_nodes(cluster, list(delays), project, options.node_flags)
        ram_bytes = psutil.virtual_memory().total
        observer.started(
            Start(
                app=project.name, clients=len(delays), cores=usable_cores(), memory_bytes=ram_bytes
            )
        )
        logs = cluster.log_path("NAME")
        _notice(observer, f"the nodes are starting; what each prints goes to {logs}")
        follower = _EventFollower(cluster, observer)
        follower.follow()
        status = cluster_status(cluster.directory / next(iter(delays)))
        return LocalRun(
            rounds=tuple(follower.rounds),
            round_seconds=follower.round_seconds(),
            status=status,
            folder=cluster.directory,
            reached=status.reached,
        )


def equal_delays(nodes: int | None, latency: float | str | None) -> Delays:
    """The links of nodes that are all the same round trip apart."""
    count = whole_number(_DEFAULT_NODES if nodes is None else nodes, "--nodes", maximum=_MAX_NODES)
    seconds = 0 if latency is None else parse_seconds(latency, "--latency", allow_zero=True)
    _check_rtt(seconds, f'--latency is "{latency}"')
    names = [f"node-{number}" for number in range(count)]
    return {name: {to: LinkDelay(seconds) for to in names if to != name} for name in names}


def fleet_delays(file: File, unit: str | None, nodes: int | None, observer: Observer) -> Delays:
    """The links that a fleet has at its start. The observer is told what else in it is unused."""
    fleet = read_fleet(file, unit)
    if nodes is not None:
        fleet = fleet.scaled_to(whole_number(nodes, "--nodes", maximum=_MAX_NODES), "--nodes")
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
        _check_rtt(delay.rtt_seconds, f"{where} takes {delay.rtt_seconds:.3g} s")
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
        _notice(observer, text)
    return delays


def _check_rtt(rtt_seconds: float, what: str) -> None:
    if rtt_seconds > _MAX_RTT_SECONDS:
        raise InputError(f'{what}; give a round trip of up to 500ms, with its unit, as in "80ms"')


def _notice(observer: Observer, text: str) -> None:
    observer.noticed(Notice(round=0, text=text, is_warning=False))


def _create_cluster(
    cluster: LocalCluster, delays: Delays, options: LocalClusterOptions, observer: Observer
) -> None:
    """Write the nodes' folders, and set the delays of their links."""
    if (ledger := options.ledger) is None and (ledger := default_ledger()) == "sqlite":
        _notice(
            observer,
            "etcd is not installed, so the ledger is a file, and commits are quicker than with it",
        )
    proxy = cluster.init_behind_proxy(list(delays), voters=options.voters, ledger=ledger or "etcd")
    proxy.links = {(name, to): delay for name, row in delays.items() for to, delay in row.items()}


def _start_nodes(
    cluster: LocalCluster, names: Sequence[str], project: Project, flags: Sequence[str]
) -> None:
    config = (cluster.directory / _RUN_CONFIG).absolute()
    write_atomically(config, [tomli_w.dumps(project.overrides).encode()])
    # Wait long for all: each node will connect or exit, however slowly it starts here.
    arguments = ["--app", project.directory, "--run-config", config, "--wait-for-all", "1h", *flags]
    for name in names:
        cluster.start(name, *arguments)


class _EventFollower:
    """Passes the events in the nodes' logs to the observer, each round and each term only once."""

    def __init__(self, cluster: LocalCluster, observer: Observer) -> None:
        self.rounds: list[Round] = []
        self._cluster = cluster
        self._observer = observer
        self._epoch = 0
        self._round_ends: list[float] = []
        self._first_commit_seconds = 0.0

    def follow(self) -> None:
        while True:
            codes = {name: process.poll() for name, process in self._cluster.processes.items()}
            for event in self._cluster.new_events():
                self._handle(event)
            if failed := next((name for name, code in codes.items() if code), None):
                raise self._error_of(failed)
            if None not in codes.values():
                return
            time.sleep(_POLL_SECONDS)

    def round_seconds(self) -> tuple[float, ...]:
        first = [finished.wall_seconds + self._first_commit_seconds for finished in self.rounds[:1]]
        later = (end - before for before, end in itertools.pairwise(self._round_ends))
        return tuple(round(seconds, 3) for seconds in (*first, *later))

    def _handle(self, event: Mapping[str, Any]) -> None:
        match event["event"]:
            case "term" if event["epoch"] > self._epoch:
                self._epoch = event["epoch"]
                self._observer.noticed(
                    Notice(round=len(self.rounds), text=event["reason"], is_warning=False)
                )
            case "commit" if event["round"] == 1:
                self._first_commit_seconds = event["seconds"]
            case "round" if event["round"] > (self.rounds[-1].round if self.rounds else 0):
                self._round_ends.append(event["at"])
                self.rounds.append(from_record(Round, event))
                self._observer.round_ended(self.rounds[-1])
            case "notice":
                self._observer.noticed(from_record(Notice, event))
            case "failure":
                self._observer.client_failed(from_record(Failure, event))

    def _error_of(self, name: str) -> InputError | RunError:
        code, log = self._cluster.processes[name].returncode, self._cluster.log_path(name)
        *_, found = None, *_LOGGED_ERROR.finditer(log.read_text(errors="replace"))
        output = found[2].replace(f"\n{found[1]}| ", "\n") if found else ""
        # Drop the node's advice on how to go on, which applies only to real devices.
        text = re.sub(r"\nTo .*, mend the cause, .*", "", output.strip())
        error = (InputError if code == 2 else RunError)(
            text if found and code > 0 else f"{name} {describe_exit(code)}"
        )
        error.add_note(f"All that {name} printed is in {log}. To try again, give a new folder.")
        return error
