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

_MULTINOMIAL_CURVATURE = 0.5


class CocoaProblem:
    """Dense or sparse examples, with the settings to train on them.

    With several `outputs`, the loss is the multinomial logistic one. Each class then has a row of
    weights, and a label is the index of its class.
    """

    def __init__(
        self, features: Any, labels: Floats, config: CocoaConfig, outputs: int = 1
    ) -> None:
        self.config, self.outputs = config, outputs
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
    def smoothness(self) -> float:
        """An upper bound on the curvature of the mean loss, as a function of the weights."""
        loss = LOSSES[self.config.loss]
        curvature = _MULTINOMIAL_CURVATURE if self.outputs > 1 else CURVATURE[loss]
        return curvature * float(self.squared_norms.mean())

    def condition_number(self, devices: int) -> float:
        """Return the number with which the rounds grow, if there is no momentum.

        A single device sees each of its steps at once, so it gains a factor of the examples.
        """
        return self.smoothness / self.config.regularization / (self.size if devices == 1 else 1)

    @property
    def default_gap(self) -> float:
        """The gap to reach unless the user gives one.

        It shrinks with small labels, for which all-zero weights would otherwise pass.
        """
        scale = float(np.mean(self.labels**2)) if self.outputs == 1 else 1
        return 1e-4 * min(scale or 1, 1)

    def has_momentum(self, devices: int) -> bool:
        """Return whether the server uses momentum. With the paper's settings, only on request."""
        config = self.config
        if config.momentum is not None:
            return config.momentum
        return config.solver == "sdca" and config.gamma == 1 and self.condition_number(devices) > 1


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view.

    Numba compiles the solvers again, for seconds, for each mix of writable and read-only arrays.
    A caller's arrays can be either, so the solvers only ever see the second kind.
    """
    view = array.view()
    view.flags.writeable = False
    return view
