"""What planning and training return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from umbel.cocoa.results import HeldOut
from umbel.planning.scenario import Scenario

PHASES = ("distribute", "compute", "upload", "multicast")
NEAR_BEST = 1.05
MIN_GAIN = 1.1
"""A flag helps only if it makes a run this many times as fast."""
MAX_TRIED = "the best count is the most that was tried; raise --max-devices"
EXTRAPOLATED = (
    "no pilot of the best count reached the gap, so this plan is only extrapolated; "
    "raise --pilot-rounds to check it"
)

Verdict = Literal["helps", "unclear", "no-gain", "out-of-rounds", "refused", "failed"]


@dataclass(frozen=True, slots=True)
class Timing:
    """The time of a whole run on some count of devices. The four phases add up to `seconds`."""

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
    """The fewest devices that meet a deadline. A count is None if no count meets it."""

    seconds: float
    devices: int | None
    """The fewest whose mean time meets it."""
    p95_devices: int | None
    """The fewest that meet it in 95% of runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MonteCarlo:
    """A check of the best count's time, by a simulation with random fades."""

    rounds: int
    """How many rounds were simulated."""
    seconds: float
    standard_error_seconds: float
    p95_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """The examples and the bandwidth of one device of a fleet. A wired device gets no bandwidth."""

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
    """The length of an app's pilot. None for CoCoA."""
    flags: str = ""
    """The `--buffer` and `--compress` that it ran with, if any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """The pilots, and how uncertain they leave the plan.

    Many curves are drawn within the pilots' errors, and each range holds 90% of them.
    """

    pilots: tuple[Pilot, ...]
    devices_range: tuple[int, int]
    """The range of the best count."""
    seconds_range: tuple[float, float]
    """The range of the time at the recommended count."""
    confidence: float
    """The share of the curves in which the recommended count is within 5% of the best."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """A pilot of the recommended count that ran to the end, and its time on the devices."""

    seed: int
    rounds: int
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """How many devices to use, and what it will take."""

    scenario: Scenario
    best: Timing
    p95_seconds: float
    """The 95th percentile of the best count's time, which varies with fading."""
    bottleneck: str
    """The best count's longest phase: "distribute", "compute", "upload" or "multicast"."""
    near_best: tuple[int, ...]
    """The counts within 5% of the best time."""
    curve: tuple[Timing, ...]
    deadline: Deadline | None = None
    monte_carlo: MonteCarlo | None = None
    shares: tuple[Share, ...] = ()
    """With a fleet, the devices to use."""
    evidence: Evidence | None = None
    """The pilots. None if the rounds are the paper's worst case."""
    trial: Trial | None = None
    """The run that checked the advice. None without pilots, or if they were only extrapolated."""
    command: str | None = None
    """With pilots on equal devices, the `umbel cocoa` command that follows the advice."""
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """A plan for each value of one setting."""

    setting: str
    values: tuple[str, ...]
    plans: tuple[Plan, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cohort:
    """The forecast for an app that trains `devices` clients per round."""

    devices: int
    rounds: float
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Speedup:
    """What `--buffer`, `--compress` or both did in pilots, against the best count without them."""

    devices: int
    """The clients that train at once."""
    buffer: int | None = None
    compress: str | None = None
    verdict: Verdict = "unclear"
    """docs/plan.md explains the verdicts."""
    seconds: float | None = None
    """The pilots' mean time to the target. None unless all of them reached it."""
    gain: float | None = None
    """The mean time of the same seeds without the flags, divided by `seconds`."""
    reason: str | None = None
    """The error, if the flags were refused or a pilot failed."""
    command: str | None = None
    """The `umbel simulate` command that repeats the first pilot. None after an error."""
    pilots: tuple[Pilot, ...] = ()

    @property
    def flags(self) -> str:
        """The flags as they are typed, without the one for the count of clients."""
        given = {"--buffer": self.buffer, "--compress": self.compress}
        return " ".join(f"{flag} {value}" for flag, value in given.items() if value)


@dataclass(frozen=True, slots=True, kw_only=True)
class AppPlan:
    """How many clients per round take a Flower app to its target soonest."""

    target: str
    clients: int
    """How many clients the fleet has."""
    best: Cohort
    near_best: tuple[int, ...]
    curve: tuple[Cohort, ...]
    """A forecast for each count in the range in which the pilots reached the target."""
    evidence: Evidence
    remarks: tuple[str, ...] = ()
    speedups: tuple[Speedup, ...] = ()
    """What `--buffer` and `--compress` would do."""
    command: str | None = None
    """The `umbel simulate` command for the best count, without those flags."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """A model that CoCoA has trained. Its score for x is weights . x + intercept.

    With more than two classes, each class has its own weights and intercept, and the class with the
    highest score is predicted.
    """

    rounds: int
    gap: float
    objective: float
    weights: tuple[float, ...] | tuple[tuple[float, ...], ...]
    intercept: float | tuple[float, ...]
    is_converged: bool
    loss: str
    features: tuple[str, ...] | None
    """For a table, the name or number of each weight's column, with its category if it has one."""
    first_index: int | None
    """For LIBSVM, the index of the first weight's feature."""
    classes: tuple[str, ...]
    """Empty for regression."""
    positive: str | None
    """With two classes, the label that a score above 0 stands for."""
    examples: int
    accuracy: float | None
    """The accuracy on the training examples. None for regression."""
    held_out: HeldOut | None
    """None if it was not asked for, if training did not converge, or for under ten examples."""
    wall_seconds: float
    wireless: Timing
    """The time that the same rounds would take on devices that share a radio channel."""
    scenario: Scenario
    remarks: tuple[str, ...] = ()


def near_best(curve: Sequence[Timing | Cohort]) -> tuple[int, ...]:
    """Return the counts whose time is within 5% of the best."""
    limit = NEAR_BEST * min(point.seconds for point in curve)
    return tuple(point.devices for point in curve if point.seconds <= limit)
