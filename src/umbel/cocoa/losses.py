"""The losses, compiled. Each is a function of an example's score z = x.w and its label y.

A class label is -1 or 1. The dual variable `alpha` of an example is, at the optimum, minus the
loss's slope; for the two classifiers, alpha * y lies between 0 and 1.
"""

import math

from umbel.cocoa.method import LOSS_NAMES
from umbel.compiling import vectorised

RIDGE, LOGISTIC, HINGE = range(3)
LOSSES = dict(zip(LOSS_NAMES, (RIDGE, LOGISTIC, HINGE), strict=True))
CURVATURE = {RIDGE: 1.0, LOGISTIC: 0.25, HINGE: 1.0}
"""The most that each loss's second derivative can be."""

_NEWTON_STEPS = 100


@vectorised
def loss_of(loss: int, score: float, label: float) -> float:
    """One example's loss. The hinge is smoothed between the margins 0 and 1."""
    if loss == RIDGE:
        return (score - label) ** 2 / 2
    margin = score * label
    if loss == LOGISTIC:
        return max(-margin, 0.0) + math.log1p(math.exp(-abs(margin)))
    return 0.5 - margin if margin < 0 else max(1 - margin, 0.0) ** 2 / 2


@vectorised
def gap_of(loss: int, score: float, label: float, alpha: float) -> float:
    """One example's part of the duality gap: l(z) + l*(-alpha) + alpha z.

    It is never negative. Summing these, and not two whole objectives that nearly cancel, keeps the
    gap exact down to where floats end.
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
def best_alpha(loss: int, score: float, label: float, alpha: float, stiffness: float) -> float:
    """The a that minimises l*(-a) + z (a - alpha) + stiffness (a - alpha)^2 / 2.

    That is eq. 4 along one coordinate, and also a proximal step, which stays in the dual's domain.
    """
    if loss == RIDGE:
        return alpha + (label - alpha - score) / (1 + stiffness)
    margin, share = score * label, alpha * label
    if loss == HINGE:
        return label * min(max(share + (1 - margin - share) / (1 + stiffness), 0.0), 1.0)
    return label * _logistic_share(margin - stiffness * share, stiffness)


@vectorised
def _logistic_share(offset: float, stiffness: float) -> float:
    """The s in (0, 1) with logit(s) + stiffness s + offset = 0."""
    is_large = offset + stiffness / 2 < 0
    if is_large:  # 1 - s solves an equation of the same kind
        offset = -offset - stiffness
    # Below 0 the left side is convex in logit(s), so Newton's steps from above never overshoot.
    logit = min(-offset, 0.0)
    for _ in range(_NEWTON_STEPS):
        odds = math.exp(logit)
        share = odds / (1 + odds)
        step = (logit + stiffness * share + offset) / (1 + stiffness * share * (1 - share))
        logit -= step
        if step < 1e-6:
            share -= step * share * (1 - share)
            break
    return 1 - share if is_large else share


@vectorised
def _x_log_x(x: float) -> float:
    return x * math.log(x) if x > 0 else 0.0
