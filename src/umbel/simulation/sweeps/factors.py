"""Turns measured CPU times into factors of work, so that noise does not pass for a difference.

This is pure: `work.py` does the measuring.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

KINDS = ("train", "evaluate")

_SAME_RATIO = 1.1  # settings that are closer than this get one factor
_SURE_RATIO = 1.6  # and those that are closer than this are measured again
_SAME_CALL_SECONDS = 0.3e-3  # a call's time varies by this much, however little it does


class Cost(NamedTuple):
    """The CPU time of a call."""

    example_seconds: float
    call_seconds: float


CallCosts = dict[tuple[str, int, int], Cost]
"""By the kind of call, its round and its client."""
Measured = Mapping[str, Mapping[str, Cost]]
"""The median cost for each config, by the kind of call."""
Factors = dict[str, tuple[float, float]]


def assign_factors(measured: Measured, base: str, known: Factors) -> Factors:
    """Add a factor for each measured config. One that is close to an existing factor gets that."""
    by_kind = []
    for index, kind in enumerate(KINDS):
        factors = {base: 1.0} | {key: pair[index] for key, pair in known.items()}
        ratios = _ratios(measured, base, kind)
        for key in sorted(measured.keys() - factors.keys(), key=lambda k: (ratios.get(k, 1), k)):
            ratio = ratios.get(key, 1.0)
            nearest = _nearest(ratio, factors.values())
            is_same = key not in ratios or _is_same(ratio, nearest, measured[key][kind])
            factors[key] = nearest if is_same else float(f"{ratio:.3g}")
        by_kind.append(factors)
    return {key: (by_kind[0][key], by_kind[1][key]) for key in by_kind[0]}


def in_doubt(measured: Measured, base: str, known: Factors) -> set[str]:
    """The configs to measure again: those near another's cost, but not near enough to share it."""
    doubtful: set[str] = set()
    for index, kind in enumerate(KINDS):
        ratios = _ratios(measured, base, kind)
        others = {key: pair[index] for key, pair in known.items()} | ratios
        for key, ratio in ratios.items():
            for other, factor in others.items():
                is_near = _apart(ratio, factor) < _SURE_RATIO
                if is_near and not _is_same(ratio, factor, measured[key][kind]):
                    doubtful |= {key, other if other in measured else base}
    return doubtful


def _ratios(measured: Measured, base: str, kind: str) -> dict[str, float]:
    if not (unit := measured[base].get(kind)):
        return {}
    costs = {key: each[kind] for key, each in measured.items() if kind in each}
    return {key: cost.example_seconds / unit.example_seconds for key, cost in costs.items()}


def _is_same(ratio: float, factor: float, cost: Cost) -> bool:
    gap_seconds = cost.call_seconds * abs(1 - factor / ratio)
    return _apart(ratio, factor) < _SAME_RATIO or gap_seconds < _SAME_CALL_SECONDS


def _nearest(ratio: float, factors: Iterable[float]) -> float:
    return min(factors, key=lambda factor: _apart(ratio, factor))


def _apart(one: float, other: float) -> float:
    return math.exp(abs(math.log(one / other)))
