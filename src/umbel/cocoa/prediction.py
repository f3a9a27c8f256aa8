"""Applies a linear model to rows that were not in its training file."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

from umbel.cocoa.model import LinearModel, predicted_codes
from umbel.cocoa.results import Predictions
from umbel.datasets.dataset import Dataset
from umbel.errors import InputError
from umbel.memory import check_memory
from umbel.units import format_count

_BYTES_PER_SCORE = 32


def predict_rows(model: LinearModel, dataset: Dataset) -> Predictions:
    """Predict each row, and say where the rows hold something that the model cannot use."""
    if model.encoding:
        remarks = model.encoding.describe_gaps(dataset) + model.encoding.describe_unknown(dataset)
    else:
        dataset, remarks = _with_models_indices(model, dataset)
    check_memory(
        len(dataset.lines) * len(model.weights) * _BYTES_PER_SCORE, "predicting these rows"
    )
    with np.errstate(over="ignore", invalid="ignore"):
        scores = model.scores(dataset)
    if (overflows := ~np.isfinite(scores).all(axis=1)).any():
        raise InputError(f"line {dataset.lines[overflows][0]} has values too large to compute with")
    probabilities = None
    if model.loss == "logistic":
        chances = softmax(scores, axis=1) if scores.shape[1] > 1 else expit(abs(scores))
        probabilities = tuple(chances.max(axis=1).tolist())
    return Predictions(
        lines=tuple(dataset.lines.tolist()),
        predictions=tuple(model.classes[code] for code in predicted_codes(scores))
        if model.classes
        else tuple(scores[:, 0].tolist()),
        probabilities=probabilities,
        remarks=(*dataset.remarks, *remarks),
    )


def _with_models_indices(model: LinearModel, dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Number the features of a LIBSVM file as the training file did, whichever of them it has."""
    pairs, width = dataset.features.tocoo(), model.weights.shape[1]
    columns = pairs.col + dataset.is_from_one - model.first_index
    known = (columns >= 0) & (columns < width)
    features = sparse.csr_array(
        (pairs.data[known], (pairs.row[known], columns[known])), shape=(pairs.shape[0], width)
    )
    unknown = len(np.unique(columns[~known]))
    remark = f"left out {format_count(unknown, 'feature')} that training never saw"
    return replace(dataset, features=features), [remark] if unknown else []
