import numpy as np

from umbel.selection.aggregator import Tenure, review_tenure


def holders(*looks, candidates=None):
    """Who has the role after each look at the mean latencies, in ms."""
    tenure, nodes = Tenure(0), []
    for means in looks:
        allowed = np.arange(len(means)) if candidates is None else np.array(candidates)
        tenure = review_tenure(tenure, np.array(means) / 1000, allowed, 0.2)
        nodes.append(tenure.node)
    return nodes


def test_section_ii_b_role_moves_to_the_lowest_mean_once_it_stays_slow():
    assert holders([245, 108, 110, 125], [249, 119, 120, 123]) == [0, 1]


def test_one_spike_moves_nothing():
    assert holders([900, 50], [100, 50], [900, 50], [100, 50]) == [0, 0, 0, 0]


def test_aggregator_under_the_threshold_stays_although_another_is_better():
    assert holders(*[[190, 20]] * 3) == [0, 0, 0]


def test_jitter_does_not_move_the_role_when_all_are_slow():
    noise = np.random.default_rng(0).uniform(-20, 20, (200, 3))
    assert set(holders(*(300 + noise))) == {0}


def test_role_goes_only_to_a_candidate():
    assert holders(*[[500, 20, 90]] * 2, candidates=[0, 2]) == [0, 2]
