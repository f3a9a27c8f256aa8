"""A cost that no assignment can beat: the larger of two counting bounds.

The first bounds the mean over the nodes. A hidden neuron with I readers and O makers costs all
nodes together at least I + 2 O - 3, under either protocol. So each node pays 1 for a neuron that it
reads and 2 for one that it makes, and 3 is subtracted from the total for each hidden neuron. A node
that reads a neurons and makes b holds at most a x b weights of that layer.

The second bounds the node with the most weights. It pays at least 1 for each neuron that it
touches, except for hidden neurons that no other node touches.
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
    """Return a cost that no placement within the problem's limits can beat."""
    max_held = int(min(problem.max_held, problem.capacity.max()))
    if not (problem.weights and max_held):
        return 0.0
    communication = _total_communication(problem, max_held)
    memory = problem.weights + _total_perimeter(problem.weights, max_held, math.inf, math.inf, 1)
    fullest = math.ceil(problem.weights / problem.nodes)
    bound = max(
        (communication + problem.memory_weight * memory) / problem.nodes,
        _shared_neurons(problem, fullest, max_held)
        + problem.memory_weight * (fullest + math.ceil(2 * math.sqrt(fullest))),
    )
    is_whole = float(problem.memory_weight).is_integer()
    return math.ceil(bound - 1e-9) if is_whole else math.floor(bound * 1000) / 1000


def _shared_neurons(problem: PlacementProblem, min_held: int, max_held: int) -> float:
    """Return the fewest neurons that a node with `min_held` to `max_held` weights must pay for.

    The argument holds only for a network that is not pruned.
    """
    if not all(mask.all() for mask in problem.masks):
        return 0
    sizes = problem.sizes
    # If the node shares all its t neurons: they have at most t^2 / 4 weights between them.
    options = [2 * math.sqrt(min_held)]
    # If it has an unshared neuron in each level between `low` and `high`, it touches all `rim`
    # neurons of those two. Each weight in between that it has no room for must join two shared
    # neurons, and x shared neurons in between give at most rim x + x^2 / 4 such pairs.
    for low, high in combinations(range(len(sizes)), 2):
        if high > low + 1:
            rim = sizes[low] + sizes[high]
            spare = sum(mask.size for mask in problem.masks[low:high]) - max_held
            between = 2 * (math.sqrt(rim**2 + max(spare, 0)) - rim) if high > low + 2 else 0
            options.append(rim + between)
    sensed = np.bincount(problem.sensors + 1, minlength=2)[1:].max()
    return max(0, math.ceil(min(options) - 1e-9) - int(sensed))


def _total_communication(problem: PlacementProblem, max_held: int) -> float:
    """Return a lower bound on Rx + Tx, summed over all nodes."""
    masks = problem.masks
    made = [np.ones(masks[0].shape[1], bool), *(mask.any(axis=1) for mask in masks)]
    read = [*(mask.any(axis=0) for mask in masks), np.ones(len(masks[-1]), bool)]
    # Nothing is sent for a neuron that pruning has cut off on either side.
    live = [a & b for a, b in zip(made, read, strict=True)]
    total = -3.0 * sum(level.sum() for level in live[1:-1])
    total -= np.count_nonzero(live[0] & (problem.sensors != NO_NODE))
    if problem.has_owners:
        total -= live[-1].sum()
    for depth, mask in enumerate(masks):
        price = 1 if depth == len(masks) - 1 and not problem.has_owners else 2
        total += _layer_total(mask[np.ix_(live[depth + 1], live[depth])], max_held, price)
    return max(float(total), 0.0)


def _layer_total(mask: Bools, max_held: int, price: int) -> float:
    """Return a lower bound on reads + price x makes, summed over the nodes that share a layer."""
    (outputs, inputs), weights = mask.shape, int(mask.sum())
    if not weights:
        return float(inputs + price * outputs)
    reads, makes = np.arange(1, inputs + 1), np.arange(1, outputs + 1)[:, None]
    cheapest_weight = ((reads + price * makes) / np.minimum(reads * makes, max_held)).min()
    return max(
        inputs + price * outputs,
        weights * float(cheapest_weight),
        _total_perimeter(weights, max_held, inputs, outputs, price),
    )


def _total_perimeter(
    weights: int, max_held: int, inputs: float, outputs: float, price: int
) -> float:
    """Return the smallest possible sum of `_perimeter` over the nodes that share these weights.

    The perimeter is concave, so the sum is smallest when all nodes but one are full or empty.
    """
    full, rest = divmod(weights, max_held)
    loads = ((full, max_held), (1, rest))
    return sum(count * _perimeter(held, inputs, outputs, price) for count, held in loads if held)


def _perimeter(weights: int, inputs: float, outputs: float, price: int) -> float:
    """Return the minimum of a + price x b with a x b = weights, in a layer of this size."""
    makes = min(max(math.sqrt(weights / price), weights / inputs), outputs)
    return weights / makes + price * makes


def with_lower_bound(plan: NetworkPlan) -> NetworkPlan:
    """Give the plan a bound that holds for every assignment that is at least as balanced.

    That is, for those in which no node holds more weights than this plan's fullest node.
    """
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
