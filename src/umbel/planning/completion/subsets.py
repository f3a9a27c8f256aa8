"""Chooses which devices of a fleet to use, for each count of devices."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from umbel.arrays import Floats
from umbel.planning.completion.unequal import Members, UnequalDevices

MAX_FOR_EXHAUSTIVE = 10

_WEIGHTS = (0.0, 0.3, 1.0, 3.0, 30.0)  # in a ranking: of the time for messages against examples
_STARTS = 3
_EXTRA_CANDIDATES = 8
_SWAPS = 8
_ALL_COUNTS_UP_TO = 100
_MAX_IMPROVED_SIZE = 30

Cost = Callable[[Members], float]


def best_subsets(devices: UnequalDevices, rounds: Floats) -> list[Members]:
    """Return the fastest subset found of each size. k devices need `rounds[k - 1]` rounds."""
    if len(devices.usable) > MAX_FOR_EXHAUSTIVE:
        return searched_subsets(devices, rounds)
    return [
        min(
            itertools.combinations(devices.usable.tolist(), size),
            key=lambda members: sum(devices.phases(members, rounds[len(members) - 1])),
        )
        for size in range(1, len(rounds) + 1)
    ]


def searched_subsets(devices: UnequalDevices, rounds: Floats) -> list[Members]:
    """Start from the top devices of several rankings, and improve the best by local search."""
    found: dict[int, tuple[float, Members]] = {}

    @cache
    def cost(members: Members) -> float:
        entry = sum(devices.phases(members, rounds[len(members) - 1])), members
        found[len(members)] = min(found.get(len(members), entry), entry)
        return entry[0]

    @cache
    def rankings(size: int) -> list[list[int]]:
        examples, messages = (
            b[devices.usable] for b in devices.rough_costs(size, rounds[size - 1])
        )
        orders = (np.argsort(examples + weight * messages, kind="stable") for weight in _WEIGHTS)
        return [devices.usable[order[: size + _EXTRA_CANDIDATES]].tolist() for order in orders]

    for size in _sizes(len(rounds)):
        for ranking in rankings(size):
            cost(tuple(sorted(ranking[:size])))

    def outsiders(members: Members) -> list[int]:
        return sorted(set().union(*rankings(len(members))) - set(members))

    for _, members in sorted(found.values())[:_STARTS]:
        while True:
            near = _neighbours(members, outsiders(members), len(rounds), cost)
            better = min([members, *near], key=cost)
            if cost(better) >= cost(members) * (1 - 1e-9):
                break
            members = better
    _improve_adjacent_sizes(
        lambda size: found[size][1], outsiders, min(len(rounds), _MAX_IMPROVED_SIZE), cost
    )
    return [found[size][1] for size in sorted(found)]


def _improve_adjacent_sizes(
    best: Callable[[int], Members],
    outsiders: Callable[[Members], list[int]],
    max_count: int,
    cost: Cost,
) -> None:
    """Try each size's best subset with one device more or less, which smooths the curve."""
    for size in range(max_count, 1, -1):
        for device in (members := best(size)):
            cost(_changed(members, device, None))
    for size in range(1, max_count):
        for device in outsiders(members := best(size)):
            cost(_changed(members, None, device))


def _sizes(max_count: int) -> list[int]:
    """Return the sizes to search: all small ones, and a geometric sample of the larger."""
    few = min(max_count, _ALL_COUNTS_UP_TO)
    return sorted({*range(1, few), *map(round, np.geomspace(few, max_count, 40).tolist())})


def _neighbours(
    members: Members, outsiders: Sequence[int], max_count: int, cost: Cost
) -> Iterator[Members]:
    """Yield subsets with one device removed, added or swapped, the most promising of each."""
    changed = partial(_changed, members)
    removable, addable = list(members), list(outsiders)
    if len(members) > 1:
        removable.sort(key=lambda device: cost(changed(device, None)))
        yield changed(removable[0], None)
    if len(members) < max_count and addable:
        addable.sort(key=lambda device: cost(changed(None, device)))
        yield changed(None, addable[0])
    elif addable:
        addable.sort(key=lambda device: cost(changed(removable[0], device)))
    for removed, added in itertools.product(removable[:_SWAPS], addable[:_SWAPS]):
        yield changed(removed, added)


def _changed(members: Members, without: int | None, added: int | None) -> Members:
    return tuple(sorted(d for d in (*members, added) if d is not None and d != without))
