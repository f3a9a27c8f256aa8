"""Screening in the strategies and the averaging functions of Flower's legacy API."""

from importlib import import_module

import numpy as np
import pytest
from flwr.common import parameters_to_ndarrays
from flwr.server import strategy as strategies

from tests.rounds.bench import evaluate_result, fit_result
from umbel.flower.patches.aggregation.interface import NothingToAverageError

averages = import_module("flwr.server.strategy.aggregate")


def by_strategy(make):
    return lambda results: parameters_to_ndarrays(make().aggregate_fit(1, results, [])[0])


def bare(results):
    return [(parameters_to_ndarrays(r.parameters), r.num_examples) for _, r in results]


WAYS = {
    "in place": by_strategy(strategies.FedAvg),
    "copies": by_strategy(lambda: strategies.FedAvg(inplace=False)),
    "median": by_strategy(strategies.FedMedian),
    "aggregate": lambda results: averages.aggregate(bare(results)),
    "aggregate_krum": lambda results: averages.aggregate_krum(bare(results), 0, 0),
    "aggregate_inplace": lambda results: averages.aggregate_inplace(results),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("value", "examples", "reason"),
    [
        (np.nan, 1, 'sent NaN or infinity in "0"'),
        (np.ones(1), 1, 'sent "0" with the shape (1,) in place of (3,)'),
        (np.ones(3, int), 1, 'sent "0" as integers, unlike the others'),
        (np.ones(3, complex), 1, 'sent "0" as complex numbers, unlike the model'),
        (1e7, 1, "sent an update with the norm 1.73e+07, where the others have 2.6"),
        (1, -29, 'gave "num_examples" as -29'),
        (1, 2**62, 'gave "num_examples" as 4.61e+18, where the others give 1'),
        (9, 0, None),
    ],
)
def test_faulty_result_is_left_out_and_its_sender_named(bench, way, value, examples, reason):
    results = bench.legacy_results([fit_result(value, examples), *map(fit_result, [1.5] * 3)])
    np.testing.assert_allclose(*WAYS[way](results), 1.5)
    assert bench.dropped == ([f"client 0 {reason}"] if reason else [])


def test_bulyan_keeps_an_empty_client_and_discards_a_round_that_is_too_short(bench):
    bulyan = strategies.Bulyan(num_malicious_clients=1, to_keep=0)
    results = bench.legacy_results([fit_result(1, 0), fit_result(1e9), *map(fit_result, [1] * 5)])
    np.testing.assert_allclose(*by_strategy(lambda: bulyan)(results), 1)
    results = bench.legacy_results([fit_result(np.nan), *map(fit_result, [1] * 6)])
    assert bulyan.aggregate_fit(2, results, []) == (None, {})


def test_weighted_mean_of_the_loss_takes_arrays_too(bench):
    recalls = [(1, np.array([0.0, 4.0])), (3, np.array([4.0, 0.0])), (0, np.full(2, np.nan))]
    assert averages.weighted_loss_avg(recalls).tolist() == [3, 1]


def test_results_without_examples_give_no_model(bench):
    results = bench.legacy_results([fit_result(1, 0), fit_result(2, 0)])
    assert strategies.FedAvg(inplace=False).aggregate_fit(1, results, []) == (None, {})
    with pytest.raises(NothingToAverageError):
        averages.aggregate(bare(results))


def test_arrays_that_the_app_has_made_are_not_screened(bench):
    bench.legacy_results([fit_result(1)] * 4)
    steps = [([np.full(2, value)], weight) for value, weight in ((1.0, 2), (3.0, -1))]
    np.testing.assert_allclose(*averages.aggregate(steps), -1)


def test_dropped_result_is_a_failure_to_a_strategy_that_accepts_none(bench):
    results = bench.legacy_results([fit_result(1), fit_result(1), fit_result(np.ones(1))])
    assert strategies.FedAvg(accept_failures=False).aggregate_fit(1, results, []) == (None, {})


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_wrapper_for_privacy_discards_a_short_round_and_scales_for_an_empty_client(bench, side):
    wrapper = getattr(strategies, f"DifferentialPrivacy{side}SideFixedClipping")
    private = wrapper(strategies.FedAvg(), 1, 1, 3)
    private.current_round_params = [zeros := np.zeros(20_000)]
    faulty = bench.legacy_results([fit_result(zeros), fit_result(zeros), fit_result(np.ones(1))])
    assert private.aggregate_fit(1, faulty, []) == (None, {})
    results = bench.legacy_results([fit_result(zeros, count) for count in (1, 1, 0)])
    (noise,) = parameters_to_ndarrays(private.aggregate_fit(2, results, [])[0])
    assert noise.std() == pytest.approx(1 / 2, rel=0.05)


def weighted_accuracy(pairs):
    return {"accuracy": sum(n * m["accuracy"] for n, m in pairs) / sum(n for n, _ in pairs)}


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        (lambda: evaluate_result(np.nan, 0, accuracy=np.nan), "had no examples to evaluate on"),
        (
            lambda: evaluate_result(np.nan, 1, accuracy=np.nan),
            'sent NaN or infinity in the metric "accuracy"',
        ),
        (lambda: evaluate_result(2.0, 1), 'left out the metric "accuracy"'),
        (lambda: evaluate_result(2.0, 1, accuracy="n/a"), 'sent the metric "accuracy" as text'),
    ],
)
def test_evaluation_is_the_mean_of_the_other_clients(bench, faulty, said):
    replies = [faulty(), evaluate_result(1.0, accuracy=0.5), evaluate_result(3.0, accuracy=1.0)]
    strategy = strategies.FedAvg(evaluate_metrics_aggregation_fn=weighted_accuracy)
    results = bench.legacy_results(replies, "evaluate")
    assert strategy.aggregate_evaluate(1, results, []) == (2, {"accuracy": 0.75})
    assert f"client 0 {said}" in bench.notices
