"""Limits on how long a search may run."""

import math
import time
from dataclasses import dataclass, field
from typing import Self


@dataclass(slots=True)
class SearchBudget:
    """How long a search may run: in seconds, or in steps, which makes it reproducible."""

    seconds: float = math.inf
    steps: float = math.inf
    _began: float = field(default_factory=time.monotonic)
    _taken: int = 0

    @property
    def seconds_left(self) -> float:
        """The remaining time, which is never negative."""
        return max(0.0, self.seconds - (time.monotonic() - self._began))

    @property
    def steps_left(self) -> float:
        """The remaining steps, which are never negative."""
        return max(0, self.steps - self._taken)

    @property
    def spent(self) -> float:
        """The share of the budget that has been used, from 0 to 1."""
        if not (self.seconds_left and self.steps_left):
            return 1.0
        return max((time.monotonic() - self._began) / self.seconds, self._taken / self.steps)

    def take(self, steps: int) -> None:
        """Record that this many steps have been made."""
        self._taken += steps

    def extend_to(self, share: float) -> None:
        """Postpone the deadline, if necessary, so that this share of the time is left."""
        self._began = max(self._began, time.monotonic() - (1 - share) * self.seconds)

    def part(self, share: float, max_steps: float = math.inf) -> Self:
        """Return a budget for a share of what is left, and deduct its steps from this one."""
        steps = min(self.steps_left * share, max_steps)
        if math.isfinite(self.steps):
            self.take(math.ceil(steps))
        return type(self)(self.seconds_left * share, steps)
