"""The problems on which the planner's advice is judged.

Nothing in the planner or in CoCoA's momentum was tuned on `unseen_problems`. To keep that true,
replace them after any change that their results have prompted.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.signal import lfilter
from sklearn.datasets import (
    load_diabetes,
    load_iris,
    load_wine,
    make_friedman1,
    make_friedman2,
    make_hastie_10_2,
)
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, normalize, scale

from umbel.arrays import Floats
from umbel.cocoa.config import LOSS_NAMES, CocoaConfig
from umbel.cocoa.problem import CocoaProblem
from umbel.cocoa.scaling import prepare

REGULARIZATIONS = (1e-2, 1e-3, 1e-4)


def development_problems(data: Path) -> Iterator[CocoaProblem]:
    """Yield six data sets, each with three regularisations and the losses that suit it."""
    for (features, labels, losses), weight in itertools.product(_sets(data), REGULARIZATIONS):
        for loss in losses:
            yield CocoaProblem(features, labels, CocoaConfig(loss=loss, regularization=weight))


def unseen_problems(data: Path) -> Iterator[CocoaProblem]:
    """Yield raw readings as `--no-scale --no-intercept` takes them, and tables by the defaults."""
    rng = np.random.default_rng(2027)
    for readings, labels, loss, outputs in _readings(rng):
        yield CocoaProblem(readings, labels, CocoaConfig(loss=loss, regularization=0.01), outputs)
        yield _by_default(readings, labels, loss, outputs)
    images, kinds = np.load(data / "images.npy")[-1500:], np.load(data / "labels.npy")[-1500:]
    pooled = images.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(len(images), -1)
    yield _by_default(pooled, _signs(kinds == 6), "logistic")
    yield _by_default(pooled[:600], kinds[:600] % 4, "logistic", 4)
    points, sides = make_hastie_10_2(1000, random_state=1)
    yield _by_default(points**2, sides, "hinge")
    answers = OneHotEncoder().fit_transform(np.minimum(rng.zipf(1.6, (2000, 8)), 25))
    ages = rng.gamma(9, 4, (2000, 1))
    score = answers @ rng.standard_normal(answers.shape[1]) + ages[:, 0] / 12
    yield _by_default(ages, _signs(score + rng.logistic(size=2000) > 5), "logistic", 1, answers)
    yield _by_default(ages, scale(score + rng.normal(size=2000)), "ridge", 1, answers)


def _readings(rng: np.random.Generator) -> Iterator[tuple[Floats, Floats, str, int]]:
    """Yield data sets in their instruments' units, each with labels, a loss and its outputs."""

    def drift(rows: int, columns: int) -> Any:
        return scale(lfilter([1], [1, -0.97], rng.standard_normal((rows, columns)), axis=0))

    load, wear, air = drift(1500, 3).T  # a pump: rpm, A, degrees C, mm/s and kPa
    pump = np.column_stack([load, load + wear / 3, air + wear, wear, load - wear])
    pump = (pump + rng.normal(0, 0.3, pump.shape)) * [40, 1.5, 6, 0.8, 25] + [1450, 12, 55, 3, 300]
    yield pump, _signs(wear > 1.2), "logistic", 1
    yield pump, scale(wear + load / 2), "ridge", 1
    sun, front, wind = drift(1200, 3).T  # weather: degrees C, %, hPa, m/s and W/m2
    weather = np.column_stack([sun, front - sun, -front, np.exp(wind / 2), np.maximum(sun, 0)])
    weather = weather * [7, 12, 8, 3, 300] + [11, 65, 1013, 0, 0]
    yield weather, _signs(front - sun / 2 + rng.normal(0, 0.5, 1200) > 0.6), "hinge", 1
    poses = rng.integers(3, size=900)  # an accelerometer and a gyroscope, in ADC counts
    motion = 512 + rng.normal(0, 30, (3, 6))[poses] + rng.normal(0, 35, (900, 6))
    yield motion, poses.astype(float), "logistic", 3
    circuit, impedance = make_friedman2(800, noise=50, random_state=1)
    yield circuit, scale(impedance), "ridge", 1
    flowers, species = load_iris(return_X_y=True)
    yield flowers, species, "logistic", 3


def _by_default(
    numbers: Floats, labels: Floats, loss: str, outputs: int = 1, indicators: Any = None
) -> CocoaProblem:
    features, _ = prepare(numbers, scale=None, intercept=True, indicators=indicators)
    config = CocoaConfig(loss=loss, regularization=1 / len(labels))
    return CocoaProblem(features, labels, config, outputs)


def _signs(is_positive: Any) -> Floats:
    return np.where(is_positive, 1.0, -1.0)


def _sets(data: Path) -> Iterator[tuple[Any, Floats, Sequence[str]]]:
    images, kinds = np.load(data / "images.npy")[:2000], np.load(data / "labels.npy")[:2000]
    pooled = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(images), -1)
    yield normalize(pooled), np.where(kinds < 5, 1.0, -1.0), LOSS_NAMES
    wines, growers = load_wine(return_X_y=True)
    yield normalize(scale(wines)), np.where(growers == 1, 1.0, -1.0), LOSS_NAMES
    patients, progress = load_diabetes(return_X_y=True)
    yield scale(patients), scale(progress), ["ridge"]
    yield load_diabetes(scaled=False).data / 10, scale(progress), ["ridge"]  # badly conditioned
    inputs, outputs = make_friedman1(1500, noise=1, random_state=0)
    yield normalize(PolynomialFeatures().fit_transform(scale(inputs))), scale(outputs), ["ridge"]
    rng = np.random.default_rng(0)  # texts of 30 words, by Zipf's law
    words = np.minimum(rng.zipf(1.3, (3000, 30)), 2000) - 1
    rows = np.repeat(np.arange(3000), 30)
    texts = normalize(sparse.csr_array((np.ones(words.size), (rows, words.ravel()))).log1p())
    scores = texts @ rng.standard_normal(2000) + rng.normal(0, 0.3, 3000)
    yield texts, np.where(scores > np.median(scores), 1.0, -1.0), LOSS_NAMES
