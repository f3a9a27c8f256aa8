import numpy as np

from umbel.selection.aggregator import AggregatorRole, review_aggregator


def aggregators(*checks, candidates=None):
    """The aggregator after each check of the mean latencies, which are in ms."""
    role, nodes = AggregatorRole(0), []
    for means in checks:
        allowed = np.arange(len(means)) if candidates is None else np.array(candidates)
        role = review_aggregator(role, np.array(means) / 1000, allowed, 0.2)
        nodes.append(role.node)
    return nodes


def test_section_ii_b_role_moves_to_the_lowest_mean_once_it_stays_slow():
    assert aggregators([245, 108, 110, 125], [249, 119, 120, 123]) == [0, 1]


def test_one_spike_moves_nothing():
    assert aggregators([900, 50], [100, 50], [900, 50], [100, 50]) == [0, 0, 0, 0]


def test_aggregator_under_the_threshold_stays_although_another_is_better():
    assert aggregators(*[[190, 20]] * 3) == [0, 0, 0]


def test_jitter_does_not_move_the_role_when_all_are_slow():
    noise = np.random.default_rng(0).uniform(-20, 20, (200, 3))
    assert set(aggregators(*(300 + noise))) == {0}


def test_role_goes_only_to_a_candidate():
    assert aggregators(*[[500, 20, 90]] * 2, candidates=[0, 2]) == [0, 2]
