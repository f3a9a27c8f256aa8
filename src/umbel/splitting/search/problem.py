"""What a search is asked, and how its answers are judged."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Flags, Floats, Ints
from umbel.splitting.costs import Costs
from umbel.splitting.footprint import Prices, memory_use
from umbel.splitting.routes import NOBODY, Placement


class Score(NamedTuple):
    """Lower is better, and keeping to the limits comes first."""

    excess: float
    """By how much limits are broken, in weights or in the bytes of as many."""
    cost: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """Weights to place, and the nodes to place them on."""

    masks: tuple[Flags, ...]
    prices: Prices
    flash_limits: Floats
    """For each node; infinite where there is none."""
    ram_limits: Floats
    sensors: Ints
    has_private_inputs: bool = False
    has_owners: bool = False
    memory_weight: float = 0.0
    imbalance: float = 0.03

    @property
    def nodes(self) -> int:
        """P."""
        return len(self.flash_limits)

    @cached_property
    def weights(self) -> int:
        """How many there are to place."""
        return sum(int(mask.sum()) for mask in self.masks)

    @property
    def has_limits(self) -> bool:
        """Whether the memory of any node is limited."""
        return bool(np.isfinite([self.flash_limits, self.ram_limits]).any())

    @property
    def min_held(self) -> int:
        """The fewest weights that a node may hold."""
        return 0 if self.imbalance else self.weights // self.nodes

    @property
    def max_held(self) -> int:
        """The most weights that a node may hold."""
        even = math.ceil(self.weights / self.nodes)
        return math.floor(min(self.weights, round((1 + self.imbalance) * even, 6)))

    @property
    def room(self) -> Floats:
        """The most weights that each node's flash could hold, if it held nothing else."""
        return np.maximum(self.flash_limits - self.prices.fixed_flash, 0) / self.prices.value

    @cached_property
    def pinned(self) -> Ints:
        """The node that each weight of the first layer must be on, or NOBODY."""
        is_pinned = self.masks[0] & self.has_private_inputs
        return np.where(is_pinned, self.sensors, NOBODY).astype(np.int16)

    def place(self, assignment: list[Ints]) -> Placement:
        """Complete an assignment with the pinned weights and the owners."""
        first = np.where(self.pinned == NOBODY, assignment[0], self.pinned)
        layers = tuple(layer.astype(np.int16) for layer in (first, *assignment[1:]))
        bare = Placement(nodes=self.nodes, assignment=layers, sensors=self.sensors)
        return with_owners(bare) if self.has_owners else bare

    def overflow(self, placement: Placement) -> tuple[Floats, Floats]:
        """The bytes of flash and of RAM that each node lacks."""
        flash, ram = memory_use(placement, Costs.of(placement), self.prices)
        return (
            np.maximum(flash[:-1] - self.flash_limits, 0),
            np.maximum(ram[:-1] - self.ram_limits, 0),
        )

    def score(self, placement: Placement) -> Score:
        """Judge a placement."""
        costs = Costs.of(placement)
        held = costs.weights[:-1]
        excess = np.abs(held - np.clip(held, self.min_held, self.max_held)).sum()
        if self.has_limits:
            excess += np.sum(self.overflow(placement)) / self.prices.value
        return Score(float(excess), round(costs.objective(self.memory_weight), 9))


def with_owners(placement: Placement) -> Placement:
    """Give each neuron an owner."""
    owners = (choose_owners(level.makes, level.reads) for level in placement.levels[1:])
    return replace(placement, owners=tuple(owners))


def choose_owners(makes: Flags, reads: Flags) -> Ints:
    """Let the nodes that would save the most messages by owning a neuron take turns."""
    savings = makes[:-1].astype(np.int8) + reads[:-1]
    is_best = savings == savings.max(axis=0)
    turns = np.arange(makes.shape[1]) % is_best.sum(axis=0)
    return np.asarray((is_best.cumsum(axis=0) > turns).argmax(axis=0), np.int16)


@dataclass(slots=True)
class Budget:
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
