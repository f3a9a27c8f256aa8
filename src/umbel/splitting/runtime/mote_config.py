"""What a mote is made from, and what it reports."""

from dataclasses import dataclass
from typing import NamedTuple

from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.models.activations import Activation


class StageRole(NamedTuple):
    """A mote's part in one stage."""

    sends: Ints
    """The neurons that it broadcasts."""
    expected: Ints
    """For each neuron of the level, how many values it must hear."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LayerShard:
    """A mote's part of one layer. Training changes `weights` and `bias` in place."""

    rows: Ints
    columns: Ints
    holds: Bools
    """Which weights between those rows and columns are its own. The others are zero."""
    weights: Floats
    keeps_bias: Bools
    bias: Floats
    adds: Bools
    activation: Activation


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class MoteConfig:
    """All that one mote knows."""

    number: int
    sink: int
    tag: int
    packet_bytes: int
    roles: tuple[StageRole, ...]
    """By stage: the sums and the values of each level, and then the same backward from level 1."""
    shards: tuple[LayerShard, ...]
    senses: Bools
    readings: Floats
    """What its sensors show in each example."""
    targets: Floats | None
    are_logits: bool


@dataclass(slots=True)
class TrafficCounters:
    """The counts of a MoteTraffic."""

    rx: int = 0
    tx: int = 0
    backward_rx: int = 0
    backward_tx: int = 0
    packets: int = 0
    resent_packets: int = 0
    control_packets: int = 0


class MoteReport(NamedTuple):
    """What is read from a mote after a run, by cable as it were."""

    counters: TrafficCounters
    shards: tuple[LayerShard, ...]


class OutgoingPacket(NamedTuple):
    """A packet for the radio."""

    data: bytes
    to: int | None = None
    """None is a broadcast."""
