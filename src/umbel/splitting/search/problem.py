"""The problem that a search solves, and the score by which placements are compared."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.options import Precision
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.footprint import ByteCosts, PacketCounts, memory_use, stage_loads
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.plan.timing import StageLoads
from umbel.splitting.search.objective import Objective

DEFAULT_IMBALANCE = 0.03


class PlacementScore(NamedTuple):
    """Compares placements, first by their excess and then by their cost. Lower is better."""

    excess: float
    """By how many weights the limits are broken. Missing bytes are converted to weights."""
    cost: float


@dataclass(frozen=True, kw_only=True, eq=False)
class PlacementProblem:
    """The weights to place, the limits of the nodes, and how costs are counted."""

    masks: tuple[Bools, ...]
    byte_costs: ByteCosts
    precision: Precision = "float"
    packet_bytes: int = MICA2_PACKET_BYTES
    objective: Objective = field(default_factory=Objective)
    flash_limits: Floats
    """The bytes of flash of each node, or infinity if it has no limit."""
    ram_limits: Floats
    sensors: Ints
    has_private_inputs: bool = False
    has_owners: bool = False
    memory_weight: float = 0.0
    imbalance: float = DEFAULT_IMBALANCE

    @property
    def nodes(self) -> int:
        """The number of nodes: the paper's P."""
        return len(self.flash_limits)

    @property
    def sizes(self) -> list[int]:
        """The number of neurons in each level, from the inputs to the outputs."""
        return [self.masks[0].shape[1], *map(len, self.masks)]

    @cached_property
    def weights(self) -> int:
        """The number of weights to place, which leaves out those that are pruned."""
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
    def capacity(self) -> Floats:
        """How many weights each node's flash could hold, if it held only them and the code."""
        return (
            np.maximum(self.flash_limits - self.byte_costs.fixed_flash, 0) / self.byte_costs.value
        )

    @cached_property
    def pinned(self) -> Ints:
        """For each weight of the first layer, the node that it must be on, or NO_NODE.

        With private inputs, the weights of a sensed input are pinned to its sensor.
        """
        is_pinned = self.masks[0] & self.has_private_inputs
        return np.where(is_pinned, self.sensors, NO_NODE).astype(np.int16)

    def place(self, assignment: list[Ints]) -> WeightPlacement:
        """Turn an assignment into a placement, with the pinned weights and any owners."""
        first = np.where(self.pinned == NO_NODE, assignment[0], self.pinned)
        layers = tuple(layer.astype(np.int16) for layer in (first, *assignment[1:]))
        bare = WeightPlacement(nodes=self.nodes, assignment=layers, sensors=self.sensors)
        return with_owners(bare) if self.has_owners else bare

    def overflow(self, placement: WeightPlacement) -> tuple[Floats, Floats]:
        """Return the bytes of flash and the bytes of RAM that each node lacks."""
        flash, ram = memory_use(placement, ValueCosts.of(placement), self.byte_costs)
        return (
            np.maximum(flash[:-1] - self.flash_limits, 0),
            np.maximum(ram[:-1] - self.ram_limits, 0),
        )

    def excess(self, placement: WeightPlacement) -> float:
        """Return the excess of a `PlacementScore`."""
        held = placement.held.sum(axis=0)[:-1]
        excess = np.abs(held - np.clip(held, self.min_held, self.max_held)).sum()
        if self.has_limits:
            excess += np.sum(self.overflow(placement)) / self.byte_costs.value
        return float(excess)

    def terms(self, placement: WeightPlacement) -> Floats:
        """Return the numbers whose maximum is the cost."""
        costs = ValueCosts.of(placement)

        def loads() -> StageLoads:
            air = PacketCounts.by_stage(placement, self.precision, self.packet_bytes)
            return stage_loads(placement, air)

        return self.objective.terms(loads, costs.communication, self.memory_weight * costs.memory)

    def score(self, placement: WeightPlacement) -> PlacementScore:
        """Compute the score of a placement."""
        cost = float(self.terms(placement).max())
        is_count = self.objective.name == "values"
        return PlacementScore(self.excess(placement), round(cost, 9) if is_count else cost)


def with_owners(placement: WeightPlacement) -> WeightPlacement:
    """Choose an owner for each neuron, for the "owner" protocol."""
    owners = (choose_owners(level.makes, level.reads) for level in placement.levels[1:])
    return replace(placement, owners=tuple(owners))


def choose_owners(makes: Bools, reads: Bools) -> Ints:
    """Give each neuron to a node that saves the most messages by owning it. Ties take turns."""
    savings = makes[:-1].astype(np.int8) + reads[:-1]
    is_best = savings == savings.max(axis=0)
    turns = np.arange(makes.shape[1]) % is_best.sum(axis=0)
    return np.asarray((is_best.cumsum(axis=0) > turns).argmax(axis=0), np.int16)
