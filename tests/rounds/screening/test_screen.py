"""Screening under Flower's own strategies, and under an app's."""

from functools import partial

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp import strategy as strategies
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, QFedAvg, strategy_utils

from tests.rounds.bench import MODEL, STEPS_SHAPE, content, filled

ServerClipping = strategies.DifferentialPrivacyServerSideFixedClipping
ClientClipping = strategies.DifferentialPrivacyClientSideFixedClipping


class Logging(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


class CallsTheMean(FedAvg):
    def aggregate_train(self, server_round, replies):
        contents = [reply.content for reply in replies if reply.has_content()]
        return strategy_utils.aggregate_arrayrecords(contents, "num-examples"), None


class OfItsOwn(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.got = [reply for reply in replies if reply.has_content()]
        return None, None


class ChecksFirst(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.got, _ = self._check_and_log_replies(replies, is_train=True)
        return None, None


class Padding(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.got = [reply for reply in replies if reply.has_content()]
        for reply in self.got:
            reply.content = content()
        return super().aggregate_train(server_round, replies)


class ByWidth(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.got = [reply for reply in replies if reply.has_content()]
        for shape in {reply.content["arrays"]["w"].shape for reply in self.got}:
            alike = [reply for reply in self.got if reply.content["arrays"]["w"].shape == shape]
            assert super().aggregate_train(server_round, alike)[0]["w"].shape == shape
        return None, None


def weights(result):
    return result.arrays["w"].numpy()


UNUSABLE = [
    (MODEL | {"w": np.full((2, 3), np.nan)}, 'sent NaN or infinity in "w"'),
    (MODEL | {"w": np.full((3, 2), -np.inf, "f2").T}, 'sent NaN or infinity in "w"'),
    (MODEL | {"w": np.zeros(3)}, 'sent "w" with the shape (3,) in place of (2, 3)'),
    ({"w": MODEL["w"]}, 'left out the array "steps"'),
    (MODEL | {"v": np.ones(1)}, 'sent an array "v" that the model does not have'),
    (
        MODEL | {"steps": np.array("a")},
        f'sent "steps" that is not numbers in place of {STEPS_SHAPE}',
    ),
    (MODEL | {"w": np.ones((2, 3), "c8")}, 'sent "w" as complex numbers, unlike the model'),
    (None, "sent no arrays"),
    (partial(content, examples=float("nan")), 'gave "num-examples" as nan'),
    (partial(content, examples=-1), 'gave "num-examples" as -1'),
    (partial(content, examples=[1]), 'gave "num-examples" as a list'),
    (partial(content, examples=None), 'left out the metric "num-examples"'),
    (partial(filled, 1, 10**6), 'gave "num-examples" as 1e+06, where the others give 1'),
    (partial(filled, 1e6), "sent an update with the norm 2.45e+06, where the others have 2.45"),
    (
        MODEL | {"w": np.full((2, 3), 3e38, "f4")},
        "sent an update with the norm 7.35e+38, where the others have 2.45",
    ),
]


@pytest.mark.parametrize("kind", [FedAvg, Logging, CallsTheMean, strategies.FedMedian])
@pytest.mark.parametrize(("reply", "reason"), UNUSABLE)
def test_unusable_reply_is_dropped_and_its_sender_named(bench, kind, reply, reason):
    faulty = reply() if callable(reply) else reply
    result = bench.start(kind(), [faulty, filled(1), filled(1), filled(1)])
    assert bench.dropped == [f"client 0 {reason}"]
    np.testing.assert_allclose(weights(result), 1)


@pytest.mark.parametrize(
    ("wrapper", "reply", "reason"),
    [(ClientClipping, *case) for case in UNUSABLE]
    + [(ServerClipping, *case) for case in UNUSABLE if "norm" not in case[1]],
)
def test_wrapper_for_privacy_discards_a_round_with_an_unusable_reply(bench, wrapper, reply, reason):
    faulty, model = reply() if callable(reply) else reply, MODEL | {"steps": np.zeros(STEPS_SHAPE)}
    replies = [faulty, filled(1), filled(1), filled(1)]
    assert not bench.start(wrapper(FedAvg(), 1, 9, 4), replies, model=model).arrays
    assert bench.dropped == [f"client 0 {reason}"]
    assert "nothing was trained" in bench.tracker.total_failure()


@pytest.mark.parametrize(
    "name", ["FedAdam", "FedYogi", "FedAdagrad", "FedAvgM", "FedTrimmedAvg", "Krum", "MultiKrum"]
)
def test_other_strategies_give_the_model_that_the_usable_replies_alone_give(bench, name):
    def usable():
        return [filled(value) for value in (1, 2, 3, 5)]

    alone = bench.start(getattr(strategies, name)(), usable())
    faulty = [filled(1e9), {"w": np.ones(1)}, filled(0, examples=0)]
    np.testing.assert_array_equal(
        weights(bench.start(getattr(strategies, name)(), usable() + faulty)), weights(alone)
    )
    assert len(bench.dropped) == 2


def test_outlier_that_the_server_clips_is_named_and_costs_no_round(bench):
    model = {"w": np.zeros(1)}
    replies = [{"w": np.full(1, value)} for value in (1e30, 1.0, 1.0, 1.0)]
    result = bench.start(ServerClipping(FedAvg(), 0, 5, 4), replies, model=model)
    assert (weights(result).tolist(), bench.dropped) == ([2], [])
    assert "client 0 sent an update with the norm 1e+30" in bench.notices


def test_arrays_in_another_order_are_not_paired_by_their_positions(bench):
    model = {"w": np.zeros(2), "b": np.zeros(2)}
    step = {"w": np.ones(2), "b": np.full(2, 3.0)}
    replies = [dict(reversed(step.items())), step, step]
    result = bench.start(strategies.FedAvgM(server_momentum=0.5), replies, model=model)
    assert {key: array.numpy().tolist() for key, array in result.arrays.items()} == {
        "w": [1, 1],
        "b": [3, 3],
    }


def test_one_reply_of_half_precision_does_not_set_the_models(bench):
    replies = [{"w": np.ones(1, "f2")}, {"w": np.ones(1, "f4")}, {"w": np.full(1, 4e5, "f4")}]
    mean = weights(bench.start(FedAvg(), replies, model={"w": np.zeros(1, "f4")}))
    assert (mean.dtype, bench.dropped) == (np.float32, [])
    np.testing.assert_allclose(mean, 400_002 / 3, rtol=1e-6)


def test_further_record_of_metrics_costs_only_that_record(bench):
    (faulty := filled(3))["timing"] = MetricRecord({"seconds": 1})
    np.testing.assert_allclose(weights(bench.start(FedAvg(), [faulty, filled(0), filled(0)])), 1)
    assert bench.notices == 'client 0 sent a record "timing" that the others do not'


def test_flowers_validation_passes_what_its_mean_will_drop(bench):
    replies = bench.ask([filled(1), MODEL | {"v": np.ones(1)}, filled(1)])
    contents = [reply.content for reply in replies]
    strategy_utils.validate_message_reply_consistency(contents, "num-examples", True)
    assert "v" not in strategy_utils.aggregate_arrayrecords(contents, "num-examples")
    with pytest.raises(InconsistentMessageReplies):
        strategy_utils.validate_message_reply_consistency(
            [*contents, content({"mine": np.ones(1)})], "num-examples", True
        )


def test_rounds_that_the_apps_own_code_never_completes_have_trained_nothing(bench):
    class ByGroup(FedAvg):
        def aggregate_train(self, server_round, replies):
            means = [
                strategy_utils.aggregate_arrayrecords([r.content], "num-examples") for r in replies
            ]
            return means[0], None

    bench.start(ByGroup(), [filled(1), filled(0, 0)])
    bench.start(OfItsOwn(), [filled(1), filled(np.nan)])
    assert "nothing was trained in rounds 1 to 2" in bench.tracker.total_failure()
    bench.start(OfItsOwn(), [filled(1), filled(1)])  # so it means to return no model
    assert bench.tracker.total_failure() is None


def test_bulyan_keeps_the_replies_that_it_needs_and_withstands(bench):
    replies = [filled(1e9), filled(1, 0), *(filled(1) for _ in range(5))]
    np.testing.assert_allclose(
        weights(bench.start(strategies.Bulyan(num_malicious_nodes=1), replies)), 1
    )
    assert bench.dropped == []


@pytest.mark.parametrize(
    ("model", "replies"),
    [
        (0, [(1, 1), (1, 1), (1, 1), (1000, 1000)]),
        (0, [(0, 1), (0, 1), (0, 1), (0, 1), (0, 1), (5, 1)]),
        (1, [(1 + 1e-12, 1), (1 - 1e-12, 1), (1 + 1e-12, 1), (1.5, 1)]),
        (1, [(4e9, 1), (-3e9, 1), (1e9, 1), (-2e9, 1)]),
        (1, [(2, 1), (2, 1), (1e9, 1)]),
    ],
    ids=["a large site", "one moves from zero", "most have converged", "masks", "too few to tell"],
)
def test_reply_that_is_merely_unusual_passes(bench, model, replies):
    start = MODEL | {"w": np.full((2, 3), float(model))}
    result = bench.start(FedAvg(), [filled(*reply) for reply in replies], model=start)
    values, counts = zip(*replies, strict=True)
    np.testing.assert_allclose(weights(result), np.average(values, weights=counts), atol=1e-6)
    assert bench.dropped == []


def test_outlier_is_found_by_its_step_from_the_model(bench):
    replies = [filled(1 + 1e-5), filled(1 - 1e-5), filled(1 + 2e-5), filled(11)]
    bench.start(FedAvg(), replies, model=MODEL | {"w": np.ones((2, 3))})
    assert [reason[:23] for reason in bench.dropped] == ["client 3 sent an update"]


def test_model_that_was_sent_decides_even_against_a_majority(bench):
    wrong = MODEL | {"w": np.zeros(1)}
    bench.start(FedAvg(), [wrong, wrong, wrong, MODEL])
    assert len(bench.dropped) == 3


@pytest.mark.parametrize(("kind", "count"), [(FedAvg, 5), (Logging, 1)])
def test_wrong_replies_alone_cannot_replace_a_model_that_replies_have_matched(bench, kind, count):
    result = bench.start(kind(), [MODEL] * count, [{"w": np.zeros(1)}] * count)
    assert (len(bench.dropped), weights(result).shape) == (count, (2, 3))


def test_replies_that_agree_may_differ_from_a_placeholder(bench):
    bench.start(FedAvg(), [MODEL, {"w": np.zeros(1)}, MODEL], model={})
    assert bench.dropped == ['client 1 left out the array "steps"']


def test_types_and_the_order_of_keys_do_not_count(bench):
    bench.start(FedAvg(), [MODEL, {"steps": np.full(STEPS_SHAPE, 4.0), "w": np.ones((2, 3), "f4")}])
    assert bench.dropped == []


@pytest.mark.parametrize("kind", [OfItsOwn, ChecksFirst, Padding, ByWidth])
def test_apps_own_code_gets_replies_of_any_shapes_but_no_nan(bench, kind):
    def replies():
        narrow, poisoned = (MODEL | {"w": np.array([value])} for value in (1, np.nan))
        return [filled(1), filled(1), filled(1), narrow, poisoned]

    bench.start(strategy := kind(), replies(), replies())
    assert len(strategy.got) == 4
    assert bench.dropped == ['client 4 sent NaN or infinity in "w"'] * 2


def test_apps_own_code_gets_an_outlier_and_the_user_is_told(bench):
    bench.start(strategy := OfItsOwn(), [filled(1), filled(1), filled(1), filled(1e9)])
    bench.screen.warn_of_used_outliers()
    assert (len(strategy.got), bench.dropped) == (4, [])
    assert "client 3 sent an update with the norm 2.45e+09" in bench.notices


def test_flowers_check_drops_the_reply_over_which_it_would_raise(bench):
    bench.start(strategy := ChecksFirst(), [MODEL, {"w": MODEL["w"]}, MODEL])
    assert (len(strategy.got), bench.dropped) == (2, ['client 1 left out the array "steps"'])


def test_trees_may_have_any_size(bench):
    trees = [{"0": np.zeros(size, np.uint8)} for size in (3, 4, 4)]
    strategy = strategies.FedXgbCyclic()
    replies = bench.ask(trees, model={"0": np.zeros(4, np.uint8)})
    assert strategy.aggregate_train(1, replies)[0]["0"].shape == (3,)


def test_flowers_mean_is_screened_in_a_loop_of_the_apps_own(bench):
    replies = bench.ask([filled(1), filled(np.nan), filled(3), {"w": np.ones(1)}])
    own = filled(8)  # such as the server's own model, which is not screened
    contents = [*(reply.content for reply in replies), own]
    np.testing.assert_allclose(
        strategy_utils.aggregate_arrayrecords(contents, "num-examples")["w"].numpy(), 4
    )
    assert [reason[:8] for reason in bench.dropped] == ["client 1", "client 3"]


def test_infinity_that_the_model_had_is_no_fault(bench):
    mask = {"mask": np.array([0, -np.inf])}
    bench.start(FedAvg(), [mask, {"mask": np.array([np.inf, -np.inf])}], model=mask)
    assert bench.dropped == ['client 1 sent NaN or infinity in "mask"']


@pytest.mark.parametrize(
    ("metrics", "reason"),
    [({"train_loss": np.nan}, 'gave "train_loss" as nan'), ({}, 'gave no number as "train_loss"')],
)
def test_loss_by_which_qfedavg_weights_is_screened(bench, metrics, reason):
    model = {"w": np.zeros(3)}
    replies = [content(model, **metrics), content(model, train_loss=1.0)]
    bench.start(QFedAvg(0.1), replies, model=model)
    assert bench.dropped == [f"client 0 {reason}"]


def test_app_whose_clients_all_lack_the_weight_gets_flowers_error(bench):
    with pytest.raises(InconsistentMessageReplies, match="Missing required key"):
        bench.start(FedAvg(), [content(examples=None)] * 2)


@pytest.mark.parametrize("kind", [FedAvg, Logging, CallsTheMean, strategies.FedMedian])
def test_client_without_examples_does_no_harm_and_neither_does_a_round_of_them(bench, kind):
    def empty():
        return filled(0, 0, loss=np.nan)

    rounds = [empty(), empty(), filled(3, loss=2.0)], [empty(), empty(), empty()]
    result = bench.start(kind(), *rounds)
    np.testing.assert_allclose(weights(result), 3)
    assert kind is CallsTheMean or result.train_metrics_clientapp == {1: MetricRecord({"loss": 2})}
    assert (bench.dropped, bench.tracker.total_failure()) == ([], None)
    assert "clients 0, 1 had no examples to train on" in bench.notices
    assert "round 2 leaves the model as it was: no client that replied" in bench.notices


def test_evaluation_leaves_out_clients_without_examples_and_absurd_counts(bench):
    scores = [(0, np.nan), (2**62, 0.0), (1, 1.0), (1, 1.0), (2, 4.0)]
    replies = bench.ask([content(None, n, accuracy=value) for n, value in scores], "evaluate")
    assert dict(FedAvg().aggregate_evaluate(1, replies)) == {"accuracy": 2.5}
    assert FedAvg().aggregate_evaluate(1, replies[:1]) is None


def test_noise_is_scaled_for_the_updates_that_are_averaged(bench):
    model = {"w": np.zeros(20_000)}
    replies = [
        content(model, count) for count in (0, 0, 1, 1)
    ]  # zeros, whose norm Flower divides by
    result = bench.start(strategy := ServerClipping(FedAvg(), 1, 1, 4), replies, model=model)
    assert weights(result).std() == pytest.approx(1 / 2, rel=0.05)
    assert strategy.num_sampled_clients == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: ServerClipping(FedAvg(), 1, 1, 2),
        lambda: strategies.DifferentialPrivacyServerSideAdaptiveClipping(FedAvg(), 0.1, 2),
    ],
)
def test_wrapper_for_privacy_discards_a_round_without_examples(bench, make):
    assert not bench.start(make(), [filled(0, 0), filled(0, 0)]).arrays
    assert "had any examples" in bench.tracker.total_failure()
