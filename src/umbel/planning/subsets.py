"""Which devices of a fleet to use."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from umbel.arrays import Floats
from umbel.planning.unequal import Members, UnequalDevices

MAX_FOR_EXHAUSTIVE = 10

_WEIGHTS = (0.0, 0.3, 1.0, 3.0, 30.0)  # of a device's messages, against its examples
_STARTS = 3
_NEWCOMERS = 8
_SWAPS = 8
_ALL_COUNTS_UP_TO = 100
_POLISHED_UP_TO = 30

Cost = Callable[[Members], float]


def best_subsets(devices: UnequalDevices, rounds: Floats) -> list[Members]:
    """The best that was found of each size. `rounds[k - 1]` is what k devices take."""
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
    """Take the top of several rankings at each size, and improve the best by small changes."""
    found: dict[int, tuple[float, Members]] = {}

    @cache
    def cost(members: Members) -> float:
        entry = sum(devices.phases(members, rounds[len(members) - 1])), members
        found[len(members)] = min(found.get(len(members), entry), entry)
        return entry[0]

    @cache
    def rankings(size: int) -> list[list[int]]:
        examples, messages = (b[devices.usable] for b in devices.burdens(size, rounds[size - 1]))
        orders = (np.argsort(examples + weight * messages, kind="stable") for weight in _WEIGHTS)
        return [devices.usable[order[: size + _NEWCOMERS]].tolist() for order in orders]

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
    _polish(lambda size: found[size][1], outsiders, min(len(rounds), _POLISHED_UP_TO), cost)
    return [found[size][1] for size in sorted(found)]


def _polish(
    best: Callable[[int], Members], outsiders: Callable[[Members], list[int]], most: int, cost: Cost
) -> None:
    """Carry what was learnt at one size to the next, for the sake of the rest of the curve."""
    for size in range(most, 1, -1):
        for device in (members := best(size)):
            cost(_changed(members, device, None))
    for size in range(1, most):
        for device in outsiders(members := best(size)):
            cost(_changed(members, None, device))


def _sizes(most: int) -> list[int]:
    few = min(most, _ALL_COUNTS_UP_TO)
    return sorted({*range(1, few), *map(round, np.geomspace(few, most, 40).tolist())})


def _neighbours(
    members: Members, outsiders: Sequence[int], most: int, cost: Cost
) -> Iterator[Members]:
    """One device fewer, one more, or one of the least missed for one of the most welcome."""
    changed = partial(_changed, members)
    leavers, comers = list(members), list(outsiders)
    if len(members) > 1:
        leavers.sort(key=lambda device: cost(changed(device, None)))
        yield changed(leavers[0], None)
    if len(members) < most and comers:
        comers.sort(key=lambda device: cost(changed(None, device)))
        yield changed(None, comers[0])
    elif comers:
        comers.sort(key=lambda device: cost(changed(leavers[0], device)))
    for leaver, comer in itertools.product(leavers[:_SWAPS], comers[:_SWAPS]):
        yield changed(leaver, comer)


def _changed(members: Members, without: int | None, added: int | None) -> Members:
    return tuple(sorted(d for d in (*members, added) if d is not None and d != without))
