"""Optional scaling and centring of the features, and how to undo both in the trained weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from umbel.arrays import Floats
from umbel.memory import check_memory

_MAX_WIDTH_KEPT_WHOLE = 10_000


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

    def undo(self, weights: Floats) -> tuple[Floats, float]:
        """Return the weights and intercept that give the same scores on the original features."""
        unscaled = weights[: len(self.scales)] / self.scales
        intercept = float(weights[-1] - unscaled @ self.centres) if self.has_intercept else 0.0
        if self.kept is None:
            return unscaled, intercept
        full = np.zeros(self.width)
        full[self.kept] = unscaled
        return full, intercept


def prepare(features: Any, *, scale: bool, intercept: bool) -> tuple[Any, FeatureScaling]:
    """Return the features for the trainer, and the scaling that was applied.

    With `scale`, each column gets a mean square of 1. With `intercept`, dense columns are centred.
    Sparse ones are not, because they would lose their zeros.
    """
    size, width = features.shape
    if sparse.issparse(features):
        return _prepare_sparse(sparse.csr_array(features), scale=scale, intercept=intercept)
    check_memory(features.nbytes * (scale + intercept), "scaling or centring the examples")
    centres, scales = np.zeros(width), np.ones(width)
    if intercept:  # the mean of a constant column can be off by a rounding
        centres = np.where(np.ptp(features, axis=0) == 0, features[0], features.mean(axis=0))
        features = features - centres
    if scale:
        scales = _scales(np.einsum("ij,ij->j", features, features) / size)
        features = features / scales
    if intercept:
        features = np.column_stack([features, np.ones(size)])
    return features, FeatureScaling(centres, scales, intercept, width)


def _prepare_sparse(features: Any, *, scale: bool, intercept: bool) -> tuple[Any, FeatureScaling]:
    (size, width), kept = features.shape, None
    # Each round handles several vectors as long as a row. An empty column's weight stays zero, so
    # leaving those out makes time and memory follow the values, and not the largest index.
    if width > max(features.nnz, _MAX_WIDTH_KEPT_WHOLE):
        kept, columns = np.unique(features.indices, return_inverse=True)
        arrays = features.data, columns.astype(features.indices.dtype), features.indptr
        features = sparse.csr_array(arrays, shape=(size, len(kept)))
    centres, scales = np.zeros(features.shape[1]), np.ones(features.shape[1])
    if scale:
        scales = _scales(features.power(2).mean(axis=0))
        features = features @ sparse.diags_array(1 / scales)
    if intercept:
        features = sparse.hstack([features, sparse.csr_array(np.ones((size, 1)))], "csr")
    return features, FeatureScaling(centres, scales, intercept, width, kept)


def _scales(mean_squares: Floats) -> Floats:
    return np.sqrt(np.where((mean_squares > 0) & np.isfinite(mean_squares), mean_squares, 1))
