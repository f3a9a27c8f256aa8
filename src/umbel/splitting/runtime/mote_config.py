"""The data that a mote starts with, and the report that it gives after a run."""

from dataclasses import dataclass
from typing import NamedTuple

from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.models.activations import Activation


class StageRole(NamedTuple):
    """What a mote sends and receives in one stage."""

    sends: Ints
    """The neurons for which it broadcasts a value."""
    expected: Ints
    """For each neuron of the level, how many values it must receive."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LayerShard:
    """A mote's part of one layer. Training changes `weights` and `bias` in place.

    `weights` is the block of the layer's matrix with these `rows` (the neurons that the mote makes)
    and `columns` (those that it reads).
    """

    rows: Ints
    columns: Ints
    holds: Bools
    """Which weights in those rows and columns belong to this mote. The others are zero."""
    weights: Floats
    keeps_bias: Bools
    bias: Floats
    adds: Bools
    activation: Activation


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class MoteConfig:
    """Everything that a mote knows when it starts."""

    number: int
    sink: int
    tag: int
    packet_bytes: int
    roles: tuple[StageRole, ...]
    """Its role in each stage.

    First come the sums and the values of each level in the forward pass. The same two stages of the
    backward pass follow, for each level but the inputs.
    """
    shards: tuple[LayerShard, ...]
    senses: Bools
    readings: Floats
    """The values of the inputs that it senses, with a row for each example."""
    targets: Floats | None
    are_logits: bool


@dataclass(slots=True)
class TrafficCounters:
    """A mote's running counts. They become the public `MoteTraffic`, which explains them."""

    rx: int = 0
    tx: int = 0
    backward_rx: int = 0
    backward_tx: int = 0
    packets: int = 0
    resent_packets: int = 0
    control_packets: int = 0


class MoteReport(NamedTuple):
    """A mote's counters and current weights. They are read directly, not over the radio."""

    counters: TrafficCounters
    shards: tuple[LayerShard, ...]


class OutgoingPacket(NamedTuple):
    """An encoded packet that a mote wants to have sent."""

    data: bytes
    to: int | None = None
    """The number of the receiving mote, or None for a broadcast."""
