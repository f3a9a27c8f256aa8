"""The losses, compiled. Each is a function of an example's score z = x.w and its label y.

A class label is -1 or 1. The dual variable `alpha` of an example is, at the optimum, minus the
loss's slope; for the two classifiers, alpha * y lies between 0 and 1.
"""

import math

from umbel.cocoa.config import LOSS_NAMES
from umbel.jit import vectorised

RIDGE, LOGISTIC, HINGE = range(3)
LOSSES = dict(zip(LOSS_NAMES, (RIDGE, LOGISTIC, HINGE), strict=True))
CURVATURE = {RIDGE: 1.0, LOGISTIC: 0.25, HINGE: 1.0}
"""An upper bound on each loss's second derivative."""

_NEWTON_STEPS = 100


@vectorised
def loss_of(loss: int, score: float, label: float) -> float:
    """Return one example's loss. The hinge is smoothed between the margins 0 and 1."""
    if loss == RIDGE:
        return (score - label) ** 2 / 2
    margin = score * label
    if loss == LOGISTIC:
        return max(-margin, 0.0) + math.log1p(math.exp(-abs(margin)))
    return 0.5 - margin if margin < 0 else max(1 - margin, 0.0) ** 2 / 2


@vectorised
def gap_of(loss: int, score: float, label: float, alpha: float) -> float:
    """Return one example's term of the duality gap: l(z) + l*(-alpha) + alpha z.

    The term is never negative. Summing these terms keeps the gap accurate to floating-point
    precision, whereas the primal and dual objectives would nearly cancel.
    """
    if loss == RIDGE:
        return (score - label + alpha) ** 2 / 2
    margin, share = score * label, alpha * label
    if loss == LOGISTIC:
        conjugate = _x_log_x(share) + _x_log_x(1 - share)
        return max(loss_of(loss, score, label) + conjugate + share * margin, 0.0)
    best = min(max(1 - margin, 0.0), 1.0)
    return (best - share) * (1 - margin - (best + share) / 2)


@vectorised
def best_alpha(loss: int, score: float, label: float, alpha: float, curvature: float) -> float:
    """Return the a that minimises l*(-a) + z (a - alpha) + curvature (a - alpha)^2 / 2.

    This solves eq. 4 along one coordinate. It is also a proximal step, so the result stays in the
    domain of the dual.
    """
    if loss == RIDGE:
        return alpha + (label - alpha - score) / (1 + curvature)
    margin, share = score * label, alpha * label
    if loss == HINGE:
        return label * min(max(share + (1 - margin - share) / (1 + curvature), 0.0), 1.0)
    return label * _logistic_share(margin - curvature * share, curvature)


@vectorised
def _logistic_share(offset: float, curvature: float) -> float:
    """Solve logit(s) + curvature s + offset = 0 for s in (0, 1), by Newton's method."""
    is_large = offset + curvature / 2 < 0
    if is_large:  # 1 - s solves an equation of the same kind
        offset = -offset - curvature
    # Below 0 the left side is convex in logit(s), so Newton's steps from above never overshoot.
    logit = min(-offset, 0.0)
    for _ in range(_NEWTON_STEPS):
        odds = math.exp(logit)
        share = odds / (1 + odds)
        step = (logit + curvature * share + offset) / (1 + curvature * share * (1 - share))
        logit -= step
        if step < 1e-6:
            share -= step * share * (1 - share)
            break
    return 1 - share if is_large else share


@vectorised
def _x_log_x(x: float) -> float:
    return x * math.log(x) if x > 0 else 0.0
