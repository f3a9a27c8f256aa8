import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.blas import one_blas_thread  # noqa: F401
from umbel.estimators import CoCoAClassifier, CoCoARegressor

RAW, SICK = load_breast_cancer(return_X_y=True)
X, Y = normalize(scale(RAW)), 2.0 * SICK - 1


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_scaling_is_undone_in_the_weights(kind):
    x = np.column_stack([RAW[:, :4], np.full(len(Y), 0.1), np.zeros(len(Y))])
    y = x[:, :4] @ [1, -2, 0.1, 0.01] + 7
    model = CoCoARegressor(regularization=1e-7, gap=1e-9, scale=True, fit_intercept=True)
    model.fit(kind(x), y)
    assert model.coef_[:4] == pytest.approx([1, -2, 0.1, 0.01], abs=0.03)
    assert model.predict(x) == pytest.approx(y, abs=0.05)


def test_ridges_intercept_is_scikit_learns():
    model = CoCoARegressor(gap=1e-14, fit_intercept=True).fit(X + 1, Y + 1000)
    assert model.predict(X) == pytest.approx(Ridge(0.01 * len(Y)).fit(X + 1, Y + 1000).predict(X))


def test_more_classes_get_scikit_learns_probabilities():
    x, y = load_iris(return_X_y=True)
    model = CoCoAClassifier(devices=2, gap=1e-10, fit_intercept=False).fit(x, y)
    reference = LogisticRegression(C=1 / 1.5, fit_intercept=False, tol=1e-10, max_iter=1000)
    assert model.predict_proba(x) == pytest.approx(reference.fit(x, y).predict_proba(x), abs=1e-3)


def test_default_gap_suits_small_labels():
    small, plain = (CoCoARegressor().fit(X, Y * factor).coef_ for factor in (1e-4, 1))
    assert small == pytest.approx(plain * 1e-4)


def test_estimator_warns_when_its_rounds_run_out():
    with pytest.warns(UserWarning, match="the gap is still .* after 2 rounds"):
        CoCoAClassifier(max_rounds=2).fit(RAW, SICK)


@parametrize_with_checks(
    [
        CoCoARegressor(devices=2),
        CoCoAClassifier(devices=3),
        CoCoAClassifier("hinge", fit_intercept=False),
    ]
)
def test_estimators_pass_scikit_learns_checks(estimator, check):
    check(estimator)
