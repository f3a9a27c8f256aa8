"""Starts and kills real nodes on this machine, each in a process of its own."""

import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from umbel.cluster.admin.api import init_cluster
from umbel.cluster.daemons import start_daemon
from umbel.cluster.demo.proxy import DelayProxy, Ports
from umbel.cluster.membership.node_folder import SETTINGS
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.formats import parse_json
from umbel.runs.folder import RunFolder
from umbel.runtime.processes import is_running, kill_group, raise_descriptor_limit

_PORTS = range(10_000, 32_000, 6)  # below those that the system gives to outgoing connections


def free_ports() -> Iterator[int]:
    """Yield loopback ports that are free, each together with the five after it."""
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError):
            with ExitStack() as stack:
                for offset in range(_PORTS.step):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            yield port
    raise RunError("no port of this machine is free")


def default_ledger() -> str:
    """The `--ledger` of a cluster on one machine: etcd if it is installed, and else sqlite."""
    return "etcd" if shutil.which("etcd") else "sqlite"


class LocalCluster:
    """Runs the nodes whose folders are in `directory`. None of them outlives this process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.proxy: DelayProxy | None = None
        self._lifelines: dict[str, int] = {}
        self._owners: dict[Ports, str] = {}
        self._scanning = threading.Lock()
        self._scanned_at = 0.0
        self._event_offsets: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)
        if self.proxy:
            self.proxy.close()

    def init_behind_proxy(
        self, names: Sequence[str], dialling: Sequence[str] = (), **options: Any
    ) -> DelayProxy:
        """Write the folders of nodes whose links, etcd's too, all go through a delaying proxy.

        The nodes in `dialling` get no address. `options` are passed to `init_cluster`.
        """
        ports = dict(zip(names, free_ports(), strict=False))
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        init_cluster(self.directory, addresses | dict.fromkeys(dialling), **options)
        # The proxy takes each node's public port and etcd's peer port; the node moves up by three.
        for name, port in ports.items():
            with (self.directory / name / SETTINGS).open("a") as settings:
                settings.write(f'listen = "127.0.0.1:{port + 3}"\n')
        routes = {port + n: (name, port + n + 3) for name, port in ports.items() for n in (0, 2)}
        raise_descriptor_limit()
        self.proxy = DelayProxy(routes, self._owner_of)
        return self.proxy

    def start(self, name: str, *arguments: object, prefix: Sequence[str] = ()) -> None:
        """Start `umbel node` with `arguments`. `prefix` is a command that execs the rest."""
        self.kill(name)
        self._event_offsets.setdefault(name, 0)
        folder = (self.directory / name).absolute()
        command = [*prefix, sys.executable, "-m", "umbel", "node", folder, *arguments]
        with self.log_path(name).open("ab") as log:
            self.processes[name], self._lifelines[name] = start_daemon(command, log)

    def kill(self, name: str) -> None:
        """Kill a node as `kill -9` does, and wait until its etcd and its app are gone too."""
        if process := self.processes.pop(name, None):
            family = _family(process)
            if process.poll() is None:
                kill_group(process.pid)
            process.wait()
            os.close(self._lifelines.pop(name))
            while any(map(is_running, family)):
                time.sleep(0.01)

    def family(self, name: str) -> list[psutil.Process]:
        """A node's process, and all its descendants."""
        return _family(self.processes[name]) if name in self.processes else []

    def log_path(self, name: str) -> Path:
        """The file with all that a node has printed."""
        return self.directory / f"{name}.log"

    def events(self, name: str, kind: str, run: str = "default") -> list[dict[str, Any]]:
        """The events of one kind in a node's log."""
        return [event for event in self._run_folder(name, run).events() if event["event"] == kind]

    def new_events(self) -> list[dict[str, Any]]:
        """The events that any node has logged since the last call, in the order of their times.

        Each line is read only once, since the nodes need the cores.
        """
        events = []
        for name, offset in self._event_offsets.items():
            with suppress(FileNotFoundError), self._run_folder(name).events_path.open("rb") as file:
                file.seek(offset)
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    self._event_offsets[name] += len(line)
                    events.append(parse_json(line))
        return sorted(events, key=lambda event: event["at"])

    def _run_folder(self, name: str, run: str = "default") -> RunFolder:
        return RunFolder(NodeRunFolder(self.directory / name, run).path)

    def _owner_of(self, ports: Ports) -> str | None:
        """The node that has opened a connection, or None if another program has.

        One scan of the connections serves all callers that wait. With a scan each, the nodes would
        time out and dial again.
        """
        asked_at = time.monotonic()
        with self._scanning:
            if self._scanned_at <= asked_at:
                self._scanned_at = time.monotonic()
                names = {p.pid: name for name in list(self.processes) for p in self.family(name)}
                self._owners = {ends: names[pid] for ends, pid in _connection_ports(names)}
            return self._owners.get(ports)


def _connection_ports(pids: Collection[int]) -> Iterator[tuple[Ports, int]]:
    """The two ports of each TCP connection of these processes, with the process's id."""
    if psutil.LINUX:  # there, asking each process would read the whole machine's table each time
        for c in psutil.net_connections("tcp"):
            if c.laddr and c.raddr and c.pid and c.pid in pids:
                yield (c.laddr.port, c.raddr.port), c.pid
        return
    for pid in pids:
        with suppress(psutil.Error):
            own = psutil.Process(pid).net_connections("tcp")
            yield from (((c.laddr.port, c.raddr.port), pid) for c in own if c.raddr)


def _family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            return [root, *root.children(recursive=True)]
    return []
