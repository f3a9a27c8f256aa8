import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel.rounds.options import POLICIES
from umbel.selection.clients import (
    PATIENCE_CYCLES,
    SelectionRequest,
    choose_clients,
    rank_idle_clients,
)
from umbel.selection.history import ClientHistory, TrainingOutcome

LOST = math.nan


def probed(*rows, history=None):
    """Each row is one client's probes, in ms."""
    probes = np.array(rows, float).reshape(len(rows), -1) / 1000
    return (history or ClientHistory.blank(len(rows))).after_probes(np.arange(len(rows)), probes)


def choose(policy, history, count, threshold=math.inf, **fields):
    size = len(history.loss)
    defaults = {
        "round": 1,
        "seed": 0,
        "available": np.arange(size),
        "guessed_busy_seconds": np.ones(size),
    }
    return choose_clients(
        policy, SelectionRequest(count=count, history=history, **defaults | fields), threshold
    )


def simulate_rounds(rounds, count, seconds, worth=None, guessed=None, **fields):
    """The clients of each round under `utility`."""
    history, rounds_played = ClientHistory.blank(len(seconds)), []
    guessed = seconds if guessed is None else guessed
    for number in range(1, rounds + 1):
        chosen = choose(
            "utility", history, count, round=number, guessed_busy_seconds=guessed, **fields
        ).clients
        outcomes = [TrainingOutcome(c, seconds[c], True, worth=worth and worth[c]) for c in chosen]
        history = history.after_round(number, outcomes, guessed)
        rounds_played.append(chosen)
    return rounds_played


def test_free_place_goes_to_an_unwanted_client_only_if_too_few_others_exist():
    def idle(policy, places, threshold=math.inf, **fields):
        fields |= {"available": np.arange(5), "guessed_busy_seconds": np.ones(5)}
        request = SelectionRequest(
            round=1, seed=0, count=1, history=probed(1, 2, 3, 80, 70), **fields
        )
        return rank_idle_clients(policy, request, {0, 1}, places, threshold)

    assert idle("latency", 3) == [2, 4, 3]
    assert (idle("random", 3, 0.01), idle("random", 4, 0.01)) == ([2], [2, 4])
    assert idle("utility", 3, scores=np.array([1, 1, 0, 1, 0])) == [3]


def turns(rounds_played):
    return Counter(client for chosen in rounds_played for client in chosen)


def test_section_ii_a_lowest_latency_goes_first_and_the_aggregator_last():
    assert choose("latency", probed(0, 90, 20, 50), 4, aggregator=0).clients == [2, 3, 1, 0]


def test_section_iv_jitter_and_loss_count_against_a_link():
    steady, jittery, lossy = [50] * 4, [5, 75, 5, 75], [20, LOST, LOST, LOST]
    assert choose("latency", probed(lossy, jittery, steady), 3).clients == [2, 1, 0]


def test_section_iv_one_spike_does_not_undo_a_good_history():
    history = probed(70, 60, history=probed(10, 60))
    assert choose("latency", history, 1).clients == [0]


@pytest.mark.parametrize("policy", POLICIES)
def test_node_over_the_threshold_is_excluded_until_it_recovers(policy):
    history, is_allowed = probed(50, 50, 50), []
    for latency in (50, 900, 900, 50, 50, 50, 50):
        history = probed(latency, 50, 50, history=history)
        draws = [choose(policy, history, 2, 0.2, seed=seed) for seed in range(20)]
        is_allowed.append(draws[0].excluded == 0)
        assert is_allowed[-1] or all(0 not in draw.clients for draw in draws)
    assert is_allowed == [True, False, False, False, False, True, True]


@pytest.mark.parametrize("policy", POLICIES)
def test_threshold_never_leaves_a_round_short_and_a_silent_node_comes_last(policy):
    assert choose(policy, probed(LOST, 400, 300, 10), 3, 0.2) == ([3, 2, 1], 3, 2, 0)


@given(
    st.sampled_from(POLICIES),
    st.lists(st.floats(0, 1e4) | st.just(LOST), min_size=1, max_size=12),
    st.data(),
)
def test_any_policy_gives_as_many_distinct_available_clients_as_asked(policy, latencies, data):
    available = sorted(data.draw(st.sets(st.integers(0, len(latencies) - 1), min_size=1)))
    count, number = data.draw(st.integers(1, len(available))), data.draw(st.integers(1, 50))
    fields = {"available": np.array(available), "aggregator": 0, "round": number}
    chosen = choose(policy, probed(*latencies), count, 0.2, **fields).clients
    assert len(set(chosen) & set(available)) == len(chosen) == count
    assert chosen == choose(policy, probed(*latencies), count, 0.2, **fields).clients


def test_random_is_uniform():
    history = probed(*range(1, 11))
    counts = turns(choose("random", history, 2, round=r).clients for r in range(1000))
    assert all(160 < counts[client] < 240 for client in range(10))


SPEEDS = np.exp(np.random.default_rng(0).standard_normal(60))


def test_utility_makes_rounds_short_from_the_first():
    lengths = [SPEEDS[chosen].max() for chosen in simulate_rounds(15, 6, SPEEDS)]
    assert max(lengths) < np.median(SPEEDS)


def test_utility_learns_speeds_that_no_profile_gave():
    lengths = [SPEEDS[c].max() for c in simulate_rounds(60, 6, SPEEDS, guessed=np.full(60, 0.1))]
    assert np.median(lengths[20:]) < np.median(lengths[:5]) / 2


def test_utility_starves_no_one_and_takes_the_slow_ones_together():
    seconds = np.array([1.0] * 48 + [1000.0] * 12)
    rounds_played = simulate_rounds(120, 6, seconds)
    longest_wait = (PATIENCE_CYCLES + 1) * 10
    for first in range(120 - longest_wait):
        assert len(turns(rounds_played[first : first + longest_wait])) == 60
    slow_turns = sum(turns(rounds_played)[client] for client in range(48, 60))
    assert sum(max(chosen) >= 48 for chosen in rounds_played) <= slow_turns / 4


def test_utility_prefers_the_data_that_has_more_to_teach():
    counts = turns(simulate_rounds(200, 4, np.ones(20), worth=[2.0] * 10 + [0.2] * 10))
    assert sum(counts[c] for c in range(10)) > 1.5 * sum(counts[c] for c in range(10, 20))


def test_score_scales_a_clients_chance_and_zero_leaves_it_out():
    counts = turns(simulate_rounds(200, 2, np.ones(10), scores=np.array([0, 20] + [1] * 8)))
    assert counts[0] == 0
    assert counts[1] > 2 * counts[2]


def test_client_that_was_cut_off_is_not_remembered_as_quick():
    guessed = np.array([1.0, 50.0])
    late = [TrainingOutcome(client, 4.0, is_usable=False, is_late=True) for client in (0, 1)]
    predicted = ClientHistory.blank(2).after_round(1, late, guessed).predicted_seconds(guessed)
    assert predicted.tolist() == [6, 50]
