"""Scaling and centring of the features, and how to undo both in the trained weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from umbel.arrays import Floats
from umbel.memory import check_memory

_MAX_WIDTH_KEPT_WHOLE = 10_000
_MIN_DENSE_SHARE = 0.5  # a matrix with more of its values than this is stored whole


class FeatureScaling(NamedTuple):
    """The trainer sees (x - centres) / scales, followed by a 1 if there is an intercept."""

    centres: Floats
    scales: Floats
    has_intercept: bool
    width: int
    """The number of features as the user gave them."""
    kept: NDArray[Any] | None = None
    """The columns that the trainer sees, or None for all. The others hold only zeros."""

    def offset(self, loss: str, labels: Floats) -> float:
        """Return the label mean to move into the intercept, so that ridge does not shrink it."""
        return float(labels.mean()) if self.has_intercept and loss == "ridge" else 0.0

    def undo(self, weights: Floats, outputs: int) -> tuple[Floats, Floats]:
        """Return the weights and intercepts that give the same scores on the original features.

        Both have a row for each output, whereas the trainer's `weights` are one vector.
        """
        rows = weights.reshape(outputs, -1)
        unscaled = rows[:, : len(self.scales)] / self.scales
        intercepts = np.zeros(len(rows))
        if self.has_intercept:
            intercepts = rows[:, -1] - unscaled @ self.centres
        if self.kept is None:
            return unscaled, intercepts
        full = np.zeros((len(rows), self.width))
        full[:, self.kept] = unscaled
        return full, intercepts


def prepare(
    features: Any, *, scale: bool | None, intercept: bool, indicators: Any = None
) -> tuple[Any, FeatureScaling]:
    """Return the features for the trainer, and the scaling that was applied.

    Args:
        features: A dense or a sparse matrix.
        scale: Whether each column gets a mean square of 1. With None it does too, unless the matrix
            is mostly zeros. That would magnify rare features, so those get a largest value of 1.
        intercept: Whether to add a column of ones, and to centre dense columns. Sparse ones are not
            centred, because they would lose their zeros.
        indicators: Sparse columns of 0 and 1, which follow dense `features` as they are.
    """
    size, width = features.shape
    if sparse.issparse(features):
        return _prepare_sparse(sparse.csr_array(features), scale=scale, intercept=intercept)
    scale = scale is not False
    check_memory(features.nbytes * (scale + intercept), "scaling or centring the examples")
    centres, scales = np.zeros(width), np.ones(width)
    if intercept:  # the mean of a constant column can be off by a rounding
        centres = np.where(np.ptp(features, axis=0) == 0, features[0], features.mean(axis=0))
        features = features - centres
    if scale:
        scales = _scales(np.einsum("ij,ij->j", features, features) / size)
        features = features / scales
    blocks = [features, np.ones((size, 1))] if intercept else [features]
    if indicators is None:
        features = np.hstack(blocks) if intercept else features
        return features, FeatureScaling(centres, scales, intercept, width)
    blocks.insert(1, indicators)
    more = np.zeros(indicators.shape[1])
    scaling = FeatureScaling(
        np.append(centres, more), np.append(scales, more + 1), intercept, width + len(more)
    )
    stacked = sparse.hstack([sparse.csr_array(block) for block in blocks], "csr")
    is_dense = stacked.nnz > _MIN_DENSE_SHARE * size * scaling.width
    return stacked.toarray() if is_dense else stacked, scaling


def _prepare_sparse(
    features: Any, *, scale: bool | None, intercept: bool
) -> tuple[Any, FeatureScaling]:
    (size, width), kept = features.shape, None
    # Each round handles several vectors as long as a row. An empty column's weight stays zero, so
    # leaving those out makes time and memory follow the values, and not the largest index.
    if scale is None or width > max(features.nnz, _MAX_WIDTH_KEPT_WHOLE):
        kept, columns = np.unique(features.indices, return_inverse=True)
        arrays = features.data, columns.astype(features.indices.dtype), features.indptr
        features = sparse.csr_array(arrays, shape=(size, len(kept)))
    if scale is None and features.nnz > _MIN_DENSE_SHARE * size * features.shape[1]:
        dense, scaling = prepare(features.toarray(), scale=True, intercept=intercept)
        return dense, scaling._replace(width=width, kept=kept)
    centres, scales = np.zeros(features.shape[1]), np.ones(features.shape[1])
    if scale is not False and features.nnz:
        squares = features.power(2)
        scales = _scales(squares.mean(axis=0) if scale else squares.max(axis=0).toarray().ravel())
        features = features @ sparse.diags_array(1 / scales)
    if intercept:
        features = sparse.hstack([features, sparse.csr_array(np.ones((size, 1)))], "csr")
    return features, FeatureScaling(centres, scales, intercept, width, kept)


def _scales(squares: Floats) -> Floats:
    return np.sqrt(np.where((squares > 0) & np.isfinite(squares), squares, 1))
