"""A cluster of real processes on this machine, whose nodes and links can be made to fail."""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import umbel
from benchmarks.cluster.namespaces import Namespaces, can_make_namespaces
from umbel.cluster.demo.local_cluster import LocalCluster, free_ports
from umbel.cluster.demo.proxy import LinkDelay

STATEFUL_APP = Path(__file__).with_name("app")

_PORT = 7100


def run_config(config: Mapping[str, object]) -> list[str]:
    """The `--run-config` flag that sets these values."""
    return ["--run-config", " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())]


class Lab(LocalCluster):
    """Writes a cluster's folders, starts its nodes, and reads what they record.

    Args:
        directory: A new folder, which gets a folder and a log for each node.
        arguments: What `umbel node` is given on every node.
        listening: The nodes that have an address, of which the first 1, 3 or 5 vote.
        dialling: The clients that only dial out.
        shaped: Whether `shape_links` can delay and cut the links. They then run between network
            namespaces if this process may make those, and otherwise through a proxy.
        by_proxy: Whether shaped links use the proxy in any case.
        options: The keywords of `umbel.init_cluster`.
    """

    timeout_seconds = 90.0
    """How long a wait may last, unless it says otherwise."""
    poll_seconds = 0.05
    packet_bytes = 1500
    """The largest packet between two namespaces."""

    def __init__(
        self,
        directory: Path,
        arguments: Sequence[object],
        listening: Sequence[str] = ("a", "b", "c"),
        dialling: Sequence[str] = (),
        *,
        shaped: bool = False,
        by_proxy: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(directory)
        self.arguments = list(arguments)
        self.names = [*listening, *dialling]
        self.links: dict[tuple[str, str], LinkDelay] = {}
        self.namespaces: Namespaces | None = None
        if shaped and (by_proxy or not can_make_namespaces()):
            self.links = self.init_behind_proxy(listening, dialling, **options).links
            return
        if shaped:
            self.namespaces = Namespaces(self.names, self.packet_bytes)
            self.links = self.namespaces.links
            addresses = [f"{self.namespaces.hosts[name]}:{_PORT}" for name in listening]
        else:
            addresses = [f"127.0.0.1:{p}" for p in itertools.islice(free_ports(), len(listening))]
        nodes = dict(zip(listening, addresses, strict=True)) | dict.fromkeys(dialling)
        umbel.init_cluster(directory, nodes, **options)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.namespaces:
            self.namespaces.close()

    def start_nodes(self, *names: str, flags: Sequence[object] = ()) -> None:
        """Start the named nodes, or all. One that is running is killed first."""
        for name in names or self.names:
            self.start(name, *self.arguments, *flags, prefix=self._prefix(name))

    def shape_links(self, delay: LinkDelay, *names: str) -> None:
        """Give a delay to the links of the named nodes, or to all links, in both directions."""
        for pair in itertools.permutations(self.names, 2):
            if not names or set(names) & set(pair):
                self.links[pair[0], pair[1]] = delay

    def signal(self, name: str, number: int) -> None:
        """Send a signal to a node and to all its processes. SIGSTOP is like a frozen machine."""
        for process in self.family(name):
            with suppress(psutil.Error):
                process.send_signal(number)

    def status(self, name: str) -> Any:
        """What `umbel cluster status --json` prints on that node's machine."""
        command = [sys.executable, "-m", "umbel", "cluster", "status", str(self.directory / name)]
        return json.loads(subprocess.check_output([*self._prefix(name), *command, "--json"]))

    def output_of(self, name: str) -> str:
        """All that a node has printed."""
        return self.log_path(name).read_text(errors="replace")

    def all_events(self, kind: str) -> list[dict[str, Any]]:
        """The events of one kind from all nodes, oldest first. "on" names the recording node."""
        events = (event | {"on": name} for name in self.names for event in self.events(name, kind))
        return sorted(events, key=lambda event: event["at"])

    def terms(self) -> list[dict[str, Any]]:
        """The first event of each aggregator's term, in the order of their epochs."""
        by_epoch = {event["epoch"]: event for event in reversed(self.all_events("term"))}
        return [by_epoch[epoch] for epoch in sorted(by_epoch)]

    @property
    def aggregator(self) -> str:
        """The name of the latest aggregator."""
        return str(self.terms()[-1]["node"])

    @property
    def round(self) -> int:
        """The last round that any node knows to be committed."""
        return max((event["round"] for event in self.all_events("round")), default=0)

    def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Poll a condition. The `TimeoutError` quotes the end of each node's output."""
        deadline = time.monotonic() + (seconds or self.timeout_seconds)
        while not condition():
            if time.monotonic() > deadline:
                names = (name for name in self.names if self.log_path(name).exists())
                logs = "".join(f"\n== {name}\n{self.output_of(name)[-2500:]}" for name in names)
                raise TimeoutError(f"the condition never came true{logs}")
            time.sleep(self.poll_seconds)

    def wait_for_exit(self, *names: str, seconds: float | None = None) -> dict[str, int]:
        """Wait for the named nodes, or for all that were started, and return their statuses."""
        processes = {name: self.processes[name] for name in names or self.processes}
        self.wait_until(lambda: all(p.poll() is not None for p in processes.values()), seconds)
        return {name: process.returncode for name, process in processes.items()}

    def inconsistencies(self) -> list[str]:
        """Describe each way in which the nodes' events contradict one another."""
        inconsistencies = []
        for kind, key, value in (
            ("term", "epoch", "node"),
            ("round", "round", "wall_seconds"),  # no two tries at a round take the same time
            ("commit", "number", "epoch"),
        ):
            seen: dict[int, object] = {}
            for event in self.all_events(kind):
                if seen.setdefault(event[key], event[value]) != event[value]:
                    inconsistencies.append(f"there are two of {key} {event[key]}")
        holders = {term["epoch"]: term["node"] for term in self.terms()}
        commits = sorted(self.all_events("commit"), key=lambda commit: commit["number"])
        for commit in commits:
            if commit["on"] != holders[commit["epoch"]]:
                inconsistencies.append(f"{commit['on']} has committed in another's term")
        for earlier, later in itertools.pairwise(commits):
            if later["epoch"] < earlier["epoch"] or later["round"] < earlier["round"]:
                inconsistencies.append(
                    f"commit {later['number']} goes back behind the one before it"
                )
        return inconsistencies

    def _prefix(self, name: str) -> list[str]:
        return self.namespaces.prefix(name) if self.namespaces else []


class EventTail:
    """Follows a lab's events, reading each only once. A long run would spend its cores on that."""

    def __init__(self, lab: Lab) -> None:
        self.rounds: dict[int, dict[str, Any]] = {}
        """The event of each round that some node has seen committed."""
        self._lab = lab
        self._terms: dict[int, str] = {}

    @property
    def aggregator(self) -> str:
        """The name of the latest aggregator."""
        self._read()
        return self._terms[max(self._terms)]

    def wait_for_round(self, number: int, seconds: float) -> None:
        """Wait until a round is committed. Raises `RuntimeError` if a node exits before."""

        def is_committed() -> bool:
            self._read()
            for name, process in self._lab.processes.items():
                if process.poll():
                    output = self._lab.output_of(name)[-2500:]
                    raise RuntimeError(f"{name} has exited with {process.returncode}\n{output}")
            return max(self.rounds, default=0) >= number

        self._lab.wait_until(is_committed, seconds)

    def _read(self) -> None:
        for event in self._lab.new_events():
            if event["event"] == "round":
                self.rounds[event["round"]] = event
            elif event["event"] == "term":
                self._terms[event["epoch"]] = event["node"]
