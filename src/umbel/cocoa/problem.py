"""Examples in the form that the solvers take."""

from typing import Any

import numpy as np
from scipy import sparse

from umbel.arrays import Floats
from umbel.cocoa.losses import CURVATURE, LOSSES
from umbel.cocoa.method import Method
from umbel.cocoa.solvers import Columns
from umbel.errors import InputError

_ILL_CONDITIONED = 5.0


class Problem:
    """The examples, with the way to train on them."""

    def __init__(self, features: Any, labels: Floats, method: Method) -> None:
        self.method = method
        self.labels = np.ascontiguousarray(labels, float)
        self.size, self.width = features.shape
        self.columns: Columns
        if sparse.issparse(features):
            self.features = sparse.csr_array(features, dtype=float)
            if not self.features.has_canonical_format:
                self.features = self.features.copy()
                self.features.sum_duplicates()
            self.values, self.columns = self.features.data, self.features.indices
            self.starts = self.features.indptr.astype(np.intp)
            self.squared_norms = self.features.power(2).sum(axis=1)
        else:
            self.features = np.ascontiguousarray(features, float)
            self.values, self.columns = self.features.reshape(-1), None
            self.starts = np.arange(self.size + 1) * self.width
            self.squared_norms = np.einsum("ij,ij->i", self.features, self.features)
        largest = max(self.squared_norms.max() / method.regularization, abs(self.labels).max())
        if not largest < 1e100:
            raise InputError("the values are too large to train on; give them in a larger unit")

    @property
    def stiffness(self) -> float:
        """The condition number for each example. Plain CoCoA's rounds grow in step with it."""
        curvature = CURVATURE[LOSSES[self.method.loss]] * float(self.squared_norms.mean())
        return float(curvature / (self.method.regularization * self.size))

    @property
    def default_gap(self) -> float:
        """Small labels have a small objective, which all-zero weights would be near enough to."""
        return 1e-4 * min(float(np.mean(self.labels**2)) or 1, 1)

    @property
    def has_momentum(self) -> bool:
        """Whether the server extrapolates. The paper's own settings do so only if asked."""
        method = self.method
        if method.momentum is not None:
            return method.momentum
        return method.solver == "sdca" and method.gamma == 1 and self.stiffness > _ILL_CONDITIONED
