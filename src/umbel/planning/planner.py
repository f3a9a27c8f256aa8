"""Makes a plan for equal devices or a fleet, with rounds from the paper's bound or from pilots."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import TransferTime
from umbel.planning.completion.equal import EqualDevices, p95_seconds_of, timings
from umbel.planning.completion.monte_carlo import monte_carlo
from umbel.planning.completion.round_bound import worst_case_rounds
from umbel.planning.completion.subsets import best_subsets
from umbel.planning.completion.unequal import Members, UnequalDevices
from umbel.planning.pilots.cocoa import CocoaPilots
from umbel.planning.results import (
    EXTRAPOLATED,
    MAX_TRIED,
    PHASES,
    Deadline,
    Pilot,
    Plan,
    Timing,
    Trial,
    near_best,
)
from umbel.planning.scenario import Scenario


def max_devices(scenario: Scenario, fleet: UnequalDevices | None) -> int:
    """Return the largest count of devices to try."""
    return min(scenario.max_devices, _max_possible(scenario, fleet))


def _max_possible(scenario: Scenario, fleet: UnequalDevices | None) -> int:
    return min(scenario.examples, len(fleet.usable)) if fleet else scenario.examples


def make_plan(
    scenario: Scenario,
    *,
    fleet: UnequalDevices | None = None,
    pilots: CocoaPilots | None = None,
    deadline_seconds: float | None = None,
    check_seed: int | None = None,
) -> Plan:
    """Time every count of devices and pick the best. A `check_seed` adds a Monte Carlo check."""
    counts = range(1, max_devices(scenario, fleet) + 1)
    devices = _BestSubsets(fleet) if fleet else EqualDevices(scenario, counts)
    if pilots:
        pilots.refine(devices.curve(pilots.rounds()))
    curve = devices.curve(
        pilots.rounds() if pilots else worst_case_rounds(scenario, np.array(counts, float))
    )
    best = min(curve, key=lambda timing: timing.seconds)

    def p95_seconds(timing: Timing) -> float:
        return p95_seconds_of(timing, devices.transfers(timing.devices), scenario)

    is_at_limit = best.devices == scenario.max_devices < _max_possible(scenario, fleet)
    remarks = [MAX_TRIED] if is_at_limit else []
    pilot = pilots.typical_pilot(best.devices) if pilots else None
    if pilots and not pilot:
        remarks.append(EXTRAPOLATED)
    plan = Plan(
        scenario=scenario,
        best=best,
        p95_seconds=p95_seconds(best),
        bottleneck=max(PHASES, key=lambda phase: getattr(best, f"{phase}_seconds")),
        near_best=near_best(curve),
        curve=curve,
        deadline=None
        if deadline_seconds is None
        else _fewest_for_deadline(deadline_seconds, curve, p95_seconds),
        evidence=pilots.evidence(curve, best) if pilots else None,
        trial=_trial(pilot, best) if pilot else None,
        remarks=tuple(remarks),
    )
    if isinstance(devices, _BestSubsets):
        members = devices.members[best.devices]
        shares = devices.fleet.describe(members, best.rounds)
        return replace(
            plan, shares=shares, remarks=(*plan.remarks, *devices.fleet.remarks(members, shares))
        )
    if check_seed is None:
        return plan
    return replace(plan, monte_carlo=monte_carlo(devices, best, check_seed))


def _trial(pilot: Pilot, best: Timing) -> Trial:
    per_round = (best.seconds - best.distribute_seconds) / best.rounds
    seconds = best.distribute_seconds + per_round * pilot.rounds
    return Trial(seed=pilot.seed, rounds=pilot.rounds, seconds=seconds)


class _BestSubsets:
    """The best devices of a fleet at each count, with the same methods as `EqualDevices`."""

    def __init__(self, fleet: UnequalDevices) -> None:
        self.fleet = fleet
        self.members: dict[int, Members] = {}

    def curve(self, rounds: Floats) -> tuple[Timing, ...]:
        self.members = {len(members): members for members in best_subsets(self.fleet, rounds)}
        counts = np.array(list(self.members))
        phases = [
            self.fleet.phases(m, rounds[k - 1], is_whole=True) for k, m in self.members.items()
        ]
        return tuple(timings(counts, rounds[counts - 1], *np.array(phases).T))

    def transfers(self, devices: int) -> list[TransferTime]:
        return self.fleet.transfers(self.members[devices], is_for_percentile=True)


def _fewest_for_deadline(
    seconds: float, curve: Sequence[Timing], p95_seconds: Callable[[Timing], float]
) -> Deadline:
    def fewest(timings: Iterable[Timing]) -> int | None:
        return next((timing.devices for timing in timings), None)

    in_time = [timing for timing in curve if timing.seconds <= seconds]
    surely = (timing for timing in in_time if p95_seconds(timing) <= seconds)
    return Deadline(seconds=seconds, devices=fewest(in_time), p95_devices=fewest(surely))
