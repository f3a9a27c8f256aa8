"""What planning and training return."""

from collections.abc import Sequence
from dataclasses import dataclass

from umbel.planning.scenario import Scenario

PHASES = ("distribute", "compute", "upload", "multicast")
NEAR_BEST = 1.05
MAX_TRIED = "the best count is the most that was tried; raise --max-devices"


@dataclass(frozen=True, slots=True)
class Timing:
    """A whole run on some devices. The four phases add up to `seconds`."""

    devices: int
    rounds: float
    """A whole number, unless it is a forecast."""
    seconds: float
    distribute_seconds: float
    compute_seconds: float
    upload_seconds: float
    multicast_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Deadline:
    """The fewest devices that meet it, or None where none do."""

    seconds: float
    devices: int | None
    """On average."""
    p95_devices: int | None
    """In 95% of runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MonteCarlo:
    """The best count's time again, from fades that were drawn at random."""

    rounds: int
    """How many were drawn."""
    seconds: float
    standard_error_seconds: float
    p95_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """What one device of a fleet gets. A device with a link of its own gets no bandwidth."""

    name: str
    examples: int
    distribute_hz: float | None
    upload_hz: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Pilot:
    """One trial run."""

    devices: int
    seed: int
    rounds: int
    is_finished: bool
    """Whether it reached the gap or the target."""
    simulated_seconds: float | None = None
    """For an app."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """The pilots, and what they leave open. Each range holds 90% of the fits that they allow."""

    pilots: tuple[Pilot, ...]
    devices_range: tuple[int, int]
    """Of the best count."""
    seconds_range: tuple[float, float]
    """Of the time at the count that is recommended."""
    confidence: float
    """The share of the fits in which that count is within 5% of the best."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """How many devices to use, and what it will take."""

    scenario: Scenario
    best: Timing
    p95_seconds: float
    """The time that fading keeps the best count within, in 95% of runs."""
    bottleneck: str
    """Its longest phase: "distribute", "compute", "upload" or "multicast"."""
    near_best: tuple[int, ...]
    """The counts within 5% of the best time."""
    curve: tuple[Timing, ...]
    deadline: Deadline | None = None
    monte_carlo: MonteCarlo | None = None
    shares: tuple[Share, ...] = ()
    """With a fleet, the devices to use."""
    evidence: Evidence | None = None
    """None where the rounds are the paper's worst case."""
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """A plan for each value of one setting."""

    setting: str
    values: tuple[str, ...]
    plans: tuple[Plan, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cohort:
    """The forecast for an app with so many clients a round."""

    devices: int
    rounds: float
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class AppPlan:
    """How many clients a round take a Flower app to its target soonest."""

    target: str
    clients: int
    """How many the fleet has."""
    best: Cohort
    near_best: tuple[int, ...]
    curve: tuple[Cohort, ...]
    """For the counts from the least to the most whose pilots reached the target."""
    evidence: Evidence
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """A model that CoCoA has trained. Its score for x is weights . x + intercept."""

    rounds: int
    gap: float
    objective: float
    weights: tuple[float, ...]
    intercept: float
    is_converged: bool
    loss: str
    features: tuple[str, ...] | None
    """The column of each weight, if the file names them."""
    positive: str | None
    """The label that a score above 0 stands for."""
    examples: int
    accuracy: float | None
    """On the examples that it was trained on, if they have classes."""
    wall_seconds: float
    wireless: Timing
    """The same rounds on devices that share a radio channel."""
    scenario: Scenario
    remarks: tuple[str, ...] = ()


def near_best(curve: Sequence[Timing | Cohort]) -> tuple[int, ...]:
    """The counts within 5% of the best time."""
    limit = NEAR_BEST * min(point.seconds for point in curve)
    return tuple(point.devices for point in curve if point.seconds <= limit)
