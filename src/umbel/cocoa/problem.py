"""A training problem: the examples, converted to the arrays that the solvers take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from umbel.arrays import Floats
from umbel.cocoa.config import CocoaConfig
from umbel.cocoa.losses import CURVATURE, LOSSES
from umbel.cocoa.solvers import Columns
from umbel.errors import InputError

_ILL_CONDITIONED = 5.0


class CocoaProblem:
    """Dense or sparse examples, with the settings to train on them."""

    def __init__(self, features: Any, labels: Floats, config: CocoaConfig) -> None:
        self.config = config
        self.labels = _read_only(np.ascontiguousarray(labels, float))
        self.size, self.width = features.shape
        self.columns: Columns
        if sparse.issparse(features):
            self.features = sparse.csr_array(features, dtype=float)
            if not self.features.has_canonical_format:
                self.features = self.features.copy()
                self.features.sum_duplicates()
            self.values = _read_only(self.features.data)
            self.columns = _read_only(self.features.indices)
            self.starts = self.features.indptr.astype(np.intp)
            self.squared_norms = self.features.power(2).sum(axis=1)
        else:
            self.features = np.ascontiguousarray(features, float)
            self.values, self.columns = _read_only(self.features.reshape(-1)), None
            self.starts = np.arange(self.size + 1) * self.width
            self.squared_norms = np.einsum("ij,ij->i", self.features, self.features)
        largest = max(self.squared_norms.max() / config.regularization, abs(self.labels).max())
        if not largest < 1e100:
            raise InputError("the values are too large to train on; give them in a larger unit")

    @property
    def condition_number(self) -> float:
        """The condition number per example. Without momentum, rounds grow in step with it."""
        curvature = CURVATURE[LOSSES[self.config.loss]] * float(self.squared_norms.mean())
        return float(curvature / (self.config.regularization * self.size))

    @property
    def default_gap(self) -> float:
        """The gap to reach unless the user gives one.

        It shrinks with small labels, for which all-zero weights would otherwise pass.
        """
        return 1e-4 * min(float(np.mean(self.labels**2)) or 1, 1)

    @property
    def has_momentum(self) -> bool:
        """Whether the server uses momentum. With the paper's own settings, only on request."""
        config = self.config
        if config.momentum is not None:
            return config.momentum
        return (
            config.solver == "sdca"
            and config.gamma == 1
            and self.condition_number > _ILL_CONDITIONED
        )


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view.

    Numba compiles the solvers again, for seconds, for each mix of writable and read-only arrays.
    A caller's arrays can be either, so the solvers only ever see the second kind.
    """
    view = array.view()
    view.flags.writeable = False
    return view
