"""What a search is asked, and how its answers are judged."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.footprint import ByteCosts, memory_use
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement


class PlacementScore(NamedTuple):
    """Lower is better, and keeping to the limits comes first."""

    excess: float
    """By how much limits are broken, in weights or in the bytes of as many."""
    cost: float


@dataclass(frozen=True, kw_only=True, eq=False)
class PlacementProblem:
    """Weights to place, and the nodes to place them on."""

    masks: tuple[Bools, ...]
    byte_costs: ByteCosts
    flash_limits: Floats
    """For each node; infinite where there is none."""
    ram_limits: Floats
    sensors: Ints
    has_private_inputs: bool = False
    has_owners: bool = False
    memory_weight: float = 0.0
    imbalance: float = 0.03

    @property
    def nodes(self) -> int:
        """P."""
        return len(self.flash_limits)

    @cached_property
    def weights(self) -> int:
        """How many there are to place."""
        return sum(int(mask.sum()) for mask in self.masks)

    @property
    def has_limits(self) -> bool:
        """Whether the memory of any node is limited."""
        return bool(np.isfinite([self.flash_limits, self.ram_limits]).any())

    @property
    def min_held(self) -> int:
        """The fewest weights that a node may hold."""
        return 0 if self.imbalance else self.weights // self.nodes

    @property
    def max_held(self) -> int:
        """The most weights that a node may hold."""
        even = math.ceil(self.weights / self.nodes)
        return math.floor(min(self.weights, round((1 + self.imbalance) * even, 6)))

    @property
    def room(self) -> Floats:
        """The most weights that each node's flash could hold, if it held nothing else."""
        return (
            np.maximum(self.flash_limits - self.byte_costs.fixed_flash, 0) / self.byte_costs.value
        )

    @cached_property
    def pinned(self) -> Ints:
        """The node that each weight of the first layer must be on, or NOBODY."""
        is_pinned = self.masks[0] & self.has_private_inputs
        return np.where(is_pinned, self.sensors, NO_NODE).astype(np.int16)

    def place(self, assignment: list[Ints]) -> WeightPlacement:
        """Complete an assignment with the pinned weights and the owners."""
        first = np.where(self.pinned == NO_NODE, assignment[0], self.pinned)
        layers = tuple(layer.astype(np.int16) for layer in (first, *assignment[1:]))
        bare = WeightPlacement(nodes=self.nodes, assignment=layers, sensors=self.sensors)
        return with_owners(bare) if self.has_owners else bare

    def overflow(self, placement: WeightPlacement) -> tuple[Floats, Floats]:
        """The bytes of flash and of RAM that each node lacks."""
        flash, ram = memory_use(placement, ValueCosts.of(placement), self.byte_costs)
        return (
            np.maximum(flash[:-1] - self.flash_limits, 0),
            np.maximum(ram[:-1] - self.ram_limits, 0),
        )

    def score(self, placement: WeightPlacement) -> PlacementScore:
        """Judge a placement."""
        costs = ValueCosts.of(placement)
        held = costs.weights[:-1]
        excess = np.abs(held - np.clip(held, self.min_held, self.max_held)).sum()
        if self.has_limits:
            excess += np.sum(self.overflow(placement)) / self.byte_costs.value
        return PlacementScore(float(excess), round(costs.objective(self.memory_weight), 9))


def with_owners(placement: WeightPlacement) -> WeightPlacement:
    """Give each neuron an owner."""
    owners = (choose_owners(level.makes, level.reads) for level in placement.levels[1:])
    return replace(placement, owners=tuple(owners))


def choose_owners(makes: Bools, reads: Bools) -> Ints:
    """Let the nodes that would save the most messages by owning a neuron take turns."""
    savings = makes[:-1].astype(np.int8) + reads[:-1]
    is_best = savings == savings.max(axis=0)
    turns = np.arange(makes.shape[1]) % is_best.sum(axis=0)
    return np.asarray((is_best.cumsum(axis=0) > turns).argmax(axis=0), np.int16)
