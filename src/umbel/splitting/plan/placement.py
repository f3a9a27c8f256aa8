"""Where each weight is, and which nodes therefore send and receive each neuron.

The costs, the motes and the firmware are all derived from this module, and share its terms. A
*level* is the inputs, or the neurons that one layer of weights leads to. A node *makes* a neuron if
it holds a weight that leads to it, and so computes a partial sum of it. A node *reads* a neuron if
it holds a weight that comes from it. Each level has two *stages* on the radio: first partial sums
are sent, and then finished values.

The *sink* is the base station. It makes the inputs that no node senses, and reads the outputs.
Every table has a row for each node and a last row for the sink, and a column for each neuron of a
level.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from umbel.splitting.arrays import Bools, Ints

NO_NODE = -1


@dataclass(frozen=True, slots=True, eq=False)
class RadioExchange:
    """One stage on the radio: each node broadcasts its `sends` and receives its `wants`."""

    sends: Bools
    wants: Bools

    @classmethod
    def between(cls, has: Bools, wants: Bools) -> Self:
        """Build the exchange in which a node sends a value that it has only if another wants it."""
        return cls(has & (wants.sum(axis=0) > wants), wants)

    @property
    def expected(self) -> Ints:
        """How many values each node receives for each neuron."""
        return np.asarray(self.wants * (self.sends.sum(axis=0) - self.sends))

    @property
    def rx(self) -> Ints:
        """How many values each node receives: Rx(p) in Section V of the paper."""
        return np.asarray(self.expected.sum(axis=1))

    @property
    def tx(self) -> Ints:
        """How many values each node sends: Tx(p) in Section V of the paper."""
        return np.asarray(self.sends.sum(axis=1))


@dataclass(frozen=True, slots=True, eq=False)
class NeuronLevel:
    """What each node does with each neuron of one level."""

    makes: Bools
    """Which nodes compute a partial sum of the neuron."""
    reads: Bools
    owns: Bools
    """Which node, if any, adds up the neuron and broadcasts its value.

    If a neuron has no owner, each of its readers adds it up.
    """

    @classmethod
    def of(cls, makes: Bools, reads: Bools, owners: Ints | None = None) -> Self:
        """Build a level. Without `owners`, a neuron has an owner only if a single node makes it."""
        makers = makes.sum(axis=0)
        if owners is None:
            owns = makes & (makers == 1)
        else:
            owns = (np.arange(len(makes))[:, None] == owners) & (makers > 0)
        return cls(makes, reads, owns & reads.any(axis=0))

    @property
    def adds(self) -> Bools:
        """Which nodes add up the partial sums and apply the activation."""
        return np.where(self.owns.any(axis=0), self.owns, self.reads)

    @property
    def touches(self) -> Bools:
        """Which nodes keep the neuron in memory."""
        return self.makes | self.reads | self.owns

    @property
    def sums(self) -> RadioExchange:
        """The stage that carries partial sums from the makers to the nodes that add them up."""
        return RadioExchange.between(self.makes, self.adds)

    @property
    def values(self) -> RadioExchange:
        """The stage that carries finished values from the owners to the readers."""
        return RadioExchange.between(self.owns, self.reads)

    @property
    def traffic(self) -> Ints:
        """How many values each node receives and sends in both stages together."""
        sums, values = self.sums, self.values
        return sums.rx + sums.tx + values.rx + values.tx


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightPlacement:
    """Which node holds each weight, senses each input, and owns each neuron."""

    nodes: int
    assignment: tuple[Ints, ...]
    """For each layer, the node that holds each weight, or NO_NODE for a pruned weight."""
    sensors: Ints
    """The node that senses each input, or NO_NODE if the sink supplies it."""
    owners: tuple[Ints, ...] | None = None
    """For each layer, the owner of each neuron. None means the paper's "direct" protocol."""

    @cached_property
    def levels(self) -> tuple[NeuronLevel, ...]:
        """The levels, from the inputs to the outputs."""
        makes, reads = zip(
            *(neurons_by_node(layer, self.nodes) for layer in self.assignment), strict=True
        )
        return tuple(
            map(
                NeuronLevel.of,
                [input_makers(self.sensors, self.nodes), *makes],
                [*reads, sink_only(len(self.assignment[-1]), self.nodes)],
                [None, *(self.owners or [None] * len(makes))],
            )
        )

    @cached_property
    def held(self) -> Ints:
        """How many weights each node holds, with a row for each layer."""
        rows = self.nodes + 1
        return np.array([np.bincount(at[at != NO_NODE], minlength=rows) for at in self.assignment])


def neurons_by_node(layer: Ints, nodes: int) -> tuple[Bools, Bools]:
    """Return which neurons each node makes and reads in a layer: V_out and V_in of Section V."""
    outputs, inputs = layer.shape
    # NO_NODE indexes the spare last row.
    makes, reads = np.zeros((nodes + 2, outputs), bool), np.zeros((nodes + 2, inputs), bool)
    makes[layer, np.arange(outputs)[:, None]] = True
    reads[layer, np.arange(inputs)] = True
    return makes[:-1], reads[:-1]


def input_makers(sensors: Ints, nodes: int) -> Bools:
    """Return the table of which node makes each input: its sensor, or else the sink."""
    return np.asarray(np.arange(nodes + 1)[:, None] == np.where(sensors == NO_NODE, nodes, sensors))


def sink_only(neurons: int, nodes: int) -> Bools:
    """Return a table in which only the sink's row is set."""
    return input_makers(np.full(neurons, NO_NODE), nodes)
