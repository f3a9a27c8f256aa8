"""What the functions of a cluster return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from umbel.runs.events import Round


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterNode:
    """A node whose folder has been written."""

    name: str
    partition: int
    is_voter: bool
    address: str | None
    """None if it needs no open port."""
    folder: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class RosterChange:
    """A node has been added or revoked. The voters that were told pass it on to all the others."""

    node: ClusterNode
    told: tuple[str, ...]
    unreached: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Weights:
    """A safetensors file. Its path and its hash are None if the app left no weights."""

    round: int
    path: Path | None
    weights_sha256: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    """One node. A figure is None until it has been measured."""

    name: str
    partition: int
    role: Literal["aggregator", "voter", "client"]
    address: str | None
    is_online: bool
    waiting: str | None
    """What a voter says that it waits for."""
    mean_latency_ms: float | None
    cores: int | None
    ram_bytes: int | None
    calls: int
    """How often it has trained since it was last started."""
    train_seconds: float | None
    example_seconds: float | None
    cpu_load: float | None
    peak_ram_bytes: int | None
    uplink_bps: float | None
    downlink_bps: float | None
    evaluation_seconds: float | None = None
    """For one example, as `example_seconds` is in training."""
    overhead_seconds: float | None = None
    """What a call to it takes beyond its link and the ClientApp."""
    warmup_seconds: float | None = None
    """How much longer its first training took than the later ones."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterStatus:
    """A cluster as its voters see it, or if none answers, as one node last saw it."""

    aggregator: str | None
    """The node that has the role, or had it last."""
    round: int
    """The last that is committed."""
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
    """Those of the last round."""
    latency_ms: tuple[tuple[float | None, ...], ...]
    """A row is the node that measured. None is a link that is down, or not measured."""
    jitter_ms: tuple[tuple[float | None, ...], ...]
    loss: tuple[tuple[float | None, ...], ...]
    """The share of probes that got no answer."""
    server_seconds: float | None = None
    """The part of a round in which the aggregator waits for no client."""
    commit_seconds: float | None = None
    """From the end of a round until it counts."""

    def fleet_file(self) -> str:
        """The text of a fleet file with what has been measured, for `umbel.simulate`."""
        from umbel.cluster.exporting import fleet_file

        return fleet_file(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalRun:
    """A finished run of real nodes on one machine."""

    rounds: tuple[Round, ...]
    round_seconds: tuple[float, ...]
    """The length of each, with its commit. This is what `simulated_seconds` foretells."""
    status: ClusterStatus
    """At the end, with the hash of the weights and all that was measured."""
    folder: Path
    """It has a folder and a log for each node."""
