"""What a sweep returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from umbel.flower.app.project import Value
from umbel.runs.target import Reached

VariedValues = dict[str, Value | None]
"""A setting: the value of each varied key and flag. None is a flag that is left out."""

SweepRunState = Literal["done", "diverged", "failed", "unfinished"]


@dataclass(frozen=True, slots=True, kw_only=True)
class SweepRun:
    """One run of a sweep."""

    settings: VariedValues
    """The value of each varied key and flag."""
    seed: int
    folder: Path
    state: SweepRunState = "unfinished"
    weights_sha256: str | None = None
    """The hash of the final weights, or None if the run left none or did not finish."""
    error: str | None = None
    rounds: int = 0
    metrics: dict[str, float | None] | None = None
    """The last value of each metric, under a name such as "server.accuracy". NaN is None."""
    simulated_seconds: float | None = None
    reached: Reached | None = None
    timing: dict[str, float] | None = None
    """With a fleet, the keywords with which `simulate` gives this run's simulated times."""


@dataclass(frozen=True, slots=True)
class Spread:
    """A figure over the seeds of one setting."""

    mean: float
    deviation: float | None
    """The sample standard deviation, or None for a single run."""
    count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SettingSummary:
    """The runs of one setting. Each `Spread` is over those that are done."""

    settings: VariedValues
    runs: int
    done: int
    diverged: int
    failed: int
    metrics: dict[str, Spread]
    """The last value of each metric, under a name such as "server.accuracy"."""
    simulated_seconds: Spread | None
    rounds_to_target: Spread | None
    """Over the runs that reached the target, as are the next two."""
    seconds_to_target: Spread | None
    bytes_to_target: Spread | None


@dataclass(frozen=True, slots=True, kw_only=True)
class SweepResult:
    """A sweep whose runs have all ended."""

    runs: tuple[SweepRun, ...]
    summary: tuple[SettingSummary, ...]
    findings: tuple[str, ...]
    """Which setting was best, if the spread allows to say so, and what went wrong."""
    target: str | None
    folder: Path
    wall_seconds: float
