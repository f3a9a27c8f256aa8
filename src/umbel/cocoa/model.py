"""A trained linear model, with all that is needed to apply it to the rows of a file."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.cocoa.encoding import TableEncoding
from umbel.datasets.dataset import Dataset


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearModel:
    """The scores of an encoded row x are weights @ x + intercepts, in the file's own units."""

    loss: str
    classes: tuple[str, ...]
    """Empty for regression. With two classes, a score above 0 means the second."""
    weights: Floats
    """One row, or with more than two classes, a row for each."""
    intercepts: Floats
    encoding: TableEncoding | None
    """None if the model takes LIBSVM."""
    first_index: int
    """For LIBSVM, the index of the first weight's feature: 0 or 1."""

    def scores(self, dataset: Dataset) -> Floats:
        """Return a row of scores for each example."""
        numbers, indicators = (
            self.encoding.transform(dataset) if self.encoding else (dataset.features, None)
        )
        count = numbers.shape[1]
        scores: Floats = numbers @ self.weights[:, :count].T + self.intercepts
        if indicators is not None:
            scores += indicators @ self.weights[:, count:].T
        return scores


def predicted_codes(scores: Floats) -> NDArray[np.intp]:
    """Return the index of the class that each row of scores stands for."""
    codes = scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0
    return np.asarray(codes, np.intp)
