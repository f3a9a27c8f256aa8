"""The problem of cutting a graph's layers, and the score by which cuts are compared."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.models.graph import Region
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.plan.cuts import Cut, GraphPlacement
from umbel.splitting.plan.graph_costs import CostedStage, GraphCosts, GraphSizes
from umbel.splitting.search.objective import Objective

Cuts = tuple[Cut, ...]

_MAX_CACHED_NUMBERS = 5_000_000


class CutScore(NamedTuple):
    """Compares cuts by their excess, and then by their cost. Lower is better."""

    excess: float
    """By how much the limits are broken, as shares of each. It is a norm, which spreads a lack."""
    cost: float
    spread: float
    """A smooth maximum of the nodes' costs, which also falls when the second worst improves."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CutProblem:
    """The graph, the limits of the nodes, and how costs are counted."""

    network: GraphNetwork
    sizes: GraphSizes
    flash_limits: Floats
    ram_limits: Floats
    sensed: dict[int, Region]
    objective: Objective
    has_private_inputs: bool = False
    memory_weight: float = 0.0
    imbalance: float = math.inf
    _cache: dict[object, CostedStage] = field(default_factory=dict)

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return len(self.flash_limits)

    @cached_property
    def max_held(self) -> float:
        """The most weights that a node may hold."""
        return (1 + self.imbalance) * max(math.ceil(self.network.weights / self.nodes), 1)

    @cached_property
    def _deciding_cuts(self) -> list[list[int]]:
        """For each tensor, the cuts on which its stage depends."""
        tensors = enumerate(self.network.readers)
        return [[each - 1 for each in (tensor, *readers) if each] for tensor, readers in tensors]

    def place(self, cuts: Cuts) -> GraphPlacement:
        """Turn cuts into a placement."""
        return GraphPlacement(nodes=self.nodes, cuts=cuts, sensed=self.sensed)

    def costs(self, cuts: Cuts) -> GraphCosts:
        """Count the costs. A stage is counted only the first time that it is seen."""
        if len(self._cache) * (self.nodes + 20) * 16 > _MAX_CACHED_NUMBERS:
            self._cache.clear()
        placement, stages = self.place(cuts), []
        for tensor, deciding in enumerate(self._deciding_cuts):
            key = tensor, *[cuts[each] for each in deciding]
            if (costed := self._cache.get(key)) is None:
                stage = placement.stage(self.network, tensor, self.sizes.values_per_packet)
                costed = CostedStage.of(self.network, stage, self.nodes, self.sizes)
                self._cache[key] = costed
            stages.append(costed)
        return GraphCosts(stages, self.sizes)

    def score(self, cuts: Cuts, *, is_exact: bool = True) -> CutScore:
        """Compute the score. Unless it `is_exact`, gaps between a node's buffers are ignored."""
        costs = self.costs(cuts)
        values = costs.values
        shares = [costs.flash_bytes[:-1] / self.flash_limits, values.weights[:-1] / self.max_held]
        if self.ram_limits.min() < math.inf:
            ram = costs.ram_bytes if is_exact else costs.min_ram_bytes
            shares.append(ram[:-1] / self.ram_limits)
        excess = np.linalg.norm(np.maximum(np.subtract(shares, 1), 0))
        if self.has_private_inputs:
            excess += costs.by_stage.tx[0, :-1].sum() / self.network.sizes[0]
        memory_cost = self.memory_weight * values.memory
        terms = self.objective.terms(lambda: costs.loads, values.communication, memory_cost)
        return CutScore(float(excess), float(terms.max()), float((terms**4).sum() ** 0.25))


def cut_lower_bound(network: GraphNetwork, sensed: dict[int, Region], nodes: int) -> int:
    """Bound the worst node's Rx + Tx: some node receives each input, and sends each output."""
    is_read, shape = np.zeros(network.input_shape, bool), network.input_shape
    for layer in (network.layers[reader - 1] for reader in network.readers[0]):
        for row in range(layer.shape.rows):
            if region := layer.reads(Region(row, row + 1, 0, layer.shape.channels), shape):
                is_read[region.slices] = True
    received = int(is_read[sensed[nodes].slices].sum()) if nodes in sensed else 0
    return math.ceil((received + network.sizes[-1]) / nodes)
