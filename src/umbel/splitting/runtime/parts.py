"""What a mote is made from, and what it reports."""

from dataclasses import dataclass
from typing import NamedTuple

from umbel.splitting.activations import Activation
from umbel.splitting.arrays import Flags, Floats, Ints


class Duty(NamedTuple):
    """A mote's part in one stage."""

    sends: Ints
    """The neurons that it broadcasts."""
    expected: Ints
    """For each neuron of the level, how many values it must hear."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Share:
    """A mote's part of one layer. Training changes `weights` and `bias` in place."""

    rows: Ints
    columns: Ints
    holds: Flags
    """Which weights between those rows and columns are its own. The others are zero."""
    weights: Floats
    keeps_bias: Flags
    bias: Floats
    adds: Flags
    activation: Activation


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Brief:
    """All that one mote knows."""

    number: int
    sink: int
    tag: int
    packet_bytes: int
    duties: tuple[Duty, ...]
    """By stage: the sums and the values of each level, and then the same backward from level 1."""
    shares: tuple[Share, ...]
    senses: Flags
    readings: Floats
    """What its sensors show in each example."""
    targets: Floats | None
    are_logits: bool


@dataclass(slots=True)
class Tally:
    """The counts of a MoteTraffic."""

    rx: int = 0
    tx: int = 0
    backward_rx: int = 0
    backward_tx: int = 0
    packets: int = 0
    resent_packets: int = 0
    control_packets: int = 0


class Report(NamedTuple):
    """What is read from a mote after a run, by cable as it were."""

    tally: Tally
    shares: tuple[Share, ...]


class Outgoing(NamedTuple):
    """A packet for the radio."""

    data: bytes
    to: int | None = None
    """None is a broadcast."""
