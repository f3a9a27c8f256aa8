"""Runs whose clients keep so much state that it is on disk."""

from pathlib import Path

import pytest

from tests.apps import fleet_file
from tests.simulation.resumes import assert_resumes, crash, outcome, unbroken

# Odd clients keep little, and client 2 never changes what it keeps.
TRAIN = """
    first = np.random.rand(9 if client % 2 else 50_000)
    own = context.state["own"]["w"].numpy() if context.state else first
    context.state["own"] = model(own + (client != 2))
    weights = weights + own[-1]
"""
MAIN = """
    def evaluate(number, arrays):
        if number == 5:
            crash_once("server")

    FedAvg(config["fraction"], 0.0).start(grid, model(), 6, evaluate_fn=evaluate)
"""
LOSSY = '[[device]]\nname = "a"\ncount = 6\ncompute = "1ms"\nlatency = "9ms"\ndropout = "30%"'


def rows(folder="run"):
    return sorted(Path(folder).glob("checkpoints/rows/*"), key=lambda p: p.stat().st_mtime_ns)


@pytest.mark.parametrize("has_dropouts", [False, True])
def test_run_resumes_to_the_bit_and_keeps_only_the_states_that_it_needs(make_app, has_dropouts):
    app, fleet = make_app(train=TRAIN, main=MAIN), fleet_file(LOSSY) if has_dropouts else None
    notices = assert_resumes(app, 6, fleet=fleet, run_config="fraction=0.67")
    assert "computed again" not in notices
    assert 3 <= len(rows()) <= 5


def test_damaged_state_makes_the_run_fall_back_to_the_checkpoint_before(make_app):
    app = make_app(train=TRAIN, main=MAIN)
    expected = unbroken(app, 3)
    crash(app, 3)
    rows()[-2].write_bytes(b"{}")  # the newest is that of round 5, which was not committed
    assert outcome(app, app.simulate(3, out="run", resume=True)) == expected
    assert "the last checkpoint is damaged" in app.observer.notices


def test_run_without_checkpoints_gives_the_same_weights_and_leaves_no_state(make_app):
    app = make_app(train=TRAIN, main=MAIN)
    app.note("unbroken")
    result = app.simulate(3, checkpoints=False)
    assert result.weights_sha256 == app.simulate(3).weights_sha256
    assert not (result.folder / "checkpoints").exists()
