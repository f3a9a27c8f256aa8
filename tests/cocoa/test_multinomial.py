import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import softmax, wrightomega
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize, scale

from umbel.cocoa.config import CocoaConfig
from umbel.cocoa.loop import train
from umbel.cocoa.multinomial import best_alphas
from umbel.cocoa.problem import CocoaProblem

RAW, Y = load_wine(return_X_y=True)
X, REGULARIZATION = normalize(scale(RAW)), 0.01


def objective(weights):
    penalty = REGULARIZATION * np.sum(weights**2) / 2
    return log_loss(Y, softmax(X @ weights.T, axis=1)) + penalty


@pytest.mark.parametrize(
    ("kind", "devices", "config"),
    [
        (np.asarray, 1, {}),
        (np.asarray, 20, {}),
        (sparse.csr_array, 3, {"momentum": False, "passes": 2}),
        (np.asarray, 3, {"gamma": None, "solver": "gradient", "passes": 20}),
    ],
)
def test_every_method_reaches_scikit_learns_weights_and_the_gap_bounds_the_error(
    kind, devices, config
):
    reference = LogisticRegression(C=1 / (REGULARIZATION * len(Y)), fit_intercept=False, tol=1e-12)
    best = reference.fit(X, Y).coef_
    config = CocoaConfig(loss="logistic", regularization=REGULARIZATION, **config)
    states = list(train(CocoaProblem(kind(X), Y, config, 3), devices, 0, 1e-10, 10_000))
    assert states[-1].weights.reshape(3, -1) == pytest.approx(best, abs=2e-4)
    for state in states[:8]:
        assert state.objective == pytest.approx(objective(state.weights.reshape(3, -1)))
        assert state.objective - objective(best) <= state.gap


@given(st.integers(0, 10**6))
def test_step_is_exact_for_extreme_scores_and_curvatures(seed):
    rng = np.random.default_rng(seed)
    scores, old = rng.normal(size=(2, 5)) * 10 ** rng.uniform(-2, 3, (2, 1))
    old, curvature, label = softmax(old), 10 ** rng.uniform(-4, 8), np.eye(5)[0]

    def chances(shift):
        return wrightomega(scores + curvature * old - shift + np.log(curvature)) / curvature

    best = chances(brentq(lambda shift: chances(shift).sum() - 1, -1e9, 1e9, maxiter=500))
    best_alphas(scores, 0, label - old, curvature, new := np.empty(5), np.empty((2, 5)))
    assert label - new == pytest.approx(best, abs=1e-4)
