import numpy as np
import pytest

import umbel
from umbel.planning.channels.fading import TransferTime
from umbel.planning.completion.percentile import percentile

CHANNELS = ("jensen", "retransmit", "blocks")


@pytest.mark.parametrize("channel", CHANNELS)
def test_percentile_holds_over_a_trillion_rounds(channel):
    plan = umbel.plan(channel=channel, regularization=1e-11, max_devices=8)
    assert plan.best.rounds > 1e12
    assert 1 <= plan.p95_seconds / plan.best.seconds < (20 if channel == "jensen" else 1.0001)


def test_jensens_percentile_is_that_of_the_true_times():
    plan = umbel.plan(channel="jensen", regularization=0.1)
    best, rng = plan.best, np.random.default_rng(0)
    fades = rng.exponential(10 / best.devices, (2, 20_000, best.rounds))
    up, down = (0.01 / np.log2(1 + fades)).sum(axis=2)
    runs = best.distribute_seconds + best.compute_seconds + best.devices * up + down
    assert np.mean(runs <= plan.p95_seconds) == pytest.approx(0.95, abs=0.005)


def test_percentile_of_a_single_round_is_one_of_its_times():
    transfer = TransferTime.of([1, 2, 3], [0.9, 0.07, 0.03])
    assert percentile([transfer], 1) == pytest.approx(2, rel=1e-3)
