import gc
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

from umbel.errors import InputError
from umbel.flower.app.identity import client_of, node_of
from umbel.rounds.buffering import rounds as buffered_rounds
from umbel.rounds.buffering.calls import Draft
from umbel.rounds.buffering.places import Waitlist
from umbel.rounds.buffering.refusals import check_places
from umbel.rounds.network import Network
from umbel.rounds.options import RoundOptions


def calls(federation, message_type):
    return [
        (at, client, number) for at, client, kind, number in federation.sent if kind == message_type
    ]


def test_free_place_is_filled_at_once_by_a_client_that_has_not_trained_on_this_model(federation):
    federation.run(FedAvg(fraction_train=0.25, fraction_evaluate=0), 30, clients=24, buffer=3)
    sent = calls(federation, "train")
    for moment in {at for at, *_ in sent if at < federation.clock.now}:
        assert sum(at <= moment < at + 1 + client for at, client, _ in sent) == 6
    assert len({(client, number) for _, client, number in sent}) == len(sent)
    assert len({client for _, client, _ in sent}) == 24


def test_strategy_configures_once_for_each_model(federation):
    class Counting(FedAvg):
        def configure_train(self, number, *arguments):
            numbers.append(number)
            return super().configure_train(number, *arguments)

    numbers = []
    federation.run(Counting(fraction_train=0.5), 5, buffer=2)
    assert numbers == [1, 2, 3, 4, 5]


def test_slow_evaluation_does_not_stall_training_and_belongs_to_the_model_it_was_sent(federation):
    federation.seconds = lambda client, kind: 1.0 if kind == "train" else 5.5
    models = {}

    class Noting(FedAvg):
        def aggregate_train(self, number, replies):
            arrays, metrics = super().aggregate_train(number, replies)
            models[number] = arrays["0"].numpy()[0]
            return arrays, metrics

    federation.run(Noting(fraction_train=0.25), 60, clients=16, buffer=2)
    assert federation.clock.now == 30  # as without evaluation: 4 updates a second, 2 a round
    history = federation.adapter.result.evaluate_metrics_clientapp
    assert 3 <= len(history) < 10
    assert {n: metrics["weight"] for n, metrics in history.items()} == pytest.approx(
        {number: models[number] for number in history}
    )
    reported = {r.evaluated_round: r for r in federation.rounds if "evaluate" in r.metrics}
    assert reported.keys() == history.keys()
    assert (reported[1].round > 10, reported[60].round) == (True, 60)


def test_client_that_is_chosen_while_it_evaluates_goes_first_in_the_next_round():
    grid, passed_over = SimpleNamespace(get_node_ids=lambda: map(node_of, range(9))), set()

    def queue(ranked, evaluating):
        waitlist = Waitlist(1, 2, lambda *_: ranked, {8}, evaluating, passed_over)
        nodes, _ = waitlist.sample(grid, 1, 3)
        drafts = [Draft(client_of(node), None, "train", "", 1) for node in nodes]
        assert waitlist.places(drafts) == 3
        return [draft.client for draft in waitlist.queue(drafts)]

    assert queue([5, 0, 1, 2, 3, 4], evaluating={5, 4}) == [0, 1, 2, 3]
    assert queue([0, 1, 2, 3, 4, 5], evaluating=set()) == [5, 0, 1, 2, 3, 4]
    assert queue([0], evaluating=set()) == [0]  # the strategy gets three nodes all the same


@pytest.mark.parametrize("size", [1, 4])
def test_clients_evaluate_although_all_of_them_are_wanted_for_training(federation, size):
    federation.seconds = lambda client, kind: 1.0
    federation.run(legacy.FedAvg(), 40, clients=4, buffer=size)
    numbers = [number for number, _ in federation.adapter.history.losses_distributed]
    assert (numbers[0], numbers[-1], len(numbers) > 2) == (1, 40, True)
    assert {len(finished.participants) for finished in federation.rounds} == {size}


def test_round_waits_for_evaluating_clients_if_the_strategy_takes_no_others(federation):
    class Picking(FedAvg):
        def configure_train(self, number, arrays, config, grid):
            nodes = [node_of((2 * number + i) % 12) for i in range(2)]
            return [Message(RecordDict({"arrays": arrays}), node, "train") for node in nodes]

    federation.seconds = lambda client, kind: 1.0 if kind == "train" else 5.5
    federation.run(Picking(), 12, clients=12, buffer=2)
    assert [len(finished.participants) for finished in federation.rounds] == [2] * 12


def test_only_the_models_that_are_still_out_are_held(federation, monkeypatch):
    held, alive, snapshot = [], [], buffered_rounds.snapshot

    def noting(arrays):
        gc.collect()
        alive.append(sum(reference() is not None for reference in held))
        held.append(weakref.ref(copy := snapshot(arrays)))
        return copy

    monkeypatch.setattr(buffered_rounds, "snapshot", noting)
    federation.seconds = lambda client, kind: 1000.0 if client == 0 else 1.0
    federation.run(FedAvg(fraction_evaluate=0), 20, clients=3, buffer=2)
    assert alive == [0] + [1] * 19


def test_round_ends_short_when_nobody_is_left_and_a_run_without_updates_fails(federation):
    federation.train = lambda client, values: [values[0] + (np.nan if client else 1)]
    (weights,) = federation.run(FedAvg(), 3, clients=4, buffer=2)
    assert weights.tolist() == [3, 3, 3]
    assert [(r.participants, r.failed) for r in federation.rounds] == [((0,), 3)] * 3
    assert federation.bench.screen.diverged_since is None


def test_stale_reply_of_another_shape_or_size_is_screened_out(federation):
    def train(client, values):
        return [np.ones(5) if client == 6 else values[0] + (1e9 if client == 7 else 1)]

    federation.train = train
    (weights,) = federation.run(FedAvg(), 12, buffer=6)
    assert weights.max() < 12
    reasons = Counter(reason.split(" with ")[0] for reason in federation.bench.dropped)
    assert reasons.keys() == {'client 6 sent "0"', "client 7 sent an update"}
    assert {6, 7}.isdisjoint(c for finished in federation.rounds for c in finished.participants)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffer": 0}, "--buffer is 0; give a whole number from 1 up"),
        ({"buffer": 2, "max_staleness": -1}, "--max-staleness is -1; give a whole number from 0"),
        ({"buffer": 5, "clients_per_round": 4}, "--buffer is 5, but only 4 clients train at once"),
        ({"max_staleness": 0}, "--max-staleness has no use without --buffer"),
        ({"buffer": 2, "over_select": "30%"}, "so --over-select has no use"),
        ({"buffer": 2, "deadline": "auto"}, "so --deadline auto has no use"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        RoundOptions(**options)


def test_buffer_may_be_above_the_clients_in_flight_only_while_a_clusters_nodes_are_away(bench):
    network = Network(10)
    network.online = lambda: np.arange(4)
    with pytest.raises(InputError, match="trains only 2 clients at once"):
        check_places(5, 2, network, bench.tracker)
    network.clients_outlive_server = True
    assert not check_places(5, 2, network, bench.tracker)
    assert "while nodes are away" in bench.notices
    with pytest.raises(InputError, match="trains only 2 clients at once"):
        check_places(8, 2, network, bench.tracker)


def test_run_without_the_flag_records_nothing_of_it():
    assert not {"buffer", "max_staleness"} & RoundOptions().round_settings().keys()
    assert RoundOptions(buffer=3).round_settings()["buffer"] == 3


def test_target_waits_for_the_first_evaluation_and_is_not_met_by_the_training(federation):
    class Boasting(FedAvg):
        def aggregate_train(self, number, replies):
            return super().aggregate_train(number, replies)[0], MetricRecord({"weight": 9})

    federation.run(Boasting(), 200, buffer=2, target="weight>=0.9")
    last = federation.rounds[-1]
    assert 1 < last.evaluated_round < last.round < 200
    assert last.metrics["evaluate"]["weight"] >= 0.9
    assert federation.bench.notices == "--target goes by evaluate.weight"
