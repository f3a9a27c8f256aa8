"""Who tells whom about each neuron. Costs, motes and firmware all follow from this.

Every table has a row for each node and one more for the sink, and a column for each neuron of a
level. The sink makes the inputs that no node senses, and reads the outputs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from umbel.splitting.arrays import Bools, Ints

NO_NODE = -1


@dataclass(frozen=True, slots=True, eq=False)
class RadioExchange:
    """One stage on the radio: each node broadcasts its `sends`, and takes in its `wants`."""

    sends: Bools
    wants: Bools

    @classmethod
    def between(cls, has: Bools, wants: Bools) -> Self:
        """A value goes on the air only if another node wants it."""
        return cls(has & (wants.sum(axis=0) > wants), wants)

    @property
    def expected(self) -> Ints:
        """How many values each node hears for each neuron."""
        return np.asarray(self.wants * (self.sends.sum(axis=0) - self.sends))

    @property
    def rx(self) -> Ints:
        """Rx(p) of Section V."""
        return np.asarray(self.expected.sum(axis=1))

    @property
    def tx(self) -> Ints:
        """Tx(p) of Section V."""
        return np.asarray(self.sends.sum(axis=1))


@dataclass(frozen=True, slots=True, eq=False)
class NeuronLevel:
    """The inputs, or the neurons that one layer of weights leads to."""

    makes: Bools
    """Who computes a partial sum."""
    reads: Bools
    owns: Bools
    """Who alone finishes the neuron and broadcasts its value. Otherwise each reader does it."""

    @classmethod
    def of(cls, makes: Bools, reads: Bools, owners: Ints | None = None) -> Self:
        """Without `owners`, only a neuron with a single maker has one."""
        makers = makes.sum(axis=0)
        if owners is None:
            owns = makes & (makers == 1)
        else:
            owns = (np.arange(len(makes))[:, None] == owners) & (makers > 0)
        return cls(makes, reads, owns & reads.any(axis=0))

    @property
    def adds(self) -> Bools:
        """Who adds up the partial sums and applies the activation."""
        return np.where(self.owns.any(axis=0), self.owns, self.reads)

    @property
    def touches(self) -> Bools:
        """Who keeps the neuron in memory."""
        return self.makes | self.reads | self.owns

    @property
    def sums(self) -> RadioExchange:
        """Partial sums, on their way to be added."""
        return RadioExchange.between(self.makes, self.adds)

    @property
    def values(self) -> RadioExchange:
        """Finished values, on their way from owners to readers."""
        return RadioExchange.between(self.owns, self.reads)

    @property
    def traffic(self) -> Ints:
        """Rx + Tx of each node."""
        sums, values = self.sums, self.values
        return sums.rx + sums.tx + values.rx + values.tx


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightPlacement:
    """Where everything is."""

    nodes: int
    assignment: tuple[Ints, ...]
    """For each layer, the node of each weight, or NOBODY for a pruned one."""
    sensors: Ints
    """The node that senses each input, or NOBODY."""
    owners: tuple[Ints, ...] | None = None
    """For each layer, the owner of each neuron. None is the paper's protocol."""

    @cached_property
    def levels(self) -> tuple[NeuronLevel, ...]:
        """From the inputs to the outputs."""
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
        """The number of weights, by layer and node."""
        rows = self.nodes + 1
        return np.array([np.bincount(at[at != NO_NODE], minlength=rows) for at in self.assignment])


def neurons_by_node(layer: Ints, nodes: int) -> tuple[Bools, Bools]:
    """V_out and V_in of Section V: the neurons that each node's weights lead to, and come from."""
    outputs, inputs = layer.shape
    # NOBODY indexes the spare last row.
    makes, reads = np.zeros((nodes + 2, outputs), bool), np.zeros((nodes + 2, inputs), bool)
    makes[layer, np.arange(outputs)[:, None]] = True
    reads[layer, np.arange(inputs)] = True
    return makes[:-1], reads[:-1]


def input_makers(sensors: Ints, nodes: int) -> Bools:
    """Who makes each input."""
    return np.asarray(np.arange(nodes + 1)[:, None] == np.where(sensors == NO_NODE, nodes, sensors))


def sink_only(neurons: int, nodes: int) -> Bools:
    """A table in which only the sink takes part."""
    return input_makers(np.full(neurons, NO_NODE), nodes)
