"""What --compress and --buffer gain on a real cluster with slow links, against the simulator."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

import umbel
from benchmarks.cluster.lab import Lab, run_config
from benchmarks.cluster.namespaces import PAYLOAD_SHARE, can_make_namespaces
from benchmarks.suites import Table
from umbel.cluster.demo.proxy import LinkDelay

APP = Path(__file__).with_name("slow_links_app")

_SERVER = "server"
_UPLINKS_BPS = {f"phone{i}": 1000 * kbit for i, kbit in enumerate((192, 256, 320, 384, 512, 768))}
_DOWN_FOR_UP = 2
_RTT_SECONDS = 0.08


class _Case(NamedTuple):
    """Flags, and a number of rounds that takes about a minute with them."""

    options: dict[str, Any]
    rounds: int

    @property
    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self.options.items()]


_CASES = [
    _Case({}, 3),
    _Case({"compress": "4bit"}, 9),
    _Case({"buffer": 3}, 13),
    _Case({"compress": "4bit", "buffer": 3}, 41),
]


def slow_links(data: Path) -> Table:
    """Compare the time of an update in both. The fleet knows nothing of the runs with flags."""
    if not can_make_namespaces():
        raise SystemExit("slow-links needs network namespaces, and so Linux and root")
    yield ["Flags", "Real, s an update", "Simulated", "Real gain", "Predicted gain", "Error"]
    fleet, plain = data / "slow-links.toml", None
    for number, case in enumerate(_CASES):
        config = {"rounds": case.rounds, "clients": len(_UPLINKS_BPS), "data": str(data)}
        real = _real_seconds(case, config, cluster := data / f"slow-cluster-{number}")
        if not plain:
            fleet.write_text(_fleet_of(cluster))
        simulated = _simulated_seconds(case, config, fleet, data / f"slow-simulation-{number}")
        plain = plain or (real, simulated)
        gain, predicted = plain[0] / real, plain[1] / simulated
        yield [
            f"`{' '.join(case.flags)}`".replace("=", " ") if case.flags else "None",
            *(f"{seconds:.2f}" for seconds in (real, simulated)),
            *(f"{factor:.2f}x" for factor in (gain, predicted)),
            f"{predicted / gain - 1:+.1%}" if case.flags else "",
        ]


def _fleet_of(cluster: Path) -> str:
    """The links as they were set, with the times to train, aggregate and commit as measured.

    The exported fleet itself would not do: there the server is a client too, and here it is not.
    """
    measured = tomllib.loads(umbel.cluster_status(cluster / _SERVER).fleet_file())
    devices = [
        {
            "name": device["name"],
            "compute": device["compute"],
            "uplink": PAYLOAD_SHARE * rate,
            "downlink": PAYLOAD_SHARE * rate * _DOWN_FOR_UP,
            "latency": _RTT_SECONDS,
        }
        for device in measured["device"]
        if (rate := _UPLINKS_BPS.get(device["name"]))
    ]
    costs = {key: measured[key] for key in ("server_time", "commit_time")}
    return tomli_w.dumps(costs | {"device": devices})


def _simulated_seconds(case: _Case, config: dict[str, Any], fleet: Path, out: Path) -> float:
    """The time for an update, from the end of the first round on."""
    _, *rounds = umbel.simulate(APP, fleet=fleet, run_config=config, out=out, **case.options).rounds
    return sum(r.simulated_seconds or 0 for r in rounds) / _updates(case)


def _real_seconds(case: _Case, config: dict[str, Any], directory: Path) -> float:
    """The same on the cluster, whose first round includes the nodes' imports."""
    arguments = ["--app", APP, *run_config(config), "--no-aggregator-training", *case.flags]
    arguments += ["--move-above", "never", "--wait-for-all", "10min"]
    with Lab(directory, arguments, [_SERVER], list(_UPLINKS_BPS), shaped=True) as lab:
        assert lab.namespaces
        lab.shape_links(LinkDelay(_RTT_SECONDS))
        for name, rate in _UPLINKS_BPS.items():
            lab.namespaces.rates_bps |= {
                (name, _SERVER): rate,
                (_SERVER, name): _DOWN_FOR_UP * rate,
            }
        lab.start_nodes()
        if any(lab.wait_for_exit(seconds=900).values()):
            raise RuntimeError(f"a node has failed:\n{lab.output_of(_SERVER)}")
        rounds = lab.events(_SERVER, "round")
    if failed := sum(event["failed"] for event in rounds):
        raise RuntimeError(f"{failed} calls have failed on the cluster, and none in the simulator")
    return float(rounds[-1]["at"] - rounds[0]["at"]) / _updates(case)


def _updates(case: _Case) -> int:
    return (case.rounds - 1) * int(case.options.get("buffer", len(_UPLINKS_BPS)))
