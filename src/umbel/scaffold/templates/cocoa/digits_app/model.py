"""The losses, and stochastic dual coordinate ascent on one client's part of the problem."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import entr, expit

from .data import Floats, Partition


def losses(loss: str, scores: Floats, labels: Floats) -> Floats:
    """Each example's loss. The hinge is smoothed between the margins 0 and 1."""
    shortfall = 1 - scores * labels
    smooth = np.clip(shortfall, 0, 1)
    return {
        "ridge": np.square(scores - labels) / 2,
        "logistic": np.logaddexp(0, -scores * labels),
        "hinge": smooth * (shortfall - smooth / 2),
    }[loss]


def dual_values(loss: str, alpha: Floats, labels: Floats) -> Floats:
    """Each example's part of the dual objective."""
    values: Floats = alpha * labels - alpha**2 / 2
    if loss == "logistic":
        values = entr(alpha * labels) + entr(1 - alpha * labels)
    return values


def solve(
    loss: str, examples: Partition, alpha: Floats, weights: Floats, step_scale: float, passes: int
) -> Floats:
    """Return improved dual variables. A unit change in one moves the weights by `step_scale` x."""
    alpha, weights = alpha.copy(), weights.copy()
    for _ in range(passes):
        for row in np.random.permutation(len(alpha)):
            x, label = examples.features[row], examples.labels[row]
            new = _best_alpha(loss, x @ weights, label, alpha[row], step_scale * (x @ x))
            weights += step_scale * (new - alpha[row]) * x
            alpha[row] = new
    return alpha


def _best_alpha(loss: str, score: float, label: float, alpha: float, curvature: float) -> float:
    if loss == "logistic":
        offset = (score - curvature * alpha) * label
        logit = brentq(
            lambda t: t + curvature * expit(t) + offset, -offset - curvature - 1, -offset + 1
        )
        return float(label * expit(logit))
    free = alpha + (label - alpha - score) / (1 + curvature)
    return free if loss == "ridge" else label * min(max(free * label, 0), 1)
