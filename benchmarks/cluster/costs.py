"""What a cluster costs: a failover, a handover, replication, an idle node, and fifty nodes."""

import itertools
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

import umbel
from benchmarks.cluster.lab import STATEFUL_APP, Lab, run_config
from benchmarks.runners import APP, Workload
from benchmarks.suites import Table
from umbel.cluster.demo.proxy import LinkDelay
from umbel.units import MB

_ENDLESS_ROUNDS = 10**6
_IDLE_SECONDS = 60


def failover(data: Path, kills: int = 21) -> Table:
    """Time from `kill -9` of the aggregator to the next round's start, with a PyTorch app."""
    chance, seconds = random.Random(0), []
    with Lab(data / "failover", _pytorch("cnn", 2, _ENDLESS_ROUNDS, data), "abc", "d") as lab:
        lab.start_nodes()
        for _ in range(kills):
            lab.wait_until(lambda: _all_have_trained(lab))
            time.sleep(chance.uniform(1, 3))
            term, killed_at = lab.terms()[-1], time.time()
            lab.kill(term["node"])
            seconds.append(_next_terms_start(lab, term["epoch"]) - killed_at)
            lab.start_nodes(term["node"])
    yield ["Failover", "Seconds"]
    yield [
        f"From the kill to the next round's start, {kills} kills",
        _median_and_range(seconds, ".2f"),
    ]


def moves(data: Path, count: int = 7) -> Table:
    """Time from the last commit of a slow aggregator to the first round of its successor."""
    yield ["A planned move", "Seconds"]
    for rtt_ms, threshold in ((20, "15ms"), (250, "200ms")):
        seconds = []
        arguments = [*_pytorch("tiny", 2, _ENDLESS_ROUNDS, data), "--move-above", threshold]
        with Lab(data / f"moves-{rtt_ms}", arguments, "abc", "d", shaped=True) as lab:
            lab.start_nodes()
            lab.wait_until(lambda: lab.round)
            for _ in range(count):
                term = lab.terms()[-1]
                lab.shape_links(LinkDelay())
                lab.shape_links(LinkDelay(rtt_ms / 1000), term["node"])
                began = _next_terms_start(lab, term["epoch"])
                if "moves" not in lab.terms()[-1]["reason"]:
                    raise RuntimeError(f"this was no planned move: {lab.terms()[-1]}")
                commits = [c for c in lab.all_events("commit") if c["epoch"] == term["epoch"]]
                seconds.append(began - commits[-1]["at"])
        yield [f"From {rtt_ms} ms away, {count} moves", _median_and_range(seconds, ".2f")]


def replication(data: Path) -> Table:
    """Time the commits within a round, and the gap until the next round, against the round."""
    yield ["Replication of `cnn`", "Round, ms", "Of that, replication, ms", "Share"]
    for nodes, rounds in ((20, 12), (3, 40)):
        clients = [f"client-{number}" for number in range(nodes - 3)]
        arguments = [*_pytorch("cnn", nodes, rounds, data), "--wait-for-all", "10min"]
        with Lab(data / f"replication-{nodes}", arguments, "abc", clients) as lab:
            lab.start_nodes()
            _require_success(lab)
        pairs = list(itertools.pairwise(lab.events("a", "round")))[1:]
        whole = [1000 * (later["at"] - earlier["at"]) for earlier, later in pairs]
        within: dict[int, float] = defaultdict(float)
        for commit in lab.events("a", "partial_commit"):
            within[commit["round"] + 1] += commit["seconds"]
        gaps = [
            ms - 1000 * (later["wall_seconds"] - within[later["round"]])
            for ms, (_, later) in zip(whole, pairs, strict=True)
        ]
        share = f"{sum(gaps) / sum(whole):.1%}"
        yield [
            f"{nodes} nodes",
            _median_and_range(whole, ",.0f"),
            _median_and_range(gaps, ".0f"),
            share,
        ]


def idle(scratch: Path) -> Table:
    """Measure the memory and CPU of three voters and a client that wait for one more node."""
    yield ["An idle node", "Node and etcd, MB", "With the app, MB", "CPU, of a core"]
    apps = {"numpy": STATEFUL_APP, "scikit-learn": umbel.new(scratch / "numpy")}
    apps["PyTorch"] = umbel.new(scratch / "torch", "pytorch")
    for label, app in apps.items():
        arguments = ["--app", app, "--wait-for-all", "1h"]
        with Lab(scratch / f"idle-{label}", arguments, "abc", "de") as lab:
            lab.start_nodes(*"abcd")
            lab.wait_until(lambda: all("waiting for e" in lab.output_of(name) for name in "abcd"))
            before = {name: _cpu_seconds(lab.family(name)) for name in "abd"}
            time.sleep(_IDLE_SECONDS)
            for name, role in zip("abd", ("aggregator", "voter", "client"), strict=True):
                node, *rest = family = lab.family(name)
                load = (_cpu_seconds(family) - before[name]) / _IDLE_SECONDS
                own = _memory_bytes([node, *(p for p in rest if p.name() == "etcd")])
                sizes = (f"{size / MB:.0f}" for size in (own, _memory_bytes(family)))
                yield [f"{label}, {role}", *sizes, f"{load:.1%}"]


def fifty(scratch: Path, rounds: int = 30) -> Table:
    """Time five voters and 45 clients, all of which train and evaluate in every round."""
    config = {"rounds": rounds, "nodes": 50}
    arguments = ["--app", STATEFUL_APP, *run_config(config), "--seed", 0, "--wait-for-all", "10min"]
    with Lab(scratch / "fifty", arguments, "abcde", [f"n{n}" for n in range(45)]) as lab:
        began = time.time()
        lab.start_nodes()
        _require_success(lab)
    ends = [event["at"] for event in lab.events(lab.aggregator, "round")]
    simulated = umbel.simulate(STATEFUL_APP, 50, run_config=config, out=scratch / "fifty-simulated")
    is_same = lab.all_events("end")[0]["weights"] == simulated.weights_sha256
    yield ["50 nodes", ""]
    yield ["From their start to the first commit, s", f"{ends[0] - began:.0f}"]
    yield ["A round, s", _median_and_range([b - a for a, b in itertools.pairwise(ends)], ".2f")]
    yield ["Terms", str(len(lab.terms()))]
    yield ["The simulator's weights", "yes" if is_same else "no"]


def far(scratch: Path, rounds: int = 200) -> Table:
    """Time rounds over round trips of 250 ms, with 30 ms of jitter and 1% packet loss."""
    arguments = ["--app", STATEFUL_APP, *run_config({"rounds": rounds, "nodes": 4})]
    with Lab(scratch / "far", arguments, "abc", "d", shaped=True) as lab:
        lab.shape_links(LinkDelay(0.25, 0.03, 0.01))
        lab.start_nodes()
        _require_success(lab)
    ends = [event["at"] for event in lab.events(lab.aggregator, "round")]
    yield ["250 ms, jitter and 1% loss", ""]
    yield ["A round, s", _median_and_range([b - a for a, b in itertools.pairwise(ends)], ".2f")]
    yield [f"Terms in {rounds} rounds", str(len(lab.terms()))]


def _pytorch(workload: str, per_round: int, rounds: int, data: Path) -> list[object]:
    config = Workload(workload, per_round, per_round, data, rounds).run_config(data)
    return ["--app", APP, *run_config(config)]


def _all_have_trained(lab: Lab) -> bool:
    """Whether every node has trained in the present term, so that the last one killed is back.

    A kill before that would leave no majority, and so time that node's start-up.
    """
    if not (terms := lab.terms()):
        return False
    term = terms[-1]
    rounds = [e for e in lab.events(term["node"], "round") if e["at"] > term["at"]]
    # The first of them may have been trained in the term before.
    return len({client for e in rounds[1:] for client in e["participants"]}) == len(lab.names)


def _next_terms_start(lab: Lab, epoch: int) -> float:
    """When the first round of a term after `epoch` began: its commit's time, less its duration."""

    def commits() -> list[dict[str, Any]]:
        return [commit for commit in lab.all_events("commit") if commit["epoch"] > epoch]

    lab.wait_until(commits)
    commit = commits()[0]
    lab.wait_until(lambda: lab.round >= commit["round"])
    finished = next(e for e in lab.all_events("round") if e["round"] == commit["round"])
    return float(commit["at"] - commit["seconds"] - finished["wall_seconds"])


def _require_success(lab: Lab) -> None:
    if failed := [name for name, status in lab.wait_for_exit(seconds=1800).items() if status]:
        raise RuntimeError(lab.output_of(failed[0]))


def _cpu_seconds(family: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family)


def _memory_bytes(family: Sequence[psutil.Process]) -> int:
    """The memory that a node would need alone on a machine: each library counts in full, once."""
    own_bytes, files = 0, dict[str, int]()
    for process in family:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        own_bytes += 1024 * int(re.findall(r"Pss_Anon: +(\d+)", rollup)[0])
        for mapping in process.memory_maps():
            files[mapping.path] = max(files.get(mapping.path, 0), mapping.rss - mapping.anonymous)
    return own_bytes + sum(files.values())


def _median_and_range(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
