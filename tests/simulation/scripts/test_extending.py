"""A script's simulation is extended, stopped at a target, and written for TensorBoard."""

from pathlib import Path

import pytest

import umbel
from tests.scripts import run_script

SCRIPT = """
    rounds, scale = int(sys.argv[2]), %s
    history = simulate(lambda cid: Site(lambda: scale * np.random.rand()), rounds=rounds)
    note("end", history.losses_centralized)
"""


def test_more_rounds_in_its_arguments_give_the_history_of_a_longer_run(make_script):
    app = make_script(SCRIPT % 1)
    (expected,) = run_script(app, "--rounds", 4)
    run_script(app, "--rounds", 2, out="run")
    (result,) = run_script(app, "--rounds", 4, out="run", resume=True, tensorboard=True)
    assert result.weights_sha256 == expected.weights_sha256
    assert app.notes("end")[-1] == app.notes("end")[0]
    assert Path("run/tensorboard/events.out.tfevents.umbel").read_bytes().count(b"server/loss") >= 4


def test_schedule_is_refused_and_the_run_stays_complete(make_script):
    app = make_script(SCRIPT % "1 / int(sys.argv[2])")
    run_script(app, "--rounds", 2, out="run")
    files = [Path("run", name) for name in ("run.json", "events.jsonl", "weights.safetensors")]
    before = [path.read_bytes() for path in files]
    with pytest.raises(umbel.InputError, match="--rounds was 2 and is now 4, but round 2 then"):
        run_script(app, "--rounds", 4, out="run", resume=True)
    assert [path.read_bytes() for path in files] == before


def test_script_gets_its_history_at_the_target_and_ends_though_the_metric_never_comes(make_script):
    app = make_script(SCRIPT % 1)
    assert run_script(app, "--rounds", 4, target="loss>0")[0].reached.round == 1
    with pytest.raises(umbel.InputError, match='no number "f1"'):
        run_script(app, "--rounds", 4, target="f1>0")
    assert [len(losses) for losses in app.notes("end")] == [2, 5]
