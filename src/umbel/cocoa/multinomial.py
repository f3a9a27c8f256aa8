"""The logistic loss for more than two classes, and the local solvers for it, compiled by Numba.

An example has a score z and a dual variable for each class. Its loss is -log softmax(z)[label],
and its dual variables are onehot(label) - p, where the probabilities p end at softmax(z).
"""

import math

import numpy as np

from umbel.arrays import Floats
from umbel.cocoa.solvers import (
    Columns,
    Indices,
    SolverArrays,
    Subproblem,
    add_row,
    row_dots,
    shuffle,
    shuffle_state,
)
from umbel.jit import vectorised

_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-3  # the error that is left is about the square of the last step


@vectorised
def train_devices_multinomial(
    examples: SolverArrays,
    columns: Columns,
    subproblem: Subproblem,
    rows: Indices,
    bounds: Indices,
    weights: Floats,
    update: Floats,
) -> tuple[float, float]:
    """Do what `solvers.train_devices` does, for the weights of several classes."""
    update[:] = 0
    classes = len(examples.alpha) // len(examples.labels)
    alpha, by_class = examples.alpha.reshape(-1, classes), weights.reshape(classes, -1)
    losses = gaps = 0.0
    for device in range(len(bounds) - 1):
        shard = rows[bounds[device] : bounds[device + 1]]
        own_alpha, change = alpha[shard], np.zeros_like(by_class)
        scores = np.empty_like(own_alpha)
        _solve(examples, columns, subproblem, shard, own_alpha, by_class, scores, change)
        for place, row in enumerate(shard):
            label, log_chances = int(examples.labels[row]), scores[place]
            _log_softmax(log_chances)
            losses -= log_chances[label]
            gaps += _gap_of(log_chances, label, alpha[row])
            for k in range(classes):
                alpha[row, k] += subproblem.gamma * (own_alpha[place, k] - alpha[row, k])
        for index, value in enumerate(change.reshape(-1)):
            update[index] += subproblem.gamma * value
    return losses, gaps


@vectorised
def _solve(
    examples: SolverArrays,
    columns: Columns,
    subproblem: Subproblem,
    shard: Indices,
    alpha: Floats,
    weights: Floats,
    scores: Floats,
    change: Floats,
) -> None:
    """Run one device's passes. SDCA sees each step at once, and "gradient" after the pass."""
    values, starts, labels, squared_norms, _ = examples
    order, state = np.arange(len(shard)), shuffle_state(subproblem.seed, shard)
    local_scores, new = np.empty(len(weights)), np.empty(len(weights))
    scratch = np.empty((2, len(weights)))
    for _ in range(subproblem.passes):
        state = shuffle(order, state)
        seen = change if subproblem.is_sdca else change.copy()
        for place in order:
            row = shard[place]
            start, stop = starts[row], starts[row + 1]
            for k in range(len(weights)):
                scores[place, k], moved = row_dots(
                    values, columns, start, stop, weights[k], seen[k]
                )
                local_scores[k] = scores[place, k] + subproblem.step_scale * moved
            curvature = subproblem.step_scale * squared_norms[row]
            best_alphas(local_scores, int(labels[row]), alpha[place], curvature, new, scratch)
            for k in range(len(weights)):
                add_row(values, columns, start, stop, new[k] - alpha[place, k], change[k])
                alpha[place, k] = new[k]


@vectorised
def best_alphas(
    scores: Floats, label: int, alpha: Floats, curvature: float, new: Floats, scratch: Floats
) -> None:
    """Write to `new` what `losses.best_alpha` returns, for all of an example's classes at once.

    The best p has log p + curvature (p - old p) = z - c, where the constant c makes p sum to 1.
    Newton's method solves that for log p. `scores` and the two rows of `scratch` are overwritten.
    """
    _log_softmax(scores)
    logs, residuals, chances = scratch[0], scratch[1], new
    for k in range(len(logs)):
        logs[k], chances[k] = scores[k], math.exp(scores[k])
    for _ in range(_NEWTON_STEPS):
        excess, slope = -1.0, 0.0
        for k in range(len(logs)):
            residuals[k] = logs[k] - scores[k] + curvature * (chances[k] - (k == label) + alpha[k])
            sensitivity = chances[k] / (1 + curvature * chances[k])
            excess += chances[k] - sensitivity * residuals[k]
            slope += sensitivity
        largest_step = 0.0
        for k in range(len(logs)):
            step = (residuals[k] + excess / slope) / (1 + curvature * chances[k])
            logs[k] = min(logs[k] - step, 0.0)
            chances[k] = math.exp(logs[k])
            largest_step = max(largest_step, abs(step))
        if largest_step < _NEWTON_TOLERANCE:
            break
    total = chances.sum()  # dividing by it keeps the result in the domain of the dual
    for k in range(len(logs)):
        new[k] = (k == label) - chances[k] / total


@vectorised
def _gap_of(log_chances: Floats, label: int, alpha: Floats) -> float:
    """Return one example's term of the duality gap: the divergence of p from softmax(z)."""
    gap = 0.0
    for k in range(len(alpha)):
        chance = (k == label) - alpha[k]
        if chance > 0:
            gap += chance * (math.log(chance) - log_chances[k])
    return max(gap, 0.0)


@vectorised
def _log_softmax(scores: Floats) -> None:
    """Turn scores into the logarithms of probabilities, in place."""
    highest, total = scores.max(), 0.0
    for score in scores:
        total += math.exp(score - highest)
    log_total = math.log(total)
    for k in range(len(scores)):
        scores[k] = scores[k] - highest - log_total
