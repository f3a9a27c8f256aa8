import math

import pytest

from umbel.selection.stragglers import Cutoff, auto_deadline, closing_time

SECONDS = [1, 2, 3, 4, 50]


@pytest.mark.parametrize(
    ("cutoff", "closing"),
    [
        (Cutoff(), 50),
        (Cutoff(deadline=3.5), 3.5),
        (Cutoff(deadline=99), 50),
        (Cutoff(enough=2), 2),
        (Cutoff(enough=4, deadline=2.5), 2.5),
        (Cutoff(soft_deadline=10), 10),
        (Cutoff(soft_deadline=0.1), 3),
    ],
)
def test_wait_ends_at_the_first_rule_that_is_met(cutoff, closing):
    assert closing_time(SECONDS, [True] * 5, cutoff) == closing


def test_failed_client_does_not_count_toward_enough():
    assert closing_time(SECONDS, [False, True, True, True, True], Cutoff(enough=2)) == 3
    assert closing_time(SECONDS, [False] * 4 + [True], Cutoff(enough=2)) == 50


def test_auto_deadline_waits_for_all_at_first_and_then_for_twice_the_usual():
    assert auto_deadline([]) == math.inf
    assert auto_deadline([1, 90, 2]) == 4
