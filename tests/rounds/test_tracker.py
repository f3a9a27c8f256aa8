import numpy as np
import pytest
from flwr.app import Message, RecordDict

from umbel.flower.app.identity import act_as, node_of
from umbel.rounds.tracker import RoundTracker


def message(client, message_type, group):
    act_as(1)
    return Message(RecordDict(), node_of(client), message_type, group_id=group)


def rounds_of(*sends):
    """Each send is a message type, a group id and the clients."""
    rounds = []
    tracker = RoundTracker(rounds.append)
    for message_type, group, clients in sends:
        number, _ = tracker.sent([message(client, message_type, group) for client in clients])
        tracker.answered(number, clients[0], message_type, usable=True)
    tracker.finish()
    return [finished.clients for finished in rounds]


def test_evaluation_belongs_to_the_training_before_it():
    sends = [("train", "", [1]), ("evaluate", "", [5]), ("train", "", [2])]
    assert rounds_of(*sends) == [(1,), (2,)]


def test_sends_with_one_group_id_are_one_round():
    assert rounds_of(("train", "1", [1]), ("train", "1", [2]), ("train", "2", [3])) == [
        (1, 2),
        (3,),
    ]


def test_each_query_of_an_analytics_app_is_a_round():
    assert rounds_of(("query", "", [1]), ("query", "", [2])) == [(1,), (2,)]


@pytest.mark.parametrize(
    "steps",
    [
        ["query.embeddings", "train.gradients"],
        ["train.forward", "train.backward", "evaluate", "evaluate"],
        ["query.sum", "query.count"],
        ["train", "query", "query"],
    ],
)
def test_round_with_several_steps_counts_once(steps):
    assert len(rounds_of(*[(step, "", [1, 2]) for step in steps] * 25)) == 25


def test_legacy_request_for_initial_parameters_is_no_round():
    assert rounds_of(("get_parameters", "0", [4]), ("train", "1", [1])) == [(1,)]


def test_failed_training_and_failed_evaluation_are_counted_apart():
    rounds = []
    tracker = RoundTracker(rounds.append)
    with tracker.round():
        for message_type, failing in (("train", {0}), ("evaluate", {0, 1})):
            tracker.sent([message(client, message_type, "") for client in range(3)])
            for client in range(3):
                tracker.answered(1, client, message_type, usable=client not in failing)
        tracker.measured("server", {"loss": np.float32(0.5), "blob": b"x"})
    (finished,) = rounds
    assert (finished.failed, finished.failed_evaluations) == (1, 2)
    assert finished.metrics == {"server": {"loss": 0.5, "blob": "b'x'"}}


def test_two_messages_to_a_client_in_one_round_get_different_seed_keys():
    tracker = RoundTracker(lambda _: None)
    with tracker.round():
        _, keys = tracker.sent([message(7, "train", "")] * 2)
    assert keys == [(7, "train", 1, 1), (7, "train", 1, 2)]


def test_late_failure_is_not_charged_to_the_next_round():
    rounds = []
    tracker = RoundTracker(rounds.append)
    for group in "12":
        tracker.sent([message(0, "train", group)])
    tracker.answered(1, 0, "train", usable=False)
    tracker.finish()
    assert rounds[1].failed == 0
