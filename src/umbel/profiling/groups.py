"""Finds, by trying, how many clients are best trained together. Pure."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

LARGEST_GROUP = 256

_TRIES = 2
_WORSE = 1.1  # a smaller difference is noise, and no reason to stop doubling
_DECAY = 0.8  # the weight of all earlier tries, at each new one


@dataclass(slots=True)
class _SizeTrials:
    tries: int = 0
    seconds: float = 0.0
    steps: float = 0.0


@dataclass(slots=True)
class _SizeSearch:
    trials: dict[int, _SizeTrials] = field(default_factory=lambda: defaultdict(_SizeTrials))
    max_size: int = LARGEST_GROUP

    def best(self) -> int:
        """The next size to try, or the cheapest once the search is over."""
        costs: dict[int, float] = {}
        size, cheapest = 2, 1
        while size <= self.max_size:
            if not (trial := self.trials[size]).tries:
                return size
            costs[size] = trial.seconds / trial.steps
            cheapest = min(costs, key=costs.__getitem__)
            if size != cheapest and trial.tries < _TRIES:  # it may have had bad luck
                return size
            if size >= 4 * cheapest and costs[size] > _WORSE * costs[cheapest]:
                break
            size *= 2
        return cheapest


class GroupSizes:
    """Doubles the group size while a training step gets cheaper, and then keeps the cheapest.

    Every group is a measurement, so a size that was only lucky loses its place again. The size to
    use next is kept in `sizes`, for each message type whose clients can be trained together.
    """

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self._searches: dict[str, _SizeSearch] = defaultdict(_SizeSearch)

    def allow(self, message_type: str) -> None:
        """Record that calls of this type take steps that could be taken in a group."""
        if message_type not in self._sizes:
            self._sizes[message_type] = self._searches[message_type].best()

    def learn(self, message_type: str, size: int, steps: int, seconds: float) -> None:
        """Learn from a group that has ended. `steps` are those of all its clients together."""
        if not steps:
            self._sizes.pop(message_type, None)
            return
        search = self._searches[message_type]
        trial = search.trials[1 << round(math.log2(size))]
        trial.tries += 1
        trial.seconds = _DECAY * trial.seconds + seconds
        trial.steps = _DECAY * trial.steps + steps
        self._sizes[message_type] = search.best()

    def failed(self, message_type: str, size: int) -> None:
        """Record that a group of this size ran out of memory."""
        search = self._searches[message_type]
        search.max_size = min(search.max_size, size // 2)
        self._sizes[message_type] = search.best()
