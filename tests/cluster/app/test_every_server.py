"""However its server is written, an app goes on after a failover with all its state, or stops."""

from collections import Counter

import pytest

from tests.servers import app_with

CRASH = "round == 3 and crash_once('crash')"
KINDS = ["start", "legacy", "subclass", "workflow", "resumable"]


@pytest.mark.parametrize("server", ["start", "subclass", "resumable"])
def test_seeded_run_ends_with_the_simulators_weights(make_app, make_pair, server):
    lab = make_pair(app_with(make_app, server, trip=CRASH), rounds=4)
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 2


@pytest.mark.parametrize("server", KINDS[1:])
def test_repeated_round_asks_the_same_clients_and_draws_no_second_update(
    make_app, make_lab, server
):
    app = app_with(make_app, server, trip=CRASH, share=0.5)
    lab = make_lab(app, "a", "bcd", seed=None, rounds=4)
    lab.start_nodes()
    lab.finish()
    trained = app.notes("trained")
    assert len(lab.terms()) == 2
    assert Counter(number for _, number, _ in trained) == dict.fromkeys(range(1, 5), 2)


@pytest.mark.parametrize("server", ["legacy", "resumable"])
def test_another_voter_goes_on_without_the_lost_one(make_app, make_lab, server):
    app = app_with(make_app, server, trip="round == 3 and first_time('held') and hang()", share=1)
    lab = make_lab(app, "abc", seed=None, rounds=5)
    lab.start_nodes()
    lab.wait_until((app.path / "notes" / "held").exists)
    lab.kill(lab.aggregator)
    assert set(lab.wait_for_exit().values()) == {0}
    assert max(Counter((client, n) for client, n, _ in app.notes("trained")).values()) == 1
    assert [len(clients) for clients in lab.clients_by_round().values()] == [3, 3, 2, 2, 2]


def test_subclass_that_evaluates_by_itself_asks_nobody_twice(make_app, make_lab):
    app = app_with(make_app, "subclass", trip="round == -2 and crash_once('crash')", share=0.5)
    lab = make_lab(app, "a", "bcd", seed=None)
    lab.start_nodes()
    lab.finish()
    assert (len(lab.terms()), len(app.notes("trained")), len(app.notes("evaluated"))) == (2, 6, 6)


def test_round_of_secure_aggregation_whose_updates_have_left_is_abandoned(make_app, make_lab):
    app = app_with(make_app, "secagg", trip=CRASH, least=3)
    lab = make_lab(app, "a", "bc", seed=None, rounds=4)
    lab.start_nodes()
    lab.finish()
    assert Counter(n for _, n, _ in app.notes("trained")) == dict.fromkeys(range(1, 5), 3)
    assert "round 3 leaves the model as it was" in lab.output_of("a")


def test_state_that_cannot_be_saved_stops_a_failover_until_it_is_retried(make_app, make_pair):
    main = """
        tickets = (number for number in range(9))
        evaluate = lambda number, _: [next(tickets), number == 2 and crash_once("crash"), None][2]
        FedAvg(1, 0).start(grid, model(), 3, evaluate_fn=evaluate)
    """
    lab = make_pair(make_app(main=main))
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}
    assert "could not hold server:main.<locals>.<lambda>.tickets (generator)" in lab.output_of("b")
    lab.start_nodes(flags=["--retry"])
    assert lab.wait_for_exit() == {"a": 0, "b": 0}


def test_app_that_stops_early_keeps_its_last_round(make_app, make_pair):
    main = """
        try:
            FedAvg(1, 0).start(grid, model(), 9, evaluate_fn=lambda n, _: {0: None, 1: None}[n])
        except KeyError:
            crash_once("crash")
    """
    lab = make_pair(make_app(main=main))
    lab.start_nodes()
    assert (lab.finish(), lab.round) == (lab.simulated(), 2)
