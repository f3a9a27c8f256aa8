import math

import pytest

import umbel
from umbel.planning.pilots.app import fit_curve, out_of_rounds_remarks, run_pilots


def pilot_with(rounds_of):
    def run(count, seed, max_seconds):
        length = 1 + count / 10
        rounds = min(rounds_of(count) * (1 + (seed - 1) / 50), 100, max_seconds / length)
        is_finished = rounds > rounds_of(count) * 0.97
        return umbel.Pilot(
            devices=count,
            seed=seed,
            rounds=round(rounds),
            is_finished=is_finished,
            simulated_seconds=round(rounds) * length,
        )

    return run


def test_best_cohort_is_found_between_the_counts_that_were_tried():
    pilots = run_pilots(pilot_with(lambda count: 20 + 1000 / count), 100, range(3))
    curve, evidence = fit_curve(pilots)
    best = min(curve, key=lambda cohort: cohort.seconds)
    assert best.devices == pytest.approx(math.sqrt(500), abs=7)
    assert evidence.devices_range[0] <= 22 <= evidence.devices_range[1]
    assert curve[0].devices == 16
    assert min(pilot.devices for pilot in pilots) == 4
    assert "with 4 clients a round, the app's rounds ran out" in out_of_rounds_remarks(
        pilots, best
    )[0].replace(", 8", "")
