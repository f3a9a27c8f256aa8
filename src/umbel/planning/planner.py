"""Puts a plan together, for equal devices or for a fleet, from the bound or from pilots."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from umbel.arrays import Floats
from umbel.planning.bound import worst_case_rounds
from umbel.planning.channels.fading import Transfer
from umbel.planning.completion import EqualDevices, slow_run_seconds, timings
from umbel.planning.pilots import Pilots
from umbel.planning.results import MAX_TRIED, PHASES, Deadline, Plan, Timing, near_best
from umbel.planning.sampling import monte_carlo
from umbel.planning.scenario import Scenario
from umbel.planning.subsets import best_subsets
from umbel.planning.unequal import Members, UnequalDevices


def max_devices(scenario: Scenario, fleet: UnequalDevices | None) -> int:
    """The largest count to try."""
    return min(scenario.max_devices, _max_possible(scenario, fleet))


def _max_possible(scenario: Scenario, fleet: UnequalDevices | None) -> int:
    return min(scenario.examples, len(fleet.usable)) if fleet else scenario.examples


def make_plan(
    scenario: Scenario,
    *,
    fleet: UnequalDevices | None = None,
    pilots: Pilots | None = None,
    deadline_seconds: float | None = None,
    check_seed: int | None = None,
) -> Plan:
    """Try every count. With a `check_seed`, check the best by Monte Carlo."""
    counts = range(1, max_devices(scenario, fleet) + 1)
    devices = _Chosen(fleet) if fleet else EqualDevices(scenario, counts)
    if pilots:
        pilots.refine(devices.curve(pilots.rounds()))
    curve = devices.curve(
        pilots.rounds() if pilots else worst_case_rounds(scenario, np.array(counts, float))
    )
    best = min(curve, key=lambda timing: timing.seconds)

    def slow_seconds(timing: Timing) -> float:
        return slow_run_seconds(timing, devices.transfers(timing.devices), scenario)

    is_cut = best.devices == scenario.max_devices < _max_possible(scenario, fleet)
    plan = Plan(
        scenario=scenario,
        best=best,
        p95_seconds=slow_seconds(best),
        bottleneck=max(PHASES, key=lambda phase: getattr(best, f"{phase}_seconds")),
        near_best=near_best(curve),
        curve=curve,
        deadline=None if deadline_seconds is None else _meet(deadline_seconds, curve, slow_seconds),
        evidence=pilots.evidence(curve, best) if pilots else None,
        remarks=(*[MAX_TRIED] * is_cut, *(pilots.remarks() if pilots else ())),
    )
    if isinstance(devices, _Chosen):
        members = devices.members[best.devices]
        shares = devices.fleet.describe(members, best.rounds)
        return replace(
            plan, shares=shares, remarks=(*plan.remarks, *devices.fleet.remarks(members, shares))
        )
    return (
        plan
        if check_seed is None
        else replace(plan, monte_carlo=monte_carlo(devices, best, check_seed))
    )


class _Chosen:
    """The best devices of a fleet at each count, with the methods of `EqualDevices`."""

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

    def transfers(self, devices: int) -> list[Transfer]:
        return self.fleet.transfers(self.members[devices], is_for_percentile=True)


def _meet(
    seconds: float, curve: Sequence[Timing], slow_seconds: Callable[[Timing], float]
) -> Deadline:
    def fewest(timings: Iterable[Timing]) -> int | None:
        return next((timing.devices for timing in timings), None)

    in_time = [timing for timing in curve if timing.seconds <= seconds]
    surely = (timing for timing in in_time if slow_seconds(timing) <= seconds)
    return Deadline(seconds=seconds, devices=fewest(in_time), p95_devices=fewest(surely))
