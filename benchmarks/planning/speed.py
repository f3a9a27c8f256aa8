"""How long a plan takes, and CoCoA against scikit-learn on Fashion-MNIST."""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

import umbel
from benchmarks.suites import Table
from umbel.estimators import CoCoAClassifier, CoCoARegressor

REGULARIZATION = 1e-4
ACCURACY = 1e-6
_GIVE_UP_RATIO = 2.0  # a solver this much slower than the best so far is not tuned any further
_SOLVERS = {
    "ridge": ["cholesky", "sparse_cg", "lsqr", "sag"],
    "logistic": [
        "newton-cholesky",
        "lbfgs",
        "newton-cg",
        "liblinear",
        "liblinear, dual",
        "sag",
        "saga",
    ],
}


def plan_speed(_data: Path, repeats: int) -> Table:
    """The whole of `umbel.plan`, with its percentile, once its libraries are imported."""
    yield ["Channel", "Counts", "Time, ms"]
    for channel, counts in (("jensen", 10_000), ("retransmit", 10_000), ("blocks", 100)):
        umbel.plan(channel=channel, max_devices=1)
        run = partial(umbel.plan, channel=channel, max_devices=counts)
        yield [
            channel,
            f"{counts:,}",
            f"{_median_seconds(run, repeats, time.perf_counter) * 1000:,.0f}",
        ]


def cocoa_speed(data: Path, repeats: int) -> Table:
    """Each solver gets the loosest tolerance at which it comes within ACCURACY of the optimum."""
    with threadpool_limits(1):
        yield from _cocoa_rows(data, repeats)


def _cocoa_rows(data: Path, repeats: int) -> Table:
    pixels = np.load(data / "images.npy").reshape(60_000, -1) / 255
    labels = np.where(np.load(data / "labels.npy") < 5, 1.0, -1.0)
    CoCoARegressor().fit(pixels[:10], labels[:10])  # loads the compiled kernels
    yield [
        "Rows",
        "Loss",
        "scikit-learn's fastest",
        "CoCoA, 1 device",
        "Speed-up",
        "2 devices",
        "8 devices",
    ]
    for (name, features), loss in itertools.product(
        {"of length 1": normalize(pixels), "pixels / 255": pixels}.items(), _SOLVERS
    ):
        exact = _reference(loss, _SOLVERS[loss][0], 1e-12, len(labels)).fit(features, labels)
        optimum = _objective(loss, exact, features, labels)
        seconds, solver = _fastest(loss, features, labels, optimum, repeats)
        kind = CoCoARegressor if loss == "ridge" else CoCoAClassifier
        ours = []
        for devices in (1, 2, 8):
            model = kind(
                regularization=REGULARIZATION,
                gap=ACCURACY,
                devices=devices,
                fit_intercept=False,
                n_jobs=1,
            )
            taken = _median_seconds(partial(model.fit, features, labels), repeats)
            if _objective(loss, model, features, labels) > optimum + ACCURACY:
                raise AssertionError(f"CoCoA on {devices} devices missed the optimum")
            ours.append((taken, f"{taken:.2f} s, {np.max(model.rounds_)} rounds"))
        one, *more = (text for _, text in ours)
        yield [name, loss, f"{seconds:.2f} s, {solver}", one, f"{seconds / ours[0][0]:.1f}x", *more]


def _fastest(
    loss: str, features: Any, labels: Any, optimum: float, repeats: int
) -> tuple[float, str]:
    best = math.inf, ""
    for solver in _SOLVERS[loss]:
        for tolerance in 10.0 ** -np.arange(0, 9, 0.5):
            model = _reference(loss, solver, tolerance, len(labels))
            fit = partial(model.fit, features, labels)
            if _median_seconds(fit, 1) > _GIVE_UP_RATIO * best[0]:
                break
            if _objective(loss, model, features, labels) <= optimum + ACCURACY:
                best = min(best, (_median_seconds(fit, repeats), solver))
                break
    return best


def _reference(loss: str, solver: str, tolerance: float, examples: int) -> Any:
    shared = {"fit_intercept": False, "tol": tolerance, "max_iter": 10_000, "random_state": 0}
    if loss == "ridge":
        return Ridge(REGULARIZATION * examples, solver=solver, copy_X=False, **shared)
    name, _, dual = solver.partition(", ")
    return LogisticRegression(
        C=1 / (REGULARIZATION * examples), solver=name, dual=bool(dual), **shared
    )


def _objective(loss: str, model: Any, features: Any, labels: Any) -> float:
    weights = model.coef_.ravel()
    scores = features @ weights
    losses = (scores - labels) ** 2 / 2 if loss == "ridge" else np.logaddexp(0, -labels * scores)
    return float(losses.mean() + REGULARIZATION * weights @ weights / 2)


def _median_seconds(
    run: Callable[[], object], repeats: int, clock: Callable[[], float] = time.process_time
) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        with warnings.catch_warnings(action="ignore"):
            run()
        times.append(clock() - began)
    return statistics.median(times)
