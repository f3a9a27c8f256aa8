"""How well the simulator predicts a real cluster's time, from the fleet of an earlier run."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

import umbel
from benchmarks.cluster import slow_links
from benchmarks.cluster.lab import Lab, run_config
from benchmarks.cluster.namespaces import can_make_namespaces
from benchmarks.runners import APP, Workload
from benchmarks.suites import Table
from umbel.cluster.demo.proxy import LinkDelay

_NODES = 4
_LINKS_MS = {
    "10 ms": [[10] * _NODES] * _NODES,
    "50 ms": [[50] * _NODES] * _NODES,
    "150 ms": [[150] * _NODES] * _NODES,
    "20 to 190 ms": [[0, 20, 60, 160], [20, 0, 70, 170], [60, 70, 0, 190], [160, 170, 190, 0]],
}
_OWN_LINKS, _SHARED_LINK = "80 ms, 1 to 4 Mbit/s each", "80 ms, 4 Mbit/s shared"
_SERVER, _PHONES = "server", [f"phone{number}" for number in range(5)]
_OWN_UPLINKS_BPS = (1e6, 1.5e6, 2e6, 3e6, 4e6)
_SHARED_BPS = 4e6
_COSTS = re.compile(
    r"^(server_time|commit_time|server_warmup|overhead|warmup|evaluate) = .*\n", re.MULTILINE
)


class _Case(NamedTuple):
    """An app and its links. Its second run has another seed, and `changes` to its run config."""

    label: str
    app: Path
    links: str
    config: Mapping[str, Any]
    changes: Mapping[str, Any]


class _RealRun(NamedTuple):
    seconds: float
    clients: list[list[int]]
    """Of each round."""
    fleet: str


def prediction(data: Path, chosen: Sequence[str] = ()) -> Table:
    """Run an app, export the fleet, simulate a second run on it, and only then make that run.

    `chosen` names the cases to run. By default, all run that can.
    """
    cases = _cases(data)
    if unknown := [name for name in chosen if name not in cases]:
        raise SystemExit(f"prediction has no case {unknown[0]}; it has {', '.join(cases)}")
    possible = [
        name for name, case in cases.items() if case.links in _LINKS_MS or can_make_namespaces()
    ]
    if impossible := [name for name in chosen if name not in possible]:
        raise SystemExit(f"{impossible[0]} needs network namespaces, and so Linux and root")
    yield [
        "Case",
        "App",
        "Links",
        "Real, s",
        "Simulated, s",
        "Error",
        "Error without the six costs",
    ]
    for name in dict.fromkeys(chosen or possible):
        (scratch := data / f"prediction-{name}").mkdir()
        yield [f"`{name}`", cases[name].label, cases[name].links, *_compare(cases[name], scratch)]


def _cases(data: Path) -> dict[str, _Case]:
    digits = umbel.new(data / "digits")
    everyone, half = {"rounds": 20, "fraction-train": 1.0}, {"fraction-train": 0.5}
    cnn = Workload("cnn", _NODES, 2, data, rounds=12).run_config(data)
    mlp = {"rounds": 8, "clients": 1 + len(_PHONES), "data": str(data)}
    names = ("digits-10", "digits-50", "digits-150", "digits-mixed")
    return {
        **{
            name: _Case("digits", digits, links, everyone, half)
            for name, links in zip(names, _LINKS_MS, strict=True)
        },
        "digits-all": _Case("digits, all four again", digits, "10 ms", everyone, {}),
        **{f"cnn-{ms}": _Case("`cnn`", APP, f"{ms} ms", cnn, {}) for ms in (50, 150)},
        "own-links": _Case("MLP", slow_links.APP, _OWN_LINKS, mlp, {"fraction": 0.5}),
        "shared-link": _Case("MLP", slow_links.APP, _SHARED_LINK, mlp, {"fraction": 0.5}),
        "shared-all": _Case("MLP, all six again", slow_links.APP, _SHARED_LINK, mlp, {}),
    }


def _compare(case: _Case, scratch: Path) -> list[str]:
    def simulate(name: str, fleet: str) -> umbel.Simulation:
        (file := scratch / f"{name}.toml").write_text(fleet)
        return umbel.simulate(case.app, fleet=file, out=scratch / name, run_config=config, seed=1)

    run = _run_delayed if case.links in _LINKS_MS else _run_rate_limited
    config = {**case.config, **case.changes}
    exported = run(case, scratch / "first", case.config, 0).fleet
    full, bare = simulate("full", exported), simulate("bare", _COSTS.sub("", exported))
    real = run(case, scratch / "second", config, 1)
    if real.clients != [list(r.clients) for r in full.rounds]:
        raise RuntimeError("the cluster and the simulator have not run the same rounds")
    errors = (f"{(s.simulated_seconds or 0) / real.seconds - 1:+.1%}" for s in (full, bare))
    return [f"{real.seconds:.2f}", f"{full.simulated_seconds or 0:.2f}", *errors]


def _run_delayed(case: _Case, folder: Path, config: Mapping[str, Any], seed: int) -> _RealRun:
    links = folder.with_name("links.toml")
    links.write_text(tomli_w.dumps({"latency": [{"ms": _LINKS_MS[case.links]}]}))
    run = umbel.run_local_cluster(
        folder, case.app, fleet=links, ledger="etcd", select="random", run_config=config, seed=seed
    )
    clients = [list(r.clients) for r in run.rounds]
    return _RealRun(sum(run.round_seconds), clients, run.status.fleet_file())


def _run_rate_limited(case: _Case, folder: Path, config: Mapping[str, Any], seed: int) -> _RealRun:
    """One voter, and five clients that each have a slow link, or that share the voter's."""
    arguments = ["--app", case.app, *run_config(config), "--seed", seed, "--select", "random"]
    with Lab(
        folder, [*arguments, "--wait-for-all", "10min"], [_SERVER], _PHONES, shaped=True
    ) as lab:
        assert lab.namespaces
        lab.shape_links(LinkDelay(0.08))
        for name, uplink_bps in zip(_PHONES, _OWN_UPLINKS_BPS, strict=True):
            up, down = (name, _SERVER), (_SERVER, name)
            if case.links == _OWN_LINKS:
                lab.namespaces.rates_bps |= {up: uplink_bps, down: 2 * uplink_bps}
            else:
                lab.namespaces.same_link |= {up: ("", _SERVER), down: (_SERVER, "")}
                lab.namespaces.rates_bps |= {("", _SERVER): _SHARED_BPS, (_SERVER, ""): _SHARED_BPS}
        lab.start_nodes()
        if any(lab.wait_for_exit(seconds=900).values()):
            raise RuntimeError(f"a node has failed:\n{lab.output_of(_SERVER)}")
        rounds, first_commit = lab.events(_SERVER, "round"), lab.events(_SERVER, "commit")[0]
        # In the node's own namespace, since its address means nothing outside.
        command = [sys.executable, "-m", "umbel", "cluster", "status", str(folder / _SERVER)]
        command += ["--export", str(fleet := folder / "fleet.toml")]
        subprocess.run([*lab.namespaces.prefix(_SERVER), *command], check=True, capture_output=True)
    seconds = (
        rounds[0]["wall_seconds"] + first_commit["seconds"] + rounds[-1]["at"] - rounds[0]["at"]
    )
    return _RealRun(seconds, [event["clients"] for event in rounds], fleet.read_text())
