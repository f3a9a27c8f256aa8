"""Decides when a round stops waiting for slow clients, and how much a stale update counts."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

RECENT_ROUNDS = 5
_DEADLINE_IN_MEDIANS = 2


class Cutoff(NamedTuple):
    """The limits that end the wait for replies. Times count from when the messages were sent."""

    deadline: float = math.inf
    soft_deadline: float = math.inf
    """A deadline that applies only once half of the usable replies have arrived."""
    enough: float = math.inf
    """The wait ends when this many usable replies have arrived."""


def auto_deadline(recent_medians: Sequence[float]) -> float:
    """Return twice the median reply time of the recent rounds.

    A late client counts with the time at which it was cut off. So the deadline doubles while most
    clients are late, and it cannot shrink because only the quick ones were heard.
    """
    return _DEADLINE_IN_MEDIANS * statistics.median(recent_medians) if recent_medians else math.inf


def staleness_discount(staleness: float) -> float:
    """Return FedBuff's factor for an update whose model is this many rounds old."""
    return 1 / math.sqrt(1 + staleness)


def closing_time(seconds: Sequence[float], is_usable: Sequence[bool], cutoff: Cutoff) -> float:
    """Return the time at which the wait ends, given when each reply or failure would arrive."""
    usable = sorted(time for time, good in zip(seconds, is_usable, strict=True) if good)
    ends = [max(seconds, default=0.0), cutoff.deadline]
    if wanted := int(min(cutoff.enough, len(usable))):
        ends.append(max(cutoff.soft_deadline, usable[(wanted - 1) // 2]))
    if wanted and wanted == cutoff.enough:
        ends.append(usable[wanted - 1])
    return min(ends)
