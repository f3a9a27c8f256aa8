"""What the cluster's public functions return."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from umbel.errors import RunError
from umbel.runs.events import Round
from umbel.runs.target import Reached


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterNode:
    """A node whose folder has been written."""

    name: str
    partition: int
    is_voter: bool
    address: str | None
    """None for a node that only dials out, and so needs no open port."""
    folder: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class RosterChange:
    """A node was added or revoked. The voters that were `told` pass it on to all other nodes."""

    node: ClusterNode
    told: tuple[str, ...]
    unreached: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Renewal(RosterChange):
    """A node has new keys. Its old ones are refused by the voters that were `told`."""

    files: Path
    """A folder with only the files that must be copied into the node's folder on its device."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacedOrder:
    """An order to start or to extend a run, which the ledger has accepted."""

    number: int
    run: str
    run_config: dict[str, bool | int | float | str]
    """The run's changes to the app's defaults."""
    rounds: int | None
    """For an extension that was checked, how many rounds the app's last loop now asks for."""
    told: tuple[str, ...]
    """The voters that have begun on it. They pass it on to all other nodes."""
    faults: dict[str, str]
    """For each voter that has the order and cannot follow it, the cause."""
    absent: tuple[str, ...]
    """The nodes that no voter had heard from. Each catches up when it next runs with `stay`."""
    follows_private_run: bool
    """Whether the run before this order was seen to use differential privacy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Weights:
    """A safetensors file. Its path and its hash are None if the app left no weights."""

    round: int
    path: Path | None
    weights_sha256: str | None
    reached: Reached | None = None
    """From `run_node`, the round that met the target, if there was one and a round did."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    """One node of a cluster. A figure is None until it has been measured."""

    name: str
    partition: int
    role: Literal["aggregator", "voter", "client"]
    address: str | None
    is_online: bool
    waiting: str | None
    """What the node is waiting for, if it is a voter that has answered."""
    mean_latency_ms: float | None
    cores: int | None
    ram_bytes: int | None
    calls: int
    """How often the node has trained since it was last started."""
    train_seconds: float | None
    example_seconds: float | None
    cpu_load: float | None
    peak_ram_bytes: int | None
    uplink_bps: float | None
    downlink_bps: float | None
    evaluation_seconds: float | None = None
    """The time to evaluate one example; `example_seconds` is the time to train on one."""
    overhead_seconds: float | None = None
    """The time that a call to the node takes beyond its link and the ClientApp."""
    warmup_seconds: float | None = None
    """How much longer the node's first training took than its later ones."""
    umbel_version: str | None = None
    """The node's version when it was last heard, as are the next three."""
    flower_version: str | None = None
    protocol: int | None = None
    oldest_protocol: int | None = None
    """The lowest `protocol` of another node with which this one works."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterStatus:
    """A cluster as its voters see it, or if none answers, as one node last saw it."""

    aggregator: str | None
    """The node that has the role, or had it last."""
    round: int
    """The last round that is committed."""
    nodes: tuple[NodeStatus, ...]
    run: str | None
    epoch: int
    state: Literal["new", "training", "waiting", "stopped", "done", "failed"]
    is_live: bool
    """Whether any voter has answered."""
    waiting: str | None
    error: str | None
    weights_sha256: str | None
    metrics: dict[str, dict[str, object]]
    """The metrics of the last round."""
    latency_ms: tuple[tuple[float | None, ...], ...]
    """A row for each node that measured. None is a link that is down or not measured."""
    jitter_ms: tuple[tuple[float | None, ...], ...]
    loss: tuple[tuple[float | None, ...], ...]
    """The share of probes that got no answer."""
    server_seconds: float | None = None
    """The part of a round in which the aggregator waits for no client."""
    commit_seconds: float | None = None
    """The time from the end of a round until it is committed."""
    server_warmup_seconds: float | None = None
    """How much longer those two took in the aggregator's first round."""
    reached: Reached | None = None
    """Once the run is complete, the round that met its target, if one did."""

    def fleet_file(self) -> str:
        """The text of a fleet file with what has been measured, for `umbel.simulate`.

        What has not been measured is left out, so that the fleet's defaults stand in for it.
        """
        import tomli_w

        from umbel.fleet.file import FORMAT_VERSION

        links = []
        for (i, source), (j, target) in itertools.permutations(enumerate(self.nodes), 2):
            if (loss := self.loss[i][j]) is not None:
                link = {"from": source.name, "to": target.name}
                if (latency := self.latency_ms[i][j]) is not None:
                    link |= {
                        "latency": f"{latency:.4g}ms",
                        "jitter": f"{self.jitter_ms[i][j]:.3g}ms",
                    }
                links.append(link | {"loss": f"{loss * 100:.3g}%"})
        if len(self.nodes) > 1 and not any("latency" in link for link in links):
            raise RunError("no latency has been measured yet; start the nodes, and try again")
        top: dict[str, object] = {"format": FORMAT_VERSION}
        if links and any(node.name == self.aggregator for node in self.nodes):
            top["aggregator"] = self.aggregator
        top |= _measured(
            server_time=_ms(self.server_seconds),
            commit_time=_ms(self.commit_seconds),
            server_warmup=_ms(self.server_warmup_seconds),
        )
        parts = [tomli_w.dumps(top)]
        parts += ["[[device]]\n" + tomli_w.dumps(_device_table(node)) for node in self.nodes]
        parts += ["[[link]]\n" + tomli_w.dumps(link) for link in links]
        return "\n".join(parts)


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalRun:
    """A finished run of real nodes on one machine."""

    rounds: tuple[Round, ...]
    round_seconds: tuple[float, ...]
    """The length of each round with its commit. This is what `simulated_seconds` predicts."""
    status: ClusterStatus
    """The status at the end, with the hash of the weights and all that was measured."""
    folder: Path
    """Holds a folder and a log for each node."""
    reached: Reached | None = None
    """The round that met the target, or None if none did or there was no target."""


def _device_table(node: NodeStatus) -> dict[str, object]:
    return _measured(
        name=node.name,
        compute=_ms(node.example_seconds),
        evaluate=_ms(node.evaluation_seconds),
        overhead=_ms(node.overhead_seconds),
        warmup=_ms(node.warmup_seconds),
        ram=node.ram_bytes and f"{node.ram_bytes / 2**20:.0f}MiB",
        uplink=node.uplink_bps and f"{node.uplink_bps / 1e6:.4g}Mbit/s",
        downlink=node.downlink_bps and f"{node.downlink_bps / 1e6:.4g}Mbit/s",
    )


def _ms(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:.4g}ms"


def _measured(**figures: str | float | None) -> dict[str, object]:
    return {key: text for key, text in figures.items() if text}
