import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
    FedXgbBagging,
    QFedAvg,
)

from umbel.flower.identity import act_as, node_of
from umbel.flower.strategies import central_privacy
from umbel.rounds.screening import Screen

MODEL = {"w": np.zeros((2, 3)), "steps": np.array(0)}


class Logging(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


class OfItsOwn(FedAvg):
    def aggregate_train(self, server_round, replies):
        return None, None


class Padding(FedAvg):
    def aggregate_train(self, server_round, replies):
        for reply in replies:
            reply.content = content(MODEL)
        return super().aggregate_train(server_round, replies)


def content(arrays, metrics=None):
    records = RecordDict(
        {"metrics": MetricRecord({"num-examples": 1} if metrics is None else metrics)}
    )
    if arrays is not None:
        records["arrays"] = ArrayRecord({key: Array(value) for key, value in arrays.items()})
    return records


def reasons(screen, *replies, model=MODEL):
    act_as(1)
    messages = [Message(content(model), node_of(c), "train") for c in range(len(replies))]
    bodies = [reply if isinstance(reply, RecordDict) else content(reply) for reply in replies]
    answers = [Message(body, reply_to=sent) for body, sent in zip(bodies, messages, strict=True)]
    faults = screen.faults(messages, answers, is_training=True)
    return [fault.reason.removesuffix(", so its reply is dropped") for fault in faults.values()]


PRIVATE = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 2)


@pytest.mark.parametrize("strategy", [FedAvg(), Logging(), PRIVATE])
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (MODEL | {"w": np.full((2, 3), np.nan)}, 'sent NaN or infinity in "w"'),
        (MODEL | {"w": np.full((3, 2), -np.inf, "f2").T}, 'sent NaN or infinity in "w"'),
        (MODEL | {"w": np.zeros(3)}, 'sent "w" with the shape (3,) in place of (2, 3)'),
        ({"w": MODEL["w"]}, 'left out the array "steps"'),
        (MODEL | {"v": np.ones(1)}, 'sent an array "v" that the model does not have'),
        (MODEL | {"steps": np.array("a")}, 'sent "steps" that is not numbers in place of ()'),
        (None, "sent no arrays"),
        (content(MODEL, {"num-examples": float("nan")}), 'gave "num-examples" as nan'),
        (content(MODEL, {"num-examples": -1}), 'gave "num-examples" as -1'),
    ],
)
def test_unfit_reply_is_dropped_and_its_sender_named(strategy, reply, reason):
    assert reasons(Screen(strategy), reply, MODEL) == [f"client 0 {reason}"]


def test_model_that_was_sent_decides_even_against_a_majority():
    wrong = MODEL | {"w": np.zeros(1)}
    assert len(reasons(Screen(FedAvg()), wrong, wrong, wrong, MODEL)) == 3


@pytest.mark.parametrize(("strategy", "count"), [(FedAvg(), 5), (Logging(), 1)])
def test_wrong_replies_alone_cannot_replace_a_model_that_clients_have_mirrored(strategy, count):
    screen = Screen(strategy)
    assert reasons(screen, MODEL) == []
    assert len(reasons(screen, *[{"w": np.zeros(1)}] * count)) == count


def test_replies_that_agree_may_differ_from_a_placeholder():
    assert reasons(Screen(FedAvg()), MODEL, {"w": np.zeros(1)}, MODEL, model={}) == [
        'client 1 left out the array "steps"'
    ]


def test_types_and_the_order_of_keys_do_not_count():
    assert reasons(Screen(FedAvg()), {"steps": np.array(4.0), "w": np.ones((2, 3), "f4")}) == []


@pytest.mark.parametrize("strategy", [OfItsOwn(), Padding(), FedXgbBagging()])
def test_strategy_that_does_not_average_may_get_any_shapes_but_no_nan(strategy):
    replies = MODEL, MODEL, {"w": np.zeros(1)}, {"w": np.array([np.nan])}
    assert reasons(Screen(strategy), *replies) == ['client 3 sent NaN or infinity in "w"']


def test_strategy_that_unpacks_replies_before_averaging_may_get_any_shapes():
    assert reasons(Screen(Logging()), *({"top": np.zeros(size)} for size in (1, 1, 2))) == []


def test_infinity_that_the_model_had_is_no_fault():
    mask = {"mask": np.array([0, -np.inf])}
    replies = mask, {"mask": np.array([np.inf, -np.inf])}
    assert reasons(Screen(FedAvg()), *replies, model=mask) == [
        'client 1 sent NaN or infinity in "mask"'
    ]


def test_metric_that_is_nan_counts_only_if_it_weighs_the_reply():
    reply = content(MODEL, {"num-examples": 1, "train_loss": float("nan")})
    assert reasons(Screen(FedAvg()), reply) == []
    assert reasons(Screen(QFedAvg(0.1)), reply) == ['client 0 gave "train_loss" as nan']


def test_one_reply_with_other_metrics_does_not_end_the_run():
    assert reasons(Screen(FedAvg()), content(MODEL, {}), MODEL) == [
        'client 0 left out the metric "num-examples"'
    ]


def test_legacy_count_of_examples_is_screened_too():
    reply = content(MODEL, {"num_examples": -29})
    assert reasons(Screen(LegacyFedAvg()), reply) == ['client 0 gave "num_examples" as -29']


def test_privacy_is_seen_through_a_wrapper_of_the_apps_own():
    wrapper = Logging()
    wrapper.inner, wrapper.itself = PRIVATE, wrapper
    assert central_privacy(wrapper) is PRIVATE
