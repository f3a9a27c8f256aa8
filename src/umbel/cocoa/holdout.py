"""Measures a model's quality on rows that it was not trained on, by cross-validation."""

import numpy as np

from umbel.cocoa.config import MAX_ROUNDS
from umbel.cocoa.loop import last_state, train
from umbel.cocoa.model import predicted_codes
from umbel.cocoa.pipeline import Pipeline
from umbel.cocoa.results import HeldOut

_FOLDS = 5
_MIN_ROWS = 2 * _FOLDS
_ENOUGH_ROWS = 10_000  # with these, an accuracy's standard error is at most half a point


def cross_validate(pipeline: Pipeline, gap: float, seed: int) -> HeldOut | None:
    """Predict each fifth of the rows from the others. Return None if there are too few rows.

    Each fifth has its share of every class. Of a large data set, only some fifths are predicted.
    """
    targets, size = pipeline.targets, pipeline.problem.size
    if size < _MIN_ROWS:
        return None
    order = np.random.default_rng(seed).permutation(size)
    if targets.classes:
        order = order[np.argsort(targets.codes[order], kind="stable")]
    rows, errors = 0, np.zeros(2)  # summed, for the model and for the baseline
    for fold in range(_FOLDS):
        held_out, others = order[fold::_FOLDS], np.delete(order, slice(fold, None, _FOLDS))
        part = pipeline.refit(others)
        model = part.model(last_state(train(part.problem, 1, seed, gap, MAX_ROUNDS)).weights)
        scores = model.scores(pipeline.dataset.take(held_out))
        if targets.classes:
            truth, commonest = targets.codes[held_out], np.bincount(part.targets.codes).argmax()
            errors += [np.sum(guess != truth) for guess in (predicted_codes(scores), commonest)]
        else:
            truth, mean = targets.values[held_out], part.targets.values.mean()
            errors += [np.sum((guess - truth) ** 2) for guess in (scores[:, 0], mean)]
        if (rows := rows + len(held_out)) >= _ENOUGH_ROWS:
            break
    error, baseline = (errors / rows).tolist()
    if targets.classes:
        return HeldOut(rows=rows, accuracy=1 - error, baseline_accuracy=1 - baseline)
    return HeldOut(rows=rows, rmse=error**0.5, baseline_rmse=baseline**0.5)
