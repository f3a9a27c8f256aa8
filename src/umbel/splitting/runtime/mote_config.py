"""The data that a mote starts with, the commands that it takes, and the report that it gives."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.models.activations import Activation
from umbel.splitting.models.graph import GraphLayer, Region, TensorShape
from umbel.splitting.plan.cuts import Transfer


class RoundKind(IntEnum):
    """What the motes do in a round."""

    DISCOVER = 0
    GATHER = 1
    """Receive and keep an example's inputs, so that later rounds need not send them again."""
    INFER = 2
    TRAIN = 3


class RoundCommand(NamedTuple):
    """The body of a START packet: the kind of round, the example, and the learning rate."""

    kind: int
    example: int = 0
    rate: float = 0.0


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
    """What every mote knows when it starts."""

    number: int
    sink: int
    tag: int
    packet_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class DenseMoteConfig(MoteConfig):
    """What a mote of a dense network knows."""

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


class StageShard(NamedTuple):
    """A mote's part of one tensor of a graph."""

    shape: TensorShape
    made: Region | None
    shard: GraphLayer | None
    """The layer that computes `made`, with only the weights for that. None for the input."""
    outgoing: list[Transfer]
    incoming: list[Transfer]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class GraphMoteConfig(MoteConfig):
    """What a mote of a graph knows."""

    stages: tuple[StageShard, ...]
    dtype: str
    readings: Any
    """The region of the input that it senses, for each example."""


AnyMoteConfig = DenseMoteConfig | GraphMoteConfig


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
