"""A cost that no assignment can beat: the larger of two counting bounds.

On the mean: a hidden neuron with I readers and O makers costs at least I + 2 O - 3 in all, under
either protocol. So a node pays 1 for each neuron that it reads and 2 for each that it makes, less a
rebate for the network. With a neurons read and b made, it holds at most a x b weights of a layer.

On the fullest node: it pays at least 1 for each neuron that it touches, unless that is a hidden
neuron that no other node touches.
"""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from umbel.splitting.arrays import Bools
from umbel.splitting.plan.footprint import ByteCosts
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.search.problem import PlacementProblem


def lower_bound(problem: PlacementProblem) -> float:
    """The worst node pays at least the mean, and at least what the fullest does."""
    max_held = int(min(problem.max_held, problem.room.max()))
    if not (problem.weights and max_held):
        return 0.0
    communication = _total_communication(problem, max_held)
    memory = problem.weights + _in_full_loads(problem.weights, max_held, math.inf, math.inf, 1)
    fullest = math.ceil(problem.weights / problem.nodes)
    bound = max(
        (communication + problem.memory_weight * memory) / problem.nodes,
        _shared_neurons(problem, fullest, max_held)
        + problem.memory_weight * (fullest + math.ceil(2 * math.sqrt(fullest))),
    )
    is_whole = float(problem.memory_weight).is_integer()
    return math.ceil(bound - 1e-9) if is_whole else math.floor(bound * 1000) / 1000


def _shared_neurons(problem: PlacementProblem, min_held: int, max_held: int) -> float:
    """The fewest that a node with this many weights of an unpruned network must pay for."""
    if not all(mask.all() for mask in problem.masks):
        return 0
    sizes = [problem.masks[0].shape[1], *map(len, problem.masks)]
    # With no neuron to itself: t neurons in layers have at most t^2 / 4 weights between them.
    options = [2 * math.sqrt(min_held)]
    # With some in each level between these two, it touches all of both. The weights between them
    # that it has no room for must join two shared neurons, and x shared ones in between give at
    # most rim x + x^2 / 4 such pairs.
    for low, high in combinations(range(len(sizes)), 2):
        if high > low + 1:
            rim = sizes[low] + sizes[high]
            spare = sum(mask.size for mask in problem.masks[low:high]) - max_held
            between = 2 * (math.sqrt(rim**2 + max(spare, 0)) - rim) if high > low + 2 else 0
            options.append(rim + between)
    sensed = np.bincount(problem.sensors + 1, minlength=2)[1:].max()
    return max(0, math.ceil(min(options) - 1e-9) - int(sensed))


def _total_communication(problem: PlacementProblem, max_held: int) -> float:
    masks = problem.masks
    made = [np.ones(masks[0].shape[1], bool), *(mask.any(axis=1) for mask in masks)]
    read = [*(mask.any(axis=0) for mask in masks), np.ones(len(masks[-1]), bool)]
    # Nothing is sent for a neuron that pruning has cut off on either side.
    live = [a & b for a, b in zip(made, read, strict=True)]
    total = -3.0 * sum(level.sum() for level in live[1:-1])
    total -= np.count_nonzero(live[0] & (problem.sensors != NO_NODE))
    total -= problem.has_owners * live[-1].sum()
    for depth, mask in enumerate(masks):
        price = 1 if depth == len(masks) - 1 and not problem.has_owners else 2
        total += _layer_total(mask[np.ix_(live[depth + 1], live[depth])], max_held, price)
    return max(float(total), 0.0)


def _layer_total(mask: Bools, max_held: int, price: int) -> float:
    """The least sum of a + price x b over the nodes that share a layer."""
    (outputs, inputs), weights = mask.shape, int(mask.sum())
    if not weights:
        return float(inputs + price * outputs)
    reads, makes = np.arange(1, inputs + 1), np.arange(1, outputs + 1)[:, None]
    cheapest_weight = ((reads + price * makes) / np.minimum(reads * makes, max_held)).min()
    return max(
        inputs + price * outputs,
        weights * float(cheapest_weight),
        _in_full_loads(weights, max_held, inputs, outputs, price),
    )


def _in_full_loads(weights: int, max_held: int, inputs: float, outputs: float, price: int) -> float:
    """The perimeter is concave, so its sum is least when all nodes but one are full or empty."""
    full, rest = divmod(weights, max_held)
    loads = ((full, max_held), (1, rest))
    return sum(count * _perimeter(held, inputs, outputs, price) for count, held in loads if held)


def _perimeter(weights: int, inputs: float, outputs: float, price: int) -> float:
    """The least a + price x b with a x b = weights, in a layer of this size."""
    makes = min(max(math.sqrt(weights / price), weights / inputs), outputs)
    return weights / makes + price * makes


def with_lower_bound(plan: NetworkPlan) -> NetworkPlan:
    """Bound all assignments in which no node holds more weights than the fullest of this one."""
    placement = plan.placement
    problem = PlacementProblem(
        masks=tuple(layer != NO_NODE for layer in placement.assignment),
        byte_costs=ByteCosts.of(plan.network, plan.precision, plan.packet_bytes),
        flash_limits=np.full(placement.nodes, math.inf),
        ram_limits=np.full(placement.nodes, math.inf),
        sensors=placement.sensors,
        has_owners=placement.owners is not None,
        memory_weight=plan.memory_weight,
    )
    even = max(math.ceil(problem.weights / problem.nodes), 1)
    imbalance = placement.held.sum(axis=0).max() / even - 1
    return replace(plan, lower_bound=lower_bound(replace(problem, imbalance=imbalance)))
