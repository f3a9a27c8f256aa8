import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize, scale

from umbel.cocoa.config import LOSS_NAMES, CocoaConfig
from umbel.cocoa.loop import train
from umbel.cocoa.problem import CocoaProblem

RAW, SICK = load_breast_cancer(return_X_y=True)
X, Y = normalize(scale(RAW)), 2.0 * SICK - 1


def objective(loss, weights, x, y, regularization):
    z = x @ weights
    losses = {
        "ridge": (z - y) ** 2 / 2,
        "logistic": np.logaddexp(0, -y * z),
        "hinge": np.where(y * z < 0, 0.5 - y * z, np.maximum(1 - y * z, 0) ** 2 / 2),
    }
    return losses[loss].mean() + regularization * weights @ weights / 2


def optimum(loss, x, y, regularization):
    """By scikit-learn, or by SciPy for the loss that it lacks."""
    if loss == "ridge":
        weights = Ridge(regularization * len(y), fit_intercept=False).fit(x, y).coef_
    elif loss == "logistic":
        model = LogisticRegression(
            C=1 / (regularization * len(y)),
            fit_intercept=False,
            solver="newton-cholesky",
            tol=1e-13,
        )
        weights = model.fit(x, y).coef_[0]
    else:
        weights = minimize(
            lambda w: objective(loss, w, x, y, regularization),
            np.zeros(x.shape[1]),
            jac=lambda w: regularization * w - (y * np.clip(1 - y * (x @ w), 0, 1)) @ x / len(y),
            tol=1e-13,
        ).x
    return objective(loss, weights, x, y, regularization)


def last_state(x, y, devices, gap=1e-9, threads=None, **config):
    *_, state = train(CocoaProblem(x, y, CocoaConfig(**config)), devices, 0, gap, 100_000, threads)
    assert state.gap <= gap
    return state


@pytest.mark.parametrize("loss", LOSS_NAMES)
def test_objective_matches_the_reference_for_every_count(loss):
    best = optimum(loss, X, Y, 0.02)
    for devices in [*range(1, 17), 100, len(Y)]:
        state = last_state(X, Y, devices, loss=loss, regularization=0.02)
        assert objective(loss, state.weights, X, Y, 0.02) == pytest.approx(best, abs=1e-8, rel=0)


@pytest.mark.parametrize("loss", LOSS_NAMES)
@pytest.mark.parametrize(
    "config",
    [
        {"gamma": None},
        {"gamma": 0.5, "passes": 3},
        {"solver": "gradient", "passes": 20},
        {"momentum": True},
    ],
    ids=str,
)
def test_every_method_reaches_the_same_optimum(loss, config):
    state = last_state(sparse.csr_array(X), Y, 4, loss=loss, regularization=0.02, **config)
    assert state.objective == pytest.approx(optimum(loss, X, Y, 0.02), abs=1e-8, rel=0)


@given(
    seed=st.integers(0, 10**6),
    loss=st.sampled_from(LOSS_NAMES),
    devices=st.integers(1, 12),
    gamma=st.sampled_from([None, 0.7, 1.0]),
    solver=st.sampled_from(["sdca", "gradient"]),
    momentum=st.booleans(),
    kind=st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_gap_bounds_the_true_error_in_every_round(seed, loss, devices, kind, **config):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, rng.lognormal(), (24, 5)) * (rng.random((24, 5)) < 0.6)
    y = rng.normal(0, 3, 24) if loss == "ridge" else rng.permutation([-1.0, 1.0] * 12)
    regularization = 10 ** rng.uniform(-3, 0)
    best = optimum(loss, x, y, regularization)
    problem = CocoaProblem(
        kind(x), y, CocoaConfig(loss=loss, regularization=regularization, **config)
    )
    for state in train(problem, devices, seed, 0, 40):
        true = objective(loss, state.weights, x, y, regularization)
        assert state.objective == pytest.approx(true)
        assert true - best <= state.gap + 1e-11


def test_adding_takes_fewer_rounds_than_averaging():
    config = {"loss": "hinge", "regularization": 0.01, "momentum": False}
    adding, averaging = (last_state(X, Y, 16, 1e-3, gamma=g, **config) for g in (1, None))
    assert 2 * adding.rounds < averaging.rounds


def test_raw_readings_are_solved_as_they_are_thanks_to_momentum():
    state = last_state(RAW, Y, 2, 1e-8, loss="logistic", regularization=0.1)
    assert state.objective == pytest.approx(optimum("logistic", RAW, Y, 0.1), abs=1e-8, rel=0)
    plain = CocoaProblem(RAW, Y, CocoaConfig(loss="logistic", regularization=0.1, momentum=False))
    assert min(s.gap for s in train(plain, 2, 0, 0, state.rounds)) > 1e-3


def test_rounds_on_raw_readings_hardly_depend_on_the_partition():
    rng = np.random.default_rng(0)
    is_taken = rng.random(2500) < 0.3
    readings = rng.normal([21, 25, 0, 500], [1, 4, 150, 120], (2500, 4))
    readings = np.maximum(readings + np.outer(is_taken, [1, 1, 450, 300]), 0)
    config = CocoaConfig(loss="logistic", regularization=0.01)
    problem = CocoaProblem(readings, 2.0 * is_taken - 1, config)
    rounds = [len(list(train(problem, 1, seed, 1e-4, 1000))) for seed in range(6)]
    assert max(rounds) < 1.1 * min(rounds) < 200


def test_threads_never_change_the_weights():
    x, y = make_classification(4000, 200, random_state=0)
    one, four = (
        last_state(normalize(x), 2.0 * y - 1, 11, 1e-4, threads, loss="ridge", regularization=0.01)
        for threads in (1, 4)
    )
    assert np.array_equal(one.weights, four.weights)
