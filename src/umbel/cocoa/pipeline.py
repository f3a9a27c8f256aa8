"""The way from a data set to a problem for the solvers, and from their weights back to a model."""

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.cocoa.config import CocoaConfig
from umbel.cocoa.encoding import TableEncoding
from umbel.cocoa.model import LinearModel
from umbel.cocoa.problem import CocoaProblem
from umbel.cocoa.scaling import prepare
from umbel.cocoa.targets import Targets
from umbel.datasets.dataset import Dataset


class Pipeline:
    """Encodes and scales a data set. `scale` and `intercept` are as for `scaling.prepare`."""

    def __init__(
        self,
        dataset: Dataset,
        targets: Targets,
        config: CocoaConfig,
        *,
        scale: bool | None,
        intercept: bool,
    ) -> None:
        self.dataset, self.targets, self._scale = dataset, targets, scale
        self.encoding = TableEncoding.fit(dataset)
        numbers, indicators = (
            self.encoding.transform(dataset) if self.encoding else (dataset.features, None)
        )
        features, self.scaling = prepare(
            numbers, scale=scale, intercept=intercept, indicators=indicators
        )
        self._offset = self.scaling.offset(config.loss, targets.values)
        self.problem = CocoaProblem(
            features, targets.values - self._offset, config, targets.outputs
        )

    def model(self, weights: Floats) -> LinearModel:
        """Return the model that the solvers' weights stand for."""
        rows, intercepts = self.scaling.undo(weights, self.targets.outputs)
        return LinearModel(
            loss=self.targets.loss,
            classes=self.targets.classes,
            weights=rows,
            intercepts=intercepts + self._offset,
            encoding=self.encoding,
            first_index=int(self.dataset.is_from_one),
        )

    def refit(self, rows: NDArray[np.intp]) -> "Pipeline":
        """Return the pipeline of some of the rows, which has learned nothing from the others.

        It has the same objective, and the solver that reaches its minimum soonest.
        """
        config = self.problem.config
        return Pipeline(
            self.dataset.take(rows),
            self.targets._replace(values=self.targets.values[rows]),
            CocoaConfig(loss=config.loss, regularization=config.regularization),
            scale=self._scale,
            intercept=self.scaling.has_intercept,
        )
