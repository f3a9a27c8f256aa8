"""Whole simulations with --compress. The codec's own tests are in tests/flower/codec."""

import json

import numpy as np
import pytest

from tests import compressed
from tests.apps import fleet_file, run_umbel

SLOW_LINK = '[[device]]\nname = "pi"\ncount = 3\ncompute = 0\nuplink = "1kB/s"\ndownlink = "2kB/s"'


def error_of(result):
    (weights,) = result.weights().values()
    return float(np.square(weights - compressed.target()).mean())


def test_real_sizes_set_the_bytes_and_the_time_and_evaluation_is_exact(make_app):
    app, fleet = make_app(**compressed.parts()), fleet_file(SLOW_LINK)
    plain, small = (app.simulate(fleet=fleet, compress=name) for name in (None, "4bit"))
    assert error_of(small) == pytest.approx(error_of(plain), rel=0.02)
    assert small.rounds[-1].metrics["evaluate"]["loss"] == pytest.approx(error_of(small), rel=1e-6)
    for finished in small.rounds:
        down, up = finished.download_bytes / 3, finished.upload_bytes / 3
        assert (down, up) == pytest.approx((4000 + 16_000, 2000), abs=400)
        assert finished.simulated_seconds == pytest.approx(down / 2000 + up / 1000)


def test_both_apis_agree_and_debug_gives_the_workers_weights(make_app):
    options = {"run_config": {"rounds": 4}, "compress": "top10%"}
    app, legacy = (make_app(**compressed.parts(is_legacy=flag)) for flag in (False, True))
    first = app.simulate(3, workers=2, **options)
    assert first.rounds[-1].metrics["evaluate"]["records"] == 0  # the app sees no residual
    other = legacy.simulate(3, workers=1, **options)
    assert error_of(other) == pytest.approx(error_of(first), rel=1e-3)  # Flower sums otherwise
    assert other.rounds[-1].upload_bytes < 3 * 1200
    flags = ["--clients=3", "--run-config=rounds=4", "--compress=top10%", "--debug", "--json"]
    debugged = json.loads(run_umbel("simulate", app.path, *flags).stdout)
    assert debugged["weights_sha256"] == first.weights_sha256
