"""A faulty metric is left out of the mean, and its client's update is kept."""

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg

from tests.rounds.bench import filled


def own_mean(contents, _key):
    rows = [content["metrics"]["recall"] for content in contents]
    return MetricRecord({"recall": np.mean(rows, axis=0).tolist()})


@pytest.mark.parametrize("mean", [None, own_mean], ids=["Flower's", "the app's"])
@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        ({"recall": [9.0]}, 'sent the metric "recall" as a list of 1 in place of a list of 2'),
        ({"recall": 9.0}, 'sent the metric "recall" as a number in place of a list of 2'),
        ({}, 'left out the metric "recall"'),
        ({"recall": [np.nan, np.inf]}, 'sent NaN or infinity in the metric "recall"'),
    ],
)
def test_faulty_metric_costs_the_metric_and_not_the_update(bench, mean, faulty, said):
    replies = [filled(6, **faulty), filled(0, recall=[1.0, 2.0]), filled(0, recall=[3.0, 4.0])]
    result = bench.start(FedAvg(train_metrics_aggr_fn=mean), replies)
    np.testing.assert_allclose(result.arrays["w"].numpy(), 2)
    assert dict(result.train_metrics_clientapp[1]) == {"recall": [2, 3]}
    assert (bench.dropped, bench.notices) == ([], f"client 0 {said}")


def test_nan_costs_only_its_own_entry_of_the_metrics(bench):
    replies = [
        filled(0, 1, loss=4.0, recall=[np.nan, 4.0]),
        filled(0, 3, loss=8.0, recall=[1.0, 8.0], extra=5),
    ]
    metrics = bench.start(FedAvg(), replies).train_metrics_clientapp[1]
    assert dict(metrics) == {"loss": 7, "recall": [1, 7], "extra": 5}


def test_apps_function_gets_metrics_of_any_length_if_it_can_use_them(bench):
    def count(contents, _key):
        return MetricRecord({"scores": sum(len(c["metrics"]["scores"]) for c in contents)})

    replies = [filled(0, scores=[1.0] * length) for length in (1, 1, 5)]
    result = bench.start(strategy := FedAvg(train_metrics_aggr_fn=count), replies)
    assert (result.train_metrics_clientapp[1]["scores"], bench.notices) == (7, "")
    assert strategy.train_metrics_aggr_fn is count
