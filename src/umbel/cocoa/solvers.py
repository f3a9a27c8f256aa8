"""The local solvers that devices run in a round, compiled by Numba.

The examples come as the three arrays of a CSR matrix. A dense matrix has None for `columns`, and
Numba compiles each function once for the dense and once for the sparse case.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.cocoa.losses import best_alpha, gap_of, loss_of
from umbel.jit import vectorised

Indices = NDArray[np.intp]
Columns = NDArray[Any] | None


class SolverArrays(NamedTuple):
    """The examples and their dual variables. Row i is `values[starts[i] : starts[i + 1]]`.

    The column indices are a separate argument, so that Numba can drop the branch for None.
    """

    values: Floats
    starts: Indices
    labels: Floats
    squared_norms: Floats
    """Per row: its squared norm for SDCA, or that of its device's matrix for "gradient"."""
    alpha: Floats
    """A value for each row, or for each class of each row if the loss is multinomial."""


class Subproblem(NamedTuple):
    """The parameters of the local subproblem (eq. 4), and the solver to use on it."""

    loss: int
    is_sdca: bool
    passes: int
    gamma: float
    step_scale: float
    """How far a unit change of alpha moves a device's copy of w: sigma' / (lambda N)."""
    seed: int


@vectorised
def train_devices(
    examples: SolverArrays,
    columns: Columns,
    subproblem: Subproblem,
    rows: Indices,
    bounds: Indices,
    weights: Floats,
    update: Floats,
) -> tuple[float, float]:
    """Run one round on each device. Device k holds `rows[bounds[k] : bounds[k + 1]]`.

    Writes X times the change of alpha to `update`. Returns the sums of the losses and of the gaps
    before the round, which are cheap to compute while each row is being read anyway.
    """
    update[:] = 0
    losses = gaps = 0.0
    for device in range(len(bounds) - 1):
        shard = rows[bounds[device] : bounds[device + 1]]
        alpha, change = examples.alpha[shard], np.zeros_like(weights)
        scores = np.empty(len(shard))
        if subproblem.is_sdca:
            _sdca(examples, columns, subproblem, shard, alpha, weights, scores, change)
        else:
            _gradient(examples, columns, subproblem, shard, alpha, weights, scores, change)
        for place, row in enumerate(shard):
            label, before = examples.labels[row], examples.alpha[row]
            losses += loss_of(subproblem.loss, scores[place], label)
            gaps += gap_of(subproblem.loss, scores[place], label, before)
            examples.alpha[row] = (1 - subproblem.gamma) * before + subproblem.gamma * alpha[place]
        for column in range(len(update)):
            update[column] += subproblem.gamma * change[column]
    return losses, gaps


@vectorised
def _sdca(
    examples: SolverArrays,
    columns: Columns,
    subproblem: Subproblem,
    shard: Indices,
    alpha: Floats,
    weights: Floats,
    scores: Floats,
    change: Floats,
) -> None:
    """Run stochastic dual coordinate ascent: one example at a time, reshuffled for each pass."""
    values, starts, labels, squared_norms, _ = examples
    order = np.arange(len(shard))
    state = shuffle_state(subproblem.seed, shard)
    for done in range(subproblem.passes):
        state = shuffle(order, state)
        for place in order:
            row = shard[place]
            start, stop = starts[row], starts[row + 1]
            score, change_score = row_dots(values, columns, start, stop, weights, change)
            if not done:
                scores[place] = score
            score += subproblem.step_scale * change_score
            curvature = subproblem.step_scale * squared_norms[row]
            new = best_alpha(subproblem.loss, score, labels[row], alpha[place], curvature)
            if new != alpha[place]:
                add_row(values, columns, start, stop, new - alpha[place], change)
                alpha[place] = new


@vectorised
def _gradient(
    examples: SolverArrays,
    columns: Columns,
    subproblem: Subproblem,
    shard: Indices,
    alpha: Floats,
    weights: Floats,
    scores: Floats,
    change: Floats,
) -> None:
    """Run the inner loop of Algorithm 1, with a proximal step in place of its gradient step."""
    values, starts, labels, squared_norms, _ = examples
    for _ in range(subproblem.passes):
        previous = change.copy()
        for place, row in enumerate(shard):
            start, stop = starts[row], starts[row + 1]
            scores[place], change_score = row_dots(values, columns, start, stop, weights, previous)
            score = scores[place] + subproblem.step_scale * change_score
            curvature = subproblem.step_scale * squared_norms[row]
            new = best_alpha(subproblem.loss, score, labels[row], alpha[place], curvature)
            add_row(values, columns, start, stop, new - alpha[place], change)
            alpha[place] = new


@vectorised
def row_dots(
    values: Floats, columns: Columns, start: int, stop: int, first: Floats, second: Floats
) -> tuple[float, float]:
    """Return the dot products of one row with `first` and with `second`."""
    row, one, other = values[start:stop], 0.0, 0.0
    if columns is None:
        for place in range(len(row)):
            one += row[place] * first[place]
            other += row[place] * second[place]
    else:
        for place, column in enumerate(columns[start:stop]):
            one += row[place] * first[column]
            other += row[place] * second[column]
    return one, other


@vectorised
def add_row(
    values: Floats, columns: Columns, start: int, stop: int, factor: float, target: Floats
) -> None:
    """Add `factor` times one row to `target`."""
    row = values[start:stop]
    if columns is None:
        for place in range(len(row)):
            target[place] += factor * row[place]
    else:
        for place, column in enumerate(columns[start:stop]):
            target[column] += factor * row[place]


@vectorised
def shuffle_state(seed: int, shard: Indices) -> np.uint64:
    """Return the first state for `shuffle`, which differs from device to device."""
    state: np.uint64 = np.uint64(seed) + np.uint64(shard[0]) * np.uint64(0xD1342543DE82EF95)
    return state


@vectorised
def shuffle(order: Indices, state: np.uint64) -> np.uint64:
    """Shuffle with SplitMix64, because seeding a numpy generator costs more than a small shard."""
    for last in range(len(order) - 1, 0, -1):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        other = ((bits >> np.uint64(32)) * np.uint64(last + 1)) >> np.uint64(32)
        order[last], order[other] = order[other], order[last]
    return state
