import math

import pytest

from umbel.cluster.state.records import LINK_DOWN, MeasuredLink
from umbel.cluster.telemetry.latency import LatencyTrend, LinkEstimator, mean_rtts

FIGURE_1 = {
    "N1": {"N2": 237, "N3": 256, "N4": 242},
    "N2": {"N1": 229, "N3": 43, "N4": 51},
    "N3": {"N1": 252, "N2": 40, "N4": 37},
    "N4": {"N1": 257, "N2": 64, "N3": 54},
}

ROWS = {
    a: {b: MeasuredLink(rtt_seconds=ms / 1000) for b, ms in row.items()}
    for a, row in FIGURE_1.items()
}


def gauge_of(*samples):
    gauge = LinkEstimator()
    for seconds in samples:
        gauge.answered(seconds)
    return gauge


def test_means_are_those_of_the_papers_figure_1():
    means = mean_rtts(ROWS, list(ROWS))
    assert [round(1000 * mean) for mean in means.values()] == [245, 108, 110, 125]


def test_dead_node_is_never_fast_and_makes_no_other_slow():
    rows = {name: row | {"N4": LINK_DOWN} for name, row in ROWS.items() if name != "N4"}
    means = mean_rtts(rows, list(ROWS))
    assert (means["N2"], means["N4"]) == (pytest.approx(0.136), math.inf)


def test_link_has_no_figure_until_it_has_been_probed_a_few_times():
    assert gauge_of(0.1, None, None, 0.1).link is None


def test_retransmission_does_not_make_a_link_slow():
    assert gauge_of(0.25, 0.25, 0.9, 0.25).link == MeasuredLink(rtt_seconds=0.25)


def test_link_that_comes_back_is_measured_afresh():
    gauge = gauge_of(0.1, 0.1, 0.1)
    gauge.lost()
    assert gauge.link.loss == 0.25
    gauge.cut()
    assert gauge.link == LINK_DOWN
    for _ in range(3):
        gauge.answered(0.3)
    assert gauge.link == MeasuredLink(rtt_seconds=0.3)


def test_aggregator_is_slow_only_if_it_has_stayed_so():
    trend, seen = LatencyTrend("a", span_seconds=3), []
    for now, (a, b) in enumerate(
        [(9, 1), (9, 1), (9, 1), (9, 5), (2, 1), (9, 1), (9, 1), (9, 1), (9, 1)]
    ):
        trend.add(now, {"a": a, "b": b})
        seen.append((trend.steady_mean("a"), trend.steady_mean("b")))
    assert seen == [(0, 0)] * 3 + [(9, 5), (2, 5), (2, 5), (2, 5), (2, 1), (9, 1)]
