import pytest
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

import umbel
from benchmarks.cluster.lab import Lab
from tests.apps import fleet_file
from umbel.estimators import CoCoAClassifier, CoCoARegressor


def optimum(loss):
    images, digits = load_digits(return_X_y=True)
    model = CoCoARegressor() if loss == "ridge" else CoCoAClassifier(loss)
    model.set_params(regularization=0.01, gap=1e-12, fit_intercept=False)
    model.fit(normalize(images), digits % 2 * 2 - 1)
    return model.objective_.item()


def measured(result):
    return [r.metrics["evaluate"] for r in result.rounds if "gap" in r.metrics.get("evaluate", {})]


@pytest.mark.parametrize("loss", ["ridge", "logistic", "hinge"])
def test_app_stops_at_the_gap_with_the_trainers_objective(loss):
    config = {"loss": loss, "regularization": 0.01, "gap": 1e-4, "rounds": 60}
    result = umbel.simulate(umbel.new("app", "cocoa"), 4, run_config=config)
    *earlier, last = measured(result)
    assert last["gap"] <= 1e-4 < earlier[-1]["gap"]
    assert 0 <= last["objective"] - optimum(loss) <= last["gap"]
    assert result.rounds[-1].clients == ()


def test_gap_stays_true_when_replies_are_lost():
    fleet = fleet_file('[[device]]\nname = "d"\ncount = 4\ncompute = "1ms"\ndropout = "20%"')
    config = {"loss": "hinge", "regularization": 0.01, "rounds": 40, "gap": 0, "adding": False}
    result = umbel.simulate(umbel.new("app", "cocoa"), fleet=fleet, run_config=config)
    assert sum(r.failed for r in result.rounds) > 10
    best = optimum("hinge")
    assert all(0 <= m["objective"] - best <= m["gap"] for m in measured(result))
    assert measured(result)[-1]["gap"] < 1e-4


def test_cluster_ends_with_the_simulators_weights(tmp_path):
    app = umbel.new(tmp_path / "app", "cocoa")
    simulated = umbel.simulate(app, 2, run_config="rounds=4")
    with Lab(
        tmp_path / "lab", ["--app", app, "--run-config", "rounds=4", "--seed", 0], "a", "b"
    ) as lab:
        lab.start_nodes()
        assert set(lab.wait_for_exit().values()) == {0}
    pulled = umbel.pull_weights(tmp_path / "lab" / "a", tmp_path / "weights.safetensors")
    assert pulled.weights_sha256 == simulated.weights_sha256
