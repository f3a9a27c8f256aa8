"""How well the simulator predicts a real cluster's time, from the fleet of an earlier run."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

import umbel
from benchmarks.runners import APP, Workload
from benchmarks.suites import Table

_NODES = 4
_LINKS_MS = {
    "10 ms": [[10] * _NODES] * _NODES,
    "50 ms": [[50] * _NODES] * _NODES,
    "150 ms": [[150] * _NODES] * _NODES,
    "20 to 190 ms": [[0, 20, 60, 160], [20, 0, 70, 170], [60, 70, 0, 190], [160, 170, 190, 0]],
}
_COSTS = re.compile(r"^(server_time|commit_time|overhead|warmup|evaluate) = .*\n", re.MULTILINE)


class _Case(NamedTuple):
    """An app and its links. Its second run has another seed, and `changes` to its run config."""

    label: str
    app: Path
    links: str
    config: Mapping[str, Any]
    changes: Mapping[str, Any]


def prediction(data: Path, chosen: Sequence[str] = ()) -> Table:
    """Run an app, export the fleet, simulate a second run on it, and only then make that run."""
    digits = umbel.new(data / "digits")
    everyone, half = {"rounds": 20, "fraction-train": 1.0}, {"fraction-train": 0.5}
    cnn = Workload("cnn", _NODES, 2, data, rounds=12).run_config(data)
    cases = [_Case("digits", digits, links, everyone, half) for links in _LINKS_MS]
    cases += [_Case("digits, all four again", digits, "10 ms", everyone, {})]
    cases += [_Case("`cnn`", APP, links, cnn, {}) for links in ("50 ms", "150 ms")]
    yield ["App", "Round trips", "Real, s", "Simulated, s", "Error", "Error without the five costs"]
    for number, case in enumerate(cases):
        if chosen and str(number + 1) not in chosen:
            continue
        (scratch := data / f"prediction-{number}").mkdir()
        yield [case.label, case.links, *_compare(case, scratch)]


def _compare(case: _Case, scratch: Path) -> list[str]:
    (links := scratch / "links.toml").write_text(
        tomli_w.dumps({"latency": [{"ms": _LINKS_MS[case.links]}]})
    )

    def run(name: str, **settings: Any) -> umbel.LocalRun:
        return umbel.run_local_cluster(
            scratch / name, case.app, fleet=links, ledger="etcd", select="random", **settings
        )

    def simulate(name: str, fleet: str) -> umbel.Simulation:
        (file := scratch / f"{name}.toml").write_text(fleet)
        return umbel.simulate(case.app, fleet=file, out=scratch / name, **second)

    second: dict[str, Any] = {"run_config": {**case.config, **case.changes}, "seed": 1}
    exported = run("first", run_config=case.config, seed=0).status.fleet_file()
    full, bare = simulate("full", exported), simulate("bare", _COSTS.sub("", exported))
    real = run("second", **second)
    if [r.clients for r in real.rounds] != [r.clients for r in full.rounds]:
        raise RuntimeError("the cluster and the simulator have not run the same rounds")
    seconds, simulated = sum(real.round_seconds), full.simulated_seconds or 0
    errors = (f"{(s.simulated_seconds or 0) / seconds - 1:+.1%}" for s in (full, bare))
    return [f"{seconds:.2f}", f"{simulated:.2f}", *errors]
