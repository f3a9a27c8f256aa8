"""Finds, by trying, how many clients are best trained together. Pure."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

LARGEST_GROUP = 256

_TRIES = 2
_WORSE = 1.1  # a smaller difference is noise, and no reason to stop climbing
_MEMORY = 0.8  # the weight of all earlier tries, at each new one


@dataclass(slots=True)
class _Rung:
    tries: int = 0
    seconds: float = 0.0
    steps: float = 0.0


@dataclass(slots=True)
class _Ladder:
    rungs: dict[int, _Rung] = field(default_factory=lambda: defaultdict(_Rung))
    most: int = LARGEST_GROUP

    def best(self) -> int:
        costs: dict[int, float] = {}
        size, cheapest = 2, 1
        while size <= self.most:
            if not (rung := self.rungs[size]).tries:
                return size
            costs[size] = rung.seconds / rung.steps
            cheapest = min(costs, key=costs.__getitem__)
            if size != cheapest and rung.tries < _TRIES:  # it may have had bad luck
                return size
            if size >= 4 * cheapest and costs[size] > _WORSE * costs[cheapest]:
                break
            size *= 2
        return cheapest


class GroupSizes:
    """Doubles the size until a step has twice got no cheaper, and then keeps to the cheapest.

    Every group is a measurement, so a size that was only lucky loses its place again. The size to
    use next is kept in `sizes`, for each message type whose clients can be trained together.
    """

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self._ladders: dict[str, _Ladder] = defaultdict(_Ladder)

    def allow(self, message_type: str) -> None:
        """A call has taken steps that could have been taken in a group."""
        if message_type not in self._sizes:
            self._sizes[message_type] = self._ladders[message_type].best()

    def learn(self, message_type: str, size: int, steps: int, seconds: float) -> None:
        """Take in a group that has ended, with the training steps of all its clients."""
        if not steps:
            self._sizes.pop(message_type, None)
            return
        ladder = self._ladders[message_type]
        rung = ladder.rungs[1 << round(math.log2(size))]
        rung.tries += 1
        rung.seconds = _MEMORY * rung.seconds + seconds
        rung.steps = _MEMORY * rung.steps + steps
        self._sizes[message_type] = ladder.best()

    def failed(self, message_type: str, size: int) -> None:
        """A group was too large for the memory."""
        ladder = self._ladders[message_type]
        ladder.most = min(ladder.most, size // 2)
        self._sizes[message_type] = ladder.best()
