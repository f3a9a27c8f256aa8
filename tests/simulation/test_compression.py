"""Whole simulations with --compress. The codec's own tests are in tests/flower/codec."""

import json
from operator import attrgetter

import numpy as np
import pytest

import umbel
from tests import compressed
from tests.apps import events, fleet_file, run_umbel
from tests.servers import app_with
from tests.simulation.resumes import crash, unbroken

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


def test_workers_still_add_up_the_replies(make_app):
    main = """
        from umbel.flower.codec.fold import Fold
        from umbel.simulation.pool.worker import manager
        manager.MIN_CORES_FOR_SUMS = 1
        folds, make = [], Fold.__init__
        Fold.__init__ = lambda fold, *args: folds.append(fold) or make(fold, *args)
        FedAvg(fraction_evaluate=0).start(grid, model(first()), 1)
        note("added", [len(fold.terms) for fold in folds])
    """
    (app := make_app(**compressed.parts(main=main))).simulate(3, compress="4bit")
    assert app.notes("added") == [[3]]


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


_TRAFFIC = attrgetter("download_bytes", "upload_bytes", "simulated_seconds")
FLAKY = """device = [
    {name = "quick", count = 3, compute = 1, uplink = "9kB/s", dropout = "20%"},
    {name = "slow", count = 2, compute = 1.5, uplink = "20kB/s"},
]"""
# Each fault leaves a trace in the residual, unless that is put right.
FAULTY = """
    if client == 6 and not context.state:
        context.state["failed"] = ConfigRecord()
        weights[0, 0] = np.nan
    if client == 7 and not context.state:
        context.state["failed"] = ConfigRecord()
        weights[0] *= 1e8
"""
CRASHING = """
    strategy = FedAvg(fraction_evaluate=0)
    trip = lambda round, _: crash_once("crash") if round == 5 else None
    strategy.start(grid, model(first()), 7, evaluate_fn=trip)
"""


@pytest.mark.parametrize("buffer", [None, 4])
def test_residuals_are_resumed_through_dropouts_and_screened_updates(make_app, buffer):
    app = make_app(**compressed.parts(train=FAULTY, main=CRASHING))
    options = {"fleet": fleet_file(FLAKY), "compress": "top20%", "buffer": buffer}
    weights_sha256, rounds, *_ = unbroken(app, 10, **options)
    crash(app, 10, **options)
    resumed = app.simulate(10, out="run", resume=True, **options)
    assert resumed.weights_sha256 == weights_sha256
    assert "again" not in app.observer.notices
    assert list(map(_TRAFFIC, resumed.rounds)) == list(map(_TRAFFIC, rounds))
    reasons = "\n".join(event["reason"] for event in events("run", "failure"))
    assert "dropped out" in reasons
    assert reasons.count("sent NaN") == reasons.count("sent an update with the norm") == 1
    with pytest.raises(umbel.InputError, match='--compress was "top20%" and is now "4bit"'):
        app.simulate(10, out="run", resume=True, **options | {"compress": "4bit"})


OWN_LOOP = """
    weights = first()
    for round in 1, 2:
        config = ConfigRecord({"server-round": round})
        content = RecordDict({"arrays": model(weights), "config": config})
        replies = grid.send_and_receive([Message(content, n, "train") for n in grid.get_node_ids()])
        weights = np.mean([reply.content["arrays"]["w"].numpy() for reply in replies], 0)
"""
REBUILDING_GRID = """
    class Rebuilding:
        get_node_ids = grid.get_node_ids

        def send_and_receive(self, messages, timeout):
            copied = lambda message: RecordDict(dict(message.content))
            sent = [Message(copied(m), m.metadata.dst_node_id, "train") for m in messages]
            replies = grid.send_and_receive(sent)
            return [Message(copied(r), reply_to=m) for m, r in zip(sent, replies)]

    FedAvg(fraction_evaluate=0).start(Rebuilding(), model(first()), 2)
"""


@pytest.mark.parametrize("main", [OWN_LOOP, REBUILDING_GRID], ids=["own loop", "wrapped Grid"])
def test_sizes_hold_however_the_server_sends(make_app, main):
    result = make_app(**compressed.parts(main=main)).simulate(
        fleet=fleet_file(SLOW_LINK), compress="8bit"
    )
    assert [r.simulated_seconds for r in result.rounds] == pytest.approx([6.2, 6.2], abs=0.1)
    assert [r.upload_bytes for r in result.rounds] == pytest.approx([3 * 4120] * 2, abs=200)


def test_selection_expects_a_new_client_to_take_the_compressed_time(make_app):
    app = make_app(**compressed.parts())
    score = 'from kit import *\ndef noted(c): return note("guess", c.predicted_seconds) or 1'
    (app.path / "scores.py").write_text(score)
    app.simulate(
        fleet=fleet_file(SLOW_LINK), compress="4bit", select="utility", score="scores:noted"
    )
    guessed, *_, measured = app.notes("guess")
    assert guessed == pytest.approx(measured, rel=0.05)


def test_local_noise_is_added_before_the_update_is_compressed(make_app):
    parts = compressed.parts()
    mod = "from flwr.clientapp.mod import LocalDpMod\nmod = LocalDpMod(1e-3, 1, 1, 0.1)\n"
    parts["client"] = mod + parts["client"].replace("@app.train()", "@app.train(mods=[mod])")
    result = make_app(**parts).simulate(2, run_config={"rounds": 1}, compress="8bit")
    noise = result.weights()["w"] - np.random.default_rng(2).normal(size=compressed.SHAPE)
    assert noise.std() == pytest.approx((np.log(12.5)) ** 0.5, rel=0.05)  # of a mean of two
    assert result.rounds[0].upload_bytes < 2 * 4400


def test_secure_aggregation_is_refused_before_any_client_trains(make_app):
    with pytest.raises(umbel.InputError, match=r"secure aggregation.*--compress cannot apply"):
        (app := app_with(make_app, "secagg")).simulate(4, compress="8bit")
    assert app.notes("trained") == []


def test_model_that_is_too_small_gets_a_warning_and_the_same_weights(make_app):
    result = (app := make_app()).simulate(3, compress="4bit")
    assert "--compress has no effect" in app.observer.notices
    assert result.weights()["w"].tolist() == [2, 2, 2]
