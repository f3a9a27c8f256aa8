"""Limits on how long a search may run."""

import math
import time
from dataclasses import dataclass, field
from typing import Self


@dataclass(slots=True)
class SearchBudget:
    """How long a search may go on: by the clock, or for a number of steps, which repeats."""

    seconds: float = math.inf
    steps: float = math.inf
    _began: float = field(default_factory=time.monotonic)
    _taken: int = 0

    @property
    def seconds_left(self) -> float:
        """Zero when the time is up."""
        return max(0.0, self.seconds - (time.monotonic() - self._began))

    @property
    def steps_left(self) -> float:
        """Zero when all are taken."""
        return max(0, self.steps - self._taken)

    @property
    def spent(self) -> float:
        """The share that is gone, from 0 to 1."""
        if not (self.seconds_left and self.steps_left):
            return 1.0
        return max((time.monotonic() - self._began) / self.seconds, self._taken / self.steps)

    def take(self, steps: int) -> None:
        """Count steps."""
        self._taken += steps

    def keep(self, share: float) -> None:
        """Put the end off, if less than this share of the time is left."""
        self._began = max(self._began, time.monotonic() - (1 - share) * self.seconds)

    def part(self, share: float, max_steps: float = math.inf) -> Self:
        """Set aside a share of what is left."""
        steps = min(self.steps_left * share, max_steps)
        if math.isfinite(self.steps):
            self.take(math.ceil(steps))
        return type(self)(self.seconds_left * share, steps)
