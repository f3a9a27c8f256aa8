"""When to stop waiting for replies."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

RECENT_ROUNDS = 5
_MEDIANS = 2


class Cutoff(NamedTuple):
    """The rules that end a wait, in seconds from the send."""

    deadline: float = math.inf
    soft_deadline: float = math.inf
    """It holds only once half of the usable replies are in."""
    enough: float = math.inf
    """With this many usable replies, the rest are not needed."""


def auto_deadline(recent_medians: Sequence[float]) -> float:
    """Twice the usual time of a reply.

    A late client counts with the time at which it was cut off. So the deadline doubles while most
    are late, and it cannot shrink by hearing only from the quick.
    """
    return _MEDIANS * statistics.median(recent_medians) if recent_medians else math.inf


def closing_time(seconds: Sequence[float], is_usable: Sequence[bool], cutoff: Cutoff) -> float:
    """When the wait ends, given when each reply or failure would come."""
    usable = sorted(time for time, good in zip(seconds, is_usable, strict=True) if good)
    ends = [max(seconds, default=0.0), cutoff.deadline]
    if wanted := int(min(cutoff.enough, len(usable))):
        ends.append(max(cutoff.soft_deadline, usable[(wanted - 1) // 2]))
    if wanted and wanted == cutoff.enough:
        ends.append(usable[wanted - 1])
    return min(ends)
