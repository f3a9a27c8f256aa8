"""Cuts each layer's matrix of weights into nearly rectangular tiles, one for each node.

A layer's inputs are cut into strips, and each strip is cut across. A beam search chooses the number
of strips in each layer, and which node gets which tile: a node saves messages if it reads the
neurons that it makes in the layer before.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from umbel.splitting.arrays import Bools, Floats, Ints, single_threaded_blas
from umbel.splitting.plan.footprint import PacketCounts, sum_bytes
from umbel.splitting.plan.placement import (
    NO_NODE,
    NeuronLevel,
    WeightPlacement,
    input_makers,
    neurons_by_node,
    sink_only,
)
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.problem import PlacementProblem, choose_owners

_BEAM_WIDTH = 3
_FINALISTS = 6
MIN_SECONDS = 1.0
"""The time that tiling always gets.

Most tilings end well before that, and annealing cannot make up for one that is cut short.
"""


class _PartialTiling(NamedTuple):
    """A candidate of the beam search: the tiling of the layers so far."""

    load: Floats
    """Each node's cost for the levels before the one that the last tiled layer makes."""
    makes: Bools
    choices: tuple[tuple[int, Ints], ...] = ()
    """For each tiled layer, the number of strips and the node of each tile."""

    def rank(self) -> tuple[float, float]:
        """Return the key to sort by: the worst node's cost, and then the total."""
        return self.load[:-1].max(), self.load[:-1].sum()


@single_threaded_blas()
def tilings(problem: PlacementProblem, seconds: float = math.inf) -> list[WeightPlacement]:
    """Return good tilings, the best first.

    Some spread every layer over all nodes, and the others give each layer nodes of its own.
    """
    budget = SearchBudget(seconds)
    masks = [problem.masks[0] & (problem.pinned == NO_NODE), *problem.masks[1:]]
    counts = np.array([mask.sum() for mask in masks])
    shares = _shares(problem, int(counts.sum()))
    # Inputs of one sensor must lie side by side to fall into one strip.
    orders = [np.argsort(problem.sensors, kind="stable"), *(np.arange(len(m)) for m in masks[:-1])]
    masks = [mask[:, order] for mask, order in zip(masks, orders, strict=True)]
    found = []
    for quotas in (_spread(counts, shares), _stacked(counts, shares)):
        for partial in _beam_search(problem, masks, orders, quotas, budget)[:_FINALISTS]:
            layers = [
                _cut(mask, quota, strips, nodes)[:, np.argsort(order)]
                for mask, order, quota, (strips, nodes) in zip(
                    masks, orders, quotas, partial.choices, strict=True
                )
            ]
            found.append(problem.place(layers))
            if budget.spent == 1:
                break
    return sorted(found, key=problem.score)


def _shares(problem: PlacementProblem, free: int) -> Ints:
    """Divide the `free` (not pinned) weights among the nodes.

    The shares are even or, if the imbalance is unlimited, in proportion to each node's flash.
    """
    pinned = np.bincount(problem.pinned[problem.pinned != NO_NODE], minlength=problem.nodes)
    sizes = np.ones(problem.nodes)
    if problem.max_held == problem.weights:
        sizes = np.minimum(problem.capacity, 2 * problem.weights) + 1e-9
    wanted = np.maximum(problem.weights * sizes / sizes.sum() - pinned, 1e-9)
    return _apportion(free, wanted)


def _apportion(total: int, wanted: Floats | Ints) -> Ints:
    """Divide `total` into whole numbers in proportion to `wanted`, by the largest remainders."""
    exact = wanted * total / max(wanted.sum(), 1e-12)
    whole = np.floor(exact + 1e-9).astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return np.asarray(whole)


def _spread(counts: Ints, shares: Ints) -> Ints:
    """Return quotas of weights by layer and node, giving each node its share of every layer."""
    quotas = []
    for count in counts:
        quotas.append(_apportion(count, shares))
        shares = shares - quotas[-1]
    return np.array(quotas)


def _stacked(counts: Ints, shares: Ints) -> Ints:
    """Return quotas of weights by layer and node, filling the nodes one after another."""
    filled = np.minimum.outer(np.append(0, counts.cumsum()), np.append(0, shares.cumsum()))
    return np.asarray(np.diff(np.diff(filled, axis=0), axis=1))


def _cut(mask: Bools, quota: Ints, strips: int, nodes: Ints) -> Ints:
    """Cut a layer into tiles of `quota` weights, and give them to `nodes` strip by strip."""
    layer = np.full(mask.shape, NO_NODE, np.int16)
    nodes = nodes[quota[nodes] > 0]
    strip_of_tile = (np.arange(len(nodes)) * strips // max(len(nodes), 1)).astype(np.int16)
    layer.T[mask.T] = np.repeat(strip_of_tile, quota[nodes])
    holders = layer[mask]
    holders[np.argsort(holders, kind="stable")] = np.repeat(nodes, quota[nodes])
    layer[mask] = holders
    return layer


def _beam_search(
    problem: PlacementProblem,
    masks: list[Bools],
    orders: Sequence[Ints],
    quotas: Ints,
    budget: SearchBudget,
) -> list[_PartialTiling]:
    everyone = np.arange(problem.nodes)
    beam = [
        _PartialTiling(np.zeros(problem.nodes + 1), input_makers(problem.sensors, problem.nodes))
    ]
    for depth, (mask, order, quota) in enumerate(zip(masks, orders, quotas, strict=True)):
        pinned_makes, pinned_reads = (
            neurons_by_node(problem.pinned, problem.nodes) if not depth else (0, 0)
        )
        longer: list[_PartialTiling] = []
        for strips in _strip_counts(int(np.count_nonzero(quota))):
            if longer and budget.spent == 1:
                break
            layer = _cut(mask, quota, strips, everyone)[:, np.argsort(order)]
            makes, reads = neurons_by_node(layer, problem.nodes)
            options = []
            for partial in beam:
                for nodes in _node_orders(partial.makes, reads, quota, strips):
                    tiles = np.append(np.argsort(nodes), problem.nodes)
                    paid = _level_cost(problem, partial.makes, reads[tiles] | pinned_reads, depth)
                    choices = (*partial.choices, (strips, nodes))
                    made = (makes[tiles] | pinned_makes).astype(bool)
                    options.append(_PartialTiling(partial.load + paid, made, choices))
            longer += sorted(options, key=_PartialTiling.rank)[:_BEAM_WIDTH]
        beam = longer
    sink = sink_only(len(masks[-1]), problem.nodes)
    ended = [
        p._replace(load=p.load + _level_cost(problem, p.makes, sink, len(masks))) for p in beam
    ]
    return sorted(ended, key=_PartialTiling.rank)


def _strip_counts(tiles: int) -> list[int]:
    """List the numbers of strips to try: the divisors of `tiles`, and a geometric series.

    Those that give the squarest tiles come first, in case time runs out.
    """
    tiles = max(tiles, 1)
    divisors = {count for count in range(1, tiles + 1) if tiles % count == 0}
    ladder = {round(count) for count in np.geomspace(1, tiles, 9)}
    return sorted(divisors | ladder, key=lambda count: (abs(np.log(count**2 / tiles)), count))


def _node_orders(makes: Bools, reads: Bools, quota: Ints, strips: int) -> Iterator[Ints]:
    """Yield orders in which to give the tiles to the nodes.

    They are by strip, across the strips, and the matching in which the nodes read the most neurons
    that they make themselves.
    """
    everyone = np.arange(len(quota))
    yield everyone
    if np.ptp(quota) <= 1 and len(quota) % strips == 0 and 1 < strips < len(quota):
        yield everyone.reshape(-1, strips).T.ravel()
    saved = reads[:-1].astype(np.float32) @ makes[:-1].T
    is_misfit = np.abs(quota[:, None] - quota) > 1
    matched = linear_sum_assignment(np.where(is_misfit, np.inf, -saved))[1]
    if saved[everyone, matched].sum() > saved.trace():
        yield matched


def _level_cost(problem: PlacementProblem, makes: Bools, reads: Bools, depth: int) -> Floats:
    """Return what one level costs each node: in values if they are the objective, else in bytes."""
    reads = reads.astype(bool)
    owners = choose_owners(makes, reads) if problem.has_owners and depth else None
    level = NeuronLevel.of(makes, reads, owners)
    cost = problem.memory_weight * level.touches.sum(axis=1)
    if problem.objective.name == "values":
        return np.asarray(level.traffic + cost)
    widths = sum_bytes(problem.precision, problem.sizes[depth - 1]), problem.byte_costs.value
    for exchange, width in zip((level.sums, level.values), widths, strict=True):
        air = PacketCounts.of(exchange, width, problem.packet_bytes)
        cost = cost + air.rx_bytes + air.tx_bytes
    return np.asarray(cost, float)
