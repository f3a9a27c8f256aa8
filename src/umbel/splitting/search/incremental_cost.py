"""The costs of plan/costs.py, compiled with numba and updated as single weights move.

Neurons are numbered through all levels, and weights by layer, output and input. A weight has two
sides: READ, the neuron that it comes from, and MAKE, the one that it leads to. All integers have 64
bits, since numba would compile a function again for each mix of widths.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from umbel.jit import compiled
from umbel.splitting.arrays import Bools, Floats, Ints
from umbel.splitting.plan import footprint
from umbel.splitting.plan.footprint import ByteCosts
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.search.baselines import to_assignment
from umbel.splitting.search.numba_support import ADD, SUBTRACT, ZERO
from umbel.splitting.search.problem import PlacementProblem

READ, MAKE = 0, 1
RX, TX, NEURONS, INNER, HELD, LAYERS = range(6)
"""The rows of `IncrementalCost.totals`.

From LAYERS on, each layer has three rows: the neurons read, the neurons made, and the weights held.
"""

_block_bytes = compiled(footprint.block_bytes)
_flash_bytes = compiled(footprint.flash_bytes)
_ram_bits = compiled(footprint.ram_bits)


class WeightGraph(NamedTuple):
    """The network as a graph of neurons and weights. It does not change during a search."""

    ends: Ints
    """For each side and weight, the neuron at that end."""
    depth: Ints
    """The level of each neuron."""
    starts: Ints
    """For each side and neuron, the index in `weights` at which its weights begin."""
    weights: Ints
    """For each side, the numbers of all weights, sorted by their neuron on that side."""
    is_pinned: Bools

    @classmethod
    def of(cls, problem: PlacementProblem) -> Self:
        """Index the problem's weights by neuron."""
        sizes = problem.sizes
        firsts = np.cumsum([0, *sizes])
        ends = np.hstack(
            [
                np.array(np.nonzero(mask)[::-1]) + firsts[depth : depth + 2, None]
                for depth, mask in enumerate(problem.masks)
            ]
        ).astype(np.int64, order="C")
        starts = [np.bincount(side + 1, minlength=firsts[-1] + 1).cumsum() for side in ends]
        is_pinned = np.zeros(problem.weights, bool)
        first = problem.pinned[problem.masks[0]]
        is_pinned[: len(first)] = first != NO_NODE
        return cls(
            ends=ends,
            depth=np.repeat(np.arange(len(sizes), dtype=np.int64), sizes),
            starts=np.array(starts, np.int64),
            weights=np.argsort(ends, axis=1, kind="stable").astype(np.int64),
            is_pinned=is_pinned,
        )


class SearchLimits(NamedTuple):
    """The problem's limits and cost settings, in a form that compiled code can take."""

    memory_weight: float
    min_held: int
    max_held: int
    has_limits: bool
    memory_bytes: Floats
    """A row with each node's flash, and a row with each node's RAM."""
    byte_costs: ByteCosts

    @classmethod
    def of(cls, problem: PlacementProblem) -> Self:
        """Copy the limits from a problem."""
        return cls(
            float(problem.memory_weight),
            problem.min_held,
            problem.max_held,
            problem.has_limits,
            np.array([problem.flash_limits, problem.ram_limits], float),
            problem.byte_costs,
        )


class IncrementalCost(NamedTuple):
    """A placement, with running totals of its costs. Tables by node end with the sink."""

    holder: Ints
    """The node that holds each weight."""
    owner: Ints
    """The node that owns each neuron, or NO_NODE."""
    counts: Ints
    """For each side, neuron and node, how many weights the node holds there.

    An extra last column counts the nodes that hold any.
    """
    totals: Ints

    @classmethod
    def of(cls, graph: WeightGraph, placement: WeightPlacement) -> Self:
        """Compute the counts and totals of a placement from scratch."""
        sink, inputs = placement.nodes, len(placement.sensors)
        holder = np.concatenate([layer[layer != NO_NODE] for layer in placement.assignment])
        owner = np.full(len(graph.depth), NO_NODE, np.int64)
        if placement.owners:
            owner[inputs:] = np.concatenate(placement.owners)
        counts = np.zeros((2, len(owner), sink + 2), np.int64)
        for side in (READ, MAKE):
            cells = graph.ends[side] * (sink + 2) + holder
            counts[side].flat = np.bincount(cells, minlength=counts[side].size)
        counts[MAKE, :inputs, :-1] = placement.levels[0].makes.T
        counts[READ, -len(placement.assignment[-1]) :, sink] = 1
        counts[..., -1] = np.count_nonzero(counts, axis=-1)
        totals = np.zeros((LAYERS + 3 * len(placement.assignment), sink + 1), np.int64)
        totals[HELD] = placement.held.sum(axis=0)
        totals[LAYERS + READ :: 3] = [level.reads.sum(axis=1) for level in placement.levels[:-1]]
        totals[LAYERS + MAKE :: 3] = [level.makes.sum(axis=1) for level in placement.levels[1:]]
        totals[LAYERS + 2 :: 3] = placement.held
        for neuron, depth in enumerate(graph.depth):
            add_neuron_cost(counts, totals, neuron, depth, owner[neuron], ADD)
        return cls(holder.astype(np.int64), owner, counts, totals)


def to_placement(problem: PlacementProblem, holder: Ints, owner: Ints) -> WeightPlacement:
    """Convert the `holder` and `owner` arrays of an `IncrementalCost` to a placement."""
    placement = WeightPlacement(
        nodes=problem.nodes,
        assignment=tuple(to_assignment(problem.masks, holder)),
        sensors=problem.sensors,
    )
    if not problem.has_owners:
        return placement
    firsts = np.cumsum([mask.shape[1] for mask in problem.masks])
    return replace(placement, owners=tuple(np.split(owner.copy(), firsts)[1:]))


@compiled
def add_neuron_cost(
    counts: Ints, totals: Ints, neuron: int, depth: int, owner: int, sign: int
) -> None:
    """Add what one neuron costs each node to the totals. `sign` is ADD or SUBTRACT."""
    readers, makers = counts[READ, neuron, -1], counts[MAKE, neuron, -1]
    is_owned = owner != NO_NODE and readers > 0 and makers > 0
    for node in range(totals.shape[1] - 1):
        reads, makes = counts[READ, neuron, node] > 0, counts[MAKE, neuron, node] > 0
        if is_owned and node == owner:
            rx, tx = makers - makes, readers > reads
        elif not (reads or makes):
            continue
        elif is_owned:
            rx, tx = 1 * reads, makes
        else:
            rx, tx = reads * (makers - makes), makes and readers > reads
        totals[RX, node] += sign * rx
        totals[TX, node] += sign * tx
        totals[NEURONS, node] += sign
        totals[INNER, node] += sign * (depth > 0)


@compiled
def move_weight(
    graph: WeightGraph, state: IncrementalCost, weight: int, to: int, is_costed: bool
) -> None:
    """Move a weight to another node.

    Without `is_costed`, the totals are left invalid. That is for undoing moves, where restoring a
    copy of the totals is quicker than updating them.
    """
    counts, totals, origin = state.counts, state.totals, state.holder[weight]
    row = LAYERS + 3 * graph.depth[graph.ends[READ, weight]]
    state.holder[weight] = to
    for side in range(2):
        neuron = graph.ends[side, weight]
        leaves, joins = counts[side, neuron, origin] == 1, counts[side, neuron, to] == 0
        if is_costed and (leaves or joins):
            add_neuron_cost(
                counts, totals, neuron, graph.depth[neuron], state.owner[neuron], SUBTRACT
            )
        counts[side, neuron, origin] -= 1
        counts[side, neuron, to] += 1
        counts[side, neuron, -1] += 1 * joins - leaves
        if is_costed and (leaves or joins):
            add_neuron_cost(counts, totals, neuron, graph.depth[neuron], state.owner[neuron], ADD)
            totals[row + side, origin] -= leaves
            totals[row + side, to] += joins
    for total in (HELD + 0, row + 2):
        totals[total, origin] -= 1
        totals[total, to] += 1


@compiled
def score_totals(
    totals: Ints, limits: SearchLimits, target: float
) -> tuple[float, float, float, float]:
    """Return the excess and cost of a `PlacementScore`, and two sums for the annealer's energy.

    These are the sum of all nodes' costs, and the sum of the amounts by which they exceed `target`.
    """
    excess = worst = total = above = 0.0
    for node in range(totals.shape[1] - 1):
        rx, neurons, held = totals[RX, node], totals[NEURONS, node], totals[HELD, node]
        cost = rx + totals[TX, node] + limits.memory_weight * (held + neurons)
        worst, total, above = max(worst, cost), total + cost, above + max(cost - target, 0.0)
        excess += max(held - limits.max_held, limits.min_held - held, 0)
        if limits.has_limits:
            byte_costs, inner, blocks = limits.byte_costs, totals[INNER, node], ZERO
            for row in range(LAYERS, len(totals), 3):
                cells = totals[row + READ, node] * totals[row + MAKE, node]
                blocks += _block_bytes(totals[row + 2, node], cells, byte_costs.value)
            flash = (
                _flash_bytes(byte_costs, blocks, neurons, inner, rx) - limits.memory_bytes[0, node]
            )
            ram = (_ram_bits(byte_costs, neurons, inner, rx) + 7) // 8 - limits.memory_bytes[
                1, node
            ]
            excess += (max(flash, 0.0) + max(ram, 0.0)) / byte_costs.value
    return excess, worst, total, above
