"""`umbel cluster demo`: the example in Fig. 1 of Dautov and Husom, and then a killed leader."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from umbel.cluster.admin.api import cluster_status
from umbel.cluster.demo.local_cluster import LocalCluster, default_ledger
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.results import ClusterStatus
from umbel.errors import RunError
from umbel.scaffold.writer import new

Show = Callable[[str | ClusterStatus], object]

_ROUND_TRIPS_MS = {
    "N1": {"N2": 237, "N3": 256, "N4": 242},
    "N2": {"N1": 229, "N3": 43, "N4": 51},
    "N3": {"N1": 252, "N2": 40, "N4": 37},
    "N4": {"N1": 257, "N2": 64, "N3": 54},
}
_NAMES = list(_ROUND_TRIPS_MS)
_ROUNDS = 24
_ROUNDS_PER_SCENE = 4
_TIMEOUT_SECONDS = 120.0
# Two thirds are two clients, whether four nodes are online or three.
_FLAGS = ("--select", "latency", "--run-config", f"rounds={_ROUNDS} fraction-train=0.67")


def play(ledger: str | None, show: Show) -> ClusterStatus:
    """Run the four nodes, and pass `show` a line for each of their terms and rounds."""
    ledger = ledger or default_ledger()
    with (
        tempfile.TemporaryDirectory(prefix="umbel-demo-") as scratch,
        LocalCluster(Path(scratch, "cluster")) as cluster,
    ):
        cluster.init_behind_proxy(_NAMES, ledger=ledger).links = {
            (source, target): LinkDelay(ms / 1000)
            for source, row in _ROUND_TRIPS_MS.items()
            for target, ms in row.items()
        }
        show(f"Four nodes learn digits on this machine. N1, N2 and N3 vote, through {ledger}.")
        show("N1 is about 250 ms from the others, which are 37 to 64 ms apart.")
        show("Each round takes the two clients that are nearest to the aggregator.")
        return _Narrator(cluster, new(Path(scratch, "digits")), show).tell()


class _Narrator:
    def __init__(self, cluster: LocalCluster, app: Path, show: Show) -> None:
        self._cluster = cluster
        self._app = app
        self._show = show
        self._began = time.time()
        self._round = 0
        self._terms: list[Mapping[str, Any]] = []
        self._rounds_in_term = 0

    def tell(self) -> ClusterStatus:
        cluster = self._cluster
        for name in _NAMES:
            self._start(name)
        self._narrate_until(lambda: self._round >= 2)
        self._show(cluster_status(cluster.directory / "N4"))
        self._narrate_until(
            lambda: self._terms[-1]["node"] != "N1" and self._rounds_in_term >= _ROUNDS_PER_SCENE
        )

        victim, epoch = self._terms[-1]["node"], self._terms[-1]["epoch"]
        cluster.kill(victim)
        self._say(
            time.time(), f"kill -9 {victim}: the aggregator, its client and its vote are gone"
        )
        self._narrate_until(lambda: self._terms[-1]["epoch"] > epoch and self._rounds_in_term >= 2)
        self._start(victim)
        self._say(time.time(), f"{victim} is started again, with the same command")
        self._narrate_until(
            lambda: all(process.poll() == 0 for process in cluster.processes.values())
        )

        endings = [cluster_status(cluster.directory / name) for name in _NAMES]
        self._show(endings[0])
        if len({(ending.round, ending.weights_sha256) for ending in endings}) > 1:
            raise RunError("the nodes have ended with different weights")
        aggregators = ", ".join(term["node"] for term in self._terms)
        self._show(
            f"All four have the same weights, after {endings[0].round} rounds under {aggregators}."
        )
        return endings[0]

    def _start(self, name: str) -> None:
        self._cluster.start(name, "--app", self._app, *_FLAGS)

    def _narrate_until(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            was_over = is_over()
            for event in self._cluster.new_events():
                self._narrate(event)
            if was_over:
                return
            for name, process in self._cluster.processes.items():
                if process.poll() or time.monotonic() > deadline:
                    printed = self._cluster.log_path(name).read_text(errors="replace")[-2000:]
                    raise RunError(f"the demo cannot go on; {name} has printed:\n{printed}")
            time.sleep(0.1)

    def _narrate(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "term":
            if not self._terms or event["epoch"] > self._terms[-1]["epoch"]:
                self._terms.append(event)
                self._rounds_in_term = 0
                self._say(event["at"], f"{event['reason']} (epoch {event['epoch']})")
        elif event["event"] == "round" and event["round"] > self._round:
            self._round, self._rounds_in_term = event["round"], self._rounds_in_term + 1
            clients = " and ".join(_NAMES[client] for client in event["clients"])
            accuracy = event["metrics"]["server"]["accuracy"]
            self._say(
                event["at"],
                f"  round {event['round']:>2}  {event['aggregator']} asks {clients:<9}  "
                f"{event['wall_seconds'] * 1000:>4.0f} ms  accuracy {accuracy:.1%}",
            )

    def _say(self, at: float, text: str) -> None:
        self._show(f"{at - self._began:5.1f} s  {text}")
