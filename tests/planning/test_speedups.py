"""The verdicts on `--buffer` and `--compress`, from pilots whose times are given."""

import pytest

from umbel import Pilot, RunError
from umbel.planning.pilots.speedups import plain_pilots, try_speedups


def pilot(seed, seconds, is_finished=True):
    return Pilot(devices=4, seed=seed, rounds=9, is_finished=is_finished, simulated_seconds=seconds)


@pytest.mark.parametrize(
    ("outcomes", "verdict", "pilots"),
    [
        ([(50,), (60,)], "helps", 6),
        ([(20,), (130,)], "unclear", 6),
        ([(70,), (160,)], "unclear", 6),
        ([(95,), (115,)], "no-gain", 4),
        ([(181, False)], "no-gain", 2),
        ([(50,), (60, False)], "out-of-rounds", 4),
        ([], "failed", 2),
    ],
)
def test_flags_are_judged_against_the_same_seeds_with_no_needless_pilot(outcomes, verdict, pilots):
    asked = []

    def run(flags, seed, max_seconds):
        asked.append((flags.devices, flags.flags, max_seconds))
        if not outcomes:
            raise RunError("the model has diverged")
        return pilot(seed, *outcomes[seed])

    speedups = list(try_speedups(run, [pilot(0, 100), pilot(1, 120)], max_count=7))
    assert {speedup.verdict for speedup in speedups} == {verdict}
    assert len(asked) == pilots
    assert asked[0] == (7, "--buffer 3", 180)
    assert (4, "--compress 4bit", 180) in asked


def test_flags_are_compared_with_new_seeds_of_the_best_count_where_those_reach_the_target():
    def run(_flags, seed, _max_seconds):
        return pilot(seed, 100, is_finished=seed != 3)

    plain = plain_pilots(run, [pilot(0, 50), pilot(1, 50), pilot(2, 50)], repeats=3)
    assert [each.seed for each in plain] == [4, 5, 0]
