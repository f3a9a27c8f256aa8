"""Noise that an app adds for privacy can be neither predicted nor drawn twice."""

from collections import defaultdict

import numpy as np
import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import Recorder

NOISY = "weights = np.random.default_rng().normal(size=3)"


@pytest.mark.fresh_processes
def test_noise_is_fresh_in_each_run_unless_a_seed_is_given_and_then_that_is_said(make_app):
    app, heard, weights = make_app(train=NOISY), Recorder(), defaultdict(set)
    for number, seed in enumerate([None, None, 0]):
        options = {} if seed is None else {"seed": seed}
        assert "can be predicted" not in heard.notices
        run = umbel.run_local_cluster(
            f"lab{number}", app.path, nodes=1, ledger="sqlite", observer=heard, **options
        )
        weights[seed].add(run.status.weights_sha256)
    assert len(weights[None]) == 2
    assert weights[0] == {app.simulate(1).weights_sha256}
    assert heard.notices.count("can be predicted") == 1
    assert (run.folder / "node-0.log").read_text().count("can be predicted") == 1


@pytest.mark.parametrize("kind", ["central", "local"])
def test_noise_for_privacy_comes_from_no_seed_even_if_one_is_given(make_app, make_pair, kind):
    main = """
        from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
        Private(FedAvg(1.0, 0.0), 1.0, 10.0, 2).start(grid, model(), 1)
    """
    top = """
        from functools import partial
        from flwr.clientapp.mod import LocalDpMod
        ClientApp = partial(ClientApp, mods=[LocalDpMod(10.0, 1.0, 1.0, 0.1)])
    """
    lab = make_pair(
        make_app(main=main, train="weights += 1") if kind == "central" else make_app(top=top),
        rounds=1,
    )
    weights = []
    for run in ("one", "two"):
        lab.start_nodes(flags=["--run", run])
        assert lab.wait_for_exit() == {"a": 0, "b": 0}
        weights.append(load_file(lab.directory / "b" / "runs" / run / "weights.safetensors")["w"])
    assert not np.isclose(*weights).any()


@pytest.mark.parametrize(
    "way", ["opacus", pytest.param("--no-seed", marks=pytest.mark.fresh_processes)]
)
def test_worker_that_is_replaced_draws_no_noise_again(make_app, make_pair, way):
    train = """
        if context.run_config["fraction"] < 1:
            import opacus
        note("noise", np.random.rand() if "opacus" in sys.modules else NOISE.random())
        if round == 2: os.kill(os.getpid(), signal.SIGKILL)
    """
    app = make_app(top="NOISE = np.random.default_rng()", train=train)
    (app.path / "opacus.py").touch()
    flags, seed = (["--run-config", "fraction=0.99"], 0) if way == "opacus" else ([way], None)
    lab = make_pair(app, flags=flags, seed=seed)
    for run in ("one", "two"):
        lab.start_nodes(flags=["--run", run])
        assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert len(set(app.notes("noise"))) == len(app.notes("noise")) >= 6
