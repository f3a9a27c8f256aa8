"""Turns what pilots have measured into factors of work, so that noise is not taken for work.

CPU time says how much more work a config is, but on a busy machine it can be off by half. The count
of executed lines and the size of the messages are exact, and say whether it is other work at all.
This file is pure.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

KINDS = ("train", "evaluate")

_SAME_COUNTS = 1.02
_TIME_NOISE = 1.5  # a time within this ratio of another is no proof of other work
_CLOSE_TIMES = 1.25
_MIN_SHARED_CLIENTS = 3

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(slots=True)
class Measurement:
    """One kind of call under one config. The figures are per example, and by client."""

    seconds: dict[int, float] = field(default_factory=dict)
    lines: dict[int, float] = field(default_factory=dict)
    model_bytes: int = 0
    pilot_seconds: list[float] = field(default_factory=list)
    """One figure for each pilot: its median over the clients. They differ only by noise."""


class Work(NamedTuple):
    """One kind of call under one config, as ratios to the base config."""

    factor: Positive = 1.0
    lines: Positive | None = 1.0
    model_size: Positive = 1.0


Works = dict[str, Work]
"""By the key of a config."""


def assign_factors(measured: Mapping[str, Measurement], base: str, known: Works) -> Works:
    """Add each measured config. One that does the same work as another gets the other's factor."""
    works = {base: Work(), **known}
    new = {key: _relative(each, measured[base]) for key, each in measured.items()}
    for key in sorted(new.keys() - works.keys(), key=lambda key: (new[key].factor, key)):
        work = new[key]
        equals = [
            other
            for name, other in works.items()
            if _is_as_much(work, other)
            or (_has_counts_of(work, other) and _times_overlap(measured[key], measured.get(name)))
        ]
        # One with the same counts comes first, and then the nearest in time.
        equals.sort(key=lambda o: (not _has_counts_of(work, o), _apart(work.factor, o.factor)))
        has_twin = bool(equals) and _has_counts_of(work, equals[0])
        if not has_twin and _is_explained_by_lines(work):
            factor = _rounded(work.lines or 1)
        else:
            factor = equals[0].factor if equals else _rounded(work.factor)
        works[key] = work._replace(factor=factor)
    return works


def resting_on_time(works: Works, known: Works) -> set[str]:
    """The new configs whose factor is not their ratio of lines. They are worth measuring again."""
    return {
        key
        for key, work in works.items()
        if key not in known and _apart(work.factor, work.lines or 1) >= _SAME_COUNTS
    }


def _is_explained_by_lines(work: Work) -> bool:
    """Whether the time has grown as the lines have. Their ratio then says it more precisely."""
    is_close = work.lines is not None and _apart(work.factor, work.lines) < _CLOSE_TIMES
    return is_close and not _sign(work.model_size, 1)


def _rounded(factor: float) -> float:
    return float(f"{factor:.3g}")


def _relative(one: Measurement, base: Measurement) -> Work:
    if not (factor := _ratio(one.seconds, base.seconds)):
        return Work()
    size = (one.model_bytes or 1) / (base.model_bytes or 1)
    return Work(factor, _ratio(one.lines, base.lines), size)


def _ratio(one: Mapping[int, float], other: Mapping[int, float]) -> float | None:
    """Compare client by client if possible, since a small client costs more for each example."""
    if not (one and other):
        return None
    if len(shared := one.keys() & other.keys()) >= min(_MIN_SHARED_CLIENTS, len(one), len(other)):
        return statistics.median(one[client] / other[client] for client in shared)
    return statistics.median(one.values()) / statistics.median(other.values())


def _is_as_much(one: Work, other: Work) -> bool:
    apart = _apart(one.factor, other.factor)
    if one.lines is None or other.lines is None:
        return apart < _CLOSE_TIMES
    if _has_counts_of(one, other):
        return apart < _TIME_NOISE
    # More lines and a larger model that seem to take a little less time are noise too.
    signs = {_sign(one.lines, other.lines), _sign(one.model_size, other.model_size)} - {0}
    return apart < _TIME_NOISE and signs == {1 if one.factor < other.factor else -1}


def _times_overlap(one: Measurement, other: Measurement | None) -> bool:
    """Whether the ranges of their pilots' times overlap, so that a difference may be noise."""
    if not (other and one.pilot_seconds and other.pilot_seconds):
        return False
    both = one.pilot_seconds, other.pilot_seconds
    return max(map(min, both)) <= min(map(max, both))


def _has_counts_of(one: Work, other: Work) -> bool:
    return not (_sign(one.lines or 1, other.lines or 1) or _sign(one.model_size, other.model_size))


def _sign(one: float, other: float) -> int:
    return 0 if _apart(one, other) < _SAME_COUNTS else 1 if one > other else -1


def _apart(one: float, other: float) -> float:
    return math.exp(abs(math.log(one / other)))
