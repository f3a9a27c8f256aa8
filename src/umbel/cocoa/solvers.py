"""What devices do in a round, compiled.

The examples come as the three arrays of a CSR matrix. A dense one has None for its `columns`, and
Numba compiles each function once for either kind.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.cocoa.losses import best_alpha, gap_of, loss_of
from umbel.compiling import vectorised

Indices = NDArray[np.intp]
Columns = NDArray[Any] | None


class Examples(NamedTuple):
    """All that the devices hold but the columns. Row i is `values[starts[i] : starts[i + 1]]`."""

    values: Floats
    starts: Indices
    labels: Floats
    steepness: Floats
    """For SDCA, each row's squared norm. For the gradient solver, that of its device's matrix."""
    alpha: Floats


class Task(NamedTuple):
    """The local subproblem of eq. 4, and how hard to work on it."""

    loss: int
    is_sdca: bool
    passes: int
    gamma: float
    reach: float
    """How far a unit of alpha moves a device's own copy of w: sigma' / (lambda N)."""
    seed: int


@vectorised
def train_devices(
    examples: Examples,
    columns: Columns,
    task: Task,
    rows: Indices,
    bounds: Indices,
    weights: Floats,
    update: Floats,
) -> tuple[float, float]:
    """Run one round on each device, whose rows are `rows[bounds[k] : bounds[k + 1]]`.

    Leaves X times the change of alpha in `update`. Returns the sums of the losses and of the gaps
    as they were before it, which cost little while each row is at hand.
    """
    update[:] = 0
    losses = gaps = 0.0
    for device in range(len(bounds) - 1):
        own = rows[bounds[device] : bounds[device + 1]]
        alpha, pull = examples.alpha[own], np.zeros_like(weights)
        scores = np.empty(len(own))
        if task.is_sdca:
            _sdca(examples, columns, task, own, alpha, weights, scores, pull)
        else:
            _gradient(examples, columns, task, own, alpha, weights, scores, pull)
        for place, row in enumerate(own):
            label, before = examples.labels[row], examples.alpha[row]
            losses += loss_of(task.loss, scores[place], label)
            gaps += gap_of(task.loss, scores[place], label, before)
            examples.alpha[row] = (1 - task.gamma) * before + task.gamma * alpha[place]
        for column in range(len(update)):
            update[column] += task.gamma * pull[column]
    return losses, gaps


@vectorised
def _sdca(
    examples: Examples,
    columns: Columns,
    task: Task,
    own: Indices,
    alpha: Floats,
    weights: Floats,
    scores: Floats,
    pull: Floats,
) -> None:
    """Solve for one example at a time, in a new random order each pass."""
    values, starts, labels, steepness, _ = examples
    order = np.arange(len(own))
    state = np.uint64(task.seed) + np.uint64(own[0]) * np.uint64(0xD1342543DE82EF95)
    for done in range(task.passes):
        state = _shuffle(order, state)
        for place in order:
            row = own[place]
            start, stop = starts[row], starts[row + 1]
            score, drift = _dots(values, columns, start, stop, weights, pull)
            if not done:
                scores[place] = score
            score += task.reach * drift
            new = best_alpha(
                task.loss, score, labels[row], alpha[place], task.reach * steepness[row]
            )
            if new != alpha[place]:
                _add(values, columns, start, stop, new - alpha[place], pull)
                alpha[place] = new


@vectorised
def _gradient(
    examples: Examples,
    columns: Columns,
    task: Task,
    own: Indices,
    alpha: Floats,
    weights: Floats,
    scores: Floats,
    pull: Floats,
) -> None:
    """Algorithm 1's inner loop, with a proximal step in place of its plain one."""
    values, starts, labels, steepness, _ = examples
    for _ in range(task.passes):
        earlier = pull.copy()
        for place, row in enumerate(own):
            start, stop = starts[row], starts[row + 1]
            scores[place], drift = _dots(values, columns, start, stop, weights, earlier)
            score = scores[place] + task.reach * drift
            new = best_alpha(
                task.loss, score, labels[row], alpha[place], task.reach * steepness[row]
            )
            _add(values, columns, start, stop, new - alpha[place], pull)
            alpha[place] = new


@vectorised
def _dots(
    values: Floats, columns: Columns, start: int, stop: int, first: Floats, second: Floats
) -> tuple[float, float]:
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
def _add(
    values: Floats, columns: Columns, start: int, stop: int, factor: float, target: Floats
) -> None:
    row = values[start:stop]
    if columns is None:
        for place in range(len(row)):
            target[place] += factor * row[place]
    else:
        for place, column in enumerate(columns[start:stop]):
            target[column] += factor * row[place]


@vectorised
def _shuffle(order: Indices, state: np.uint64) -> np.uint64:
    """Shuffle by SplitMix64. Seeding one of numpy's generators takes longer than a small shard."""
    for last in range(len(order) - 1, 0, -1):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        other = ((bits >> np.uint64(32)) * np.uint64(last + 1)) >> np.uint64(32)
        order[last], order[other] = order[other], order[last]
    return state
