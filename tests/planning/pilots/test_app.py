import math

import pytest

import umbel
from umbel.planning.pilots.app import fit_curve, out_of_rounds_remarks, run_pilots


def pilot_with(rounds_of):
    def run(count, seed, max_seconds):
        length = 1 + count / 10
        rounds = min(rounds_of(count) * (1 + (seed % 3 - 1) / 50), 100, max_seconds / length)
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
    best, curve, evidence = fit_curve(pilots)
    assert best.devices in {pilot.devices for pilot in pilots}
    assert best.devices == pytest.approx(math.sqrt(500), abs=7)
    assert evidence.devices_range[0] <= 22 <= evidence.devices_range[1]
    assert curve[0].devices == 16
    assert min(pilot.devices for pilot in pilots) == 4
    assert "with 4 clients a round, the app's rounds ran out" in out_of_rounds_remarks(
        pilots, best
    )[0].replace(", 8", "")


def test_advice_follows_the_pilots_where_no_smooth_formula_would():
    """The rounds drop tenfold at 60 clients, and the best count is just above that."""
    best, _, _ = fit_curve(run_pilots(pilot_with(lambda k: 90 if k < 60 else 9), 100, range(3)))
    assert 60 <= best.devices <= 64
    assert best.seconds == pytest.approx(9 * (1 + best.devices / 10), rel=0.1)


def test_leading_counts_get_new_seeds():
    def run(count, seed, _):
        seconds = (1 + (count != 2)) * (1 + seed % 2)
        return umbel.Pilot(
            devices=count, seed=seed, rounds=1, is_finished=True, simulated_seconds=seconds
        )

    seeds = [pilot.seed for pilot in run_pilots(run, 2, range(5, 7)) if pilot.devices == 2]
    assert len(seeds) > 2
    assert seeds == list(range(5, 5 + len(seeds)))
