"""Injects random faults into a running cluster, and then checks its history and its weights."""

import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

import umbel
from benchmarks.cluster.lab import STATEFUL_APP, Lab, run_config
from benchmarks.suites import Table
from umbel.cluster.demo.proxy import LinkDelay
from umbel.runs.folder import RunFolder

LEGACY_APP = STATEFUL_APP.with_name("legacy_app")
RESUMABLE_APP = STATEFUL_APP.with_name("resumable_app")

_ROUNDS_A_FAULT = 10
_MAX_FAULT_SECONDS = (
    7.0  # so some faults outlast the lease and the offline timeout, and some do not
)
_OVERLAPPING_SHARE = 0.25  # of faults, which begin before the cluster has recovered from the last


@contextmanager
def _kill(lab: Lab, name: str) -> Iterator[None]:
    lab.kill(name)
    yield
    lab.start_nodes(name)


@contextmanager
def _kill_all(lab: Lab, late: str) -> Iterator[None]:
    for name in lab.names:
        lab.kill(name)
    lab.start_nodes(*(name for name in lab.names if name != late))
    yield
    lab.start_nodes(late)


@contextmanager
def _freeze(lab: Lab, name: str) -> Iterator[None]:
    lab.signal(name, signal.SIGSTOP)
    yield
    lab.signal(name, signal.SIGCONT)


@contextmanager
def _cut_off(lab: Lab, name: str) -> Iterator[None]:
    lab.shape_links(LinkDelay(loss=1), name)
    yield
    lab.shape_links(LinkDelay())


@contextmanager
def _kill_etcd(lab: Lab, name: str) -> Iterator[None]:
    for process in lab.family(name):
        with suppress(psutil.Error):
            if process.name() == "etcd":
                process.kill()
    yield


@contextmanager
def _damage(lab: Lab, name: str) -> Iterator[None]:
    with _kill(lab, name):
        for blob in (lab.directory / name).glob("runs/*/checkpoints/*.blob"):
            os.truncate(blob, blob.stat().st_size // 2)
        yield


# Each fault lasts as long as its context, and has a weight for the random choice.
_FAULTS: dict[str, tuple[Callable[[Lab, str], AbstractContextManager[None]], int]] = {
    "`kill -9` a node": (_kill, 8),
    "Freeze a node": (_freeze, 4),
    "Cut a node off": (_cut_off, 4),
    "Kill a voter's etcd": (_kill_etcd, 1),
    "Kill a voter, and damage its checkpoints": (_damage, 2),
    "Kill all, and start one late": (_kill_all, 1),
}


def chaos(scratch: Path, faults: int = 100, seed: int = 0, app: Path = STATEFUL_APP) -> Table:
    """Inject faults into three voters and two clients. Two faults in three hit the aggregator."""
    chance, gate, rounds = random.Random(seed), scratch / "gate", _ROUNDS_A_FAULT * faults + 1
    gate.touch()
    config = {"rounds": rounds, "gate": str(gate)}
    done: Counter[str] = Counter()
    arguments = ["--app", app, "--seed", 0, *run_config(config)]
    with Lab(scratch / "chaos", arguments, "abc", "de", shaped=True) as lab:
        lab.start_nodes()
        lab.wait_until(lambda: lab.events("a", "begin"))
        for number in range(1, faults + 1):
            (kind,) = chance.choices(list(_FAULTS), [weight for _, weight in _FAULTS.values()])
            others = "abc" if "voter" in kind else lab.names
            name = lab.aggregator if chance.random() < 2 / 3 else chance.choice(others)
            os.truncate(gate, allowed := number * _ROUNDS_A_FAULT)
            time.sleep(chance.uniform(0, 0.5))
            print(f"fault {number}, after round {lab.round}: {kind} ({name})", file=sys.stderr)
            with _FAULTS[kind][0](lab, name):
                time.sleep(chance.uniform(0, _MAX_FAULT_SECONDS))
            done[kind] += 1
            # Two voters with damaged copies at once would be beyond what replication promises.
            if chance.random() > _OVERLAPPING_SHARE or "damage" in kind or number == faults:
                lab.wait_until(lambda goal=allowed: lab.round >= goal)  # type: ignore[misc]
        os.truncate(gate, rounds)
        statuses = lab.wait_for_exit()
    expected = umbel.simulate(app, 5, run_config=config, out=scratch / "simulated")
    weights = [RunFolder(lab.directory / n / "runs/default").weights_sha256() for n in lab.names]
    recorded = {event["round"] for event in lab.all_events("round")}
    yield ["Chaos", ""]
    yield from ([kind, str(done[kind])] for kind in _FAULTS)
    yield ["Terms", str(len(lab.terms()))]
    yield ["Rounds that some node saw committed", f"{len(recorded):,} of {rounds:,}"]
    yield [
        "Rounds or epochs with two versions, commits out of order",
        str(len(lab.inconsistencies())),
    ]
    yield ["Nodes that exit with 0", f"{list(statuses.values()).count(0)} of 5"]
    yield ["Nodes with the simulator's weights", f"{weights.count(expected.weights_sha256)} of 5"]
