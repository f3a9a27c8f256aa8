"""CoCoA as scikit-learn estimators. These two classes are public."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from umbel.cocoa.config import MAX_ROUNDS, read_cocoa_config
from umbel.cocoa.loop import last_state, train
from umbel.cocoa.problem import CocoaProblem
from umbel.cocoa.scaling import prepare
from umbel.errors import InputError
from umbel.memory import check_memory
from umbel.units import parse_number, whole_number

__all__ = ["CoCoAClassifier", "CoCoARegressor"]

_INPUT = {"accept_sparse": "csr", "dtype": np.float64}


class _CoCoAEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        regularization: float = 0.01,
        devices: int = 1,
        gap: float | None = None,
        gamma: float | str = "add",
        solver: str = "sdca",
        passes: int | None = None,
        momentum: bool | None = None,
        fit_intercept: bool = True,
        scale: bool = False,
        max_rounds: int = MAX_ROUNDS,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.regularization = regularization
        self.devices = devices
        self.gap = gap
        self.gamma = gamma
        self.solver = solver
        self.passes = passes
        self.momentum = momentum
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.max_rounds = max_rounds
        self.n_jobs = n_jobs
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_each(
        self, features: Any, targets: list[NDArray[Any]], loss: str, outputs: int = 1
    ) -> None:
        """Solve a problem for each vector of targets. `coef_` gets `outputs` rows from each."""
        try:
            names = ("regularization", "gamma", "solver", "passes", "momentum")
            config = read_cocoa_config(
                "", loss=loss, **{name: getattr(self, name) for name in names}
            )
            devices = min(whole_number(self.devices, "devices"), features.shape[0])
            gap = None if self.gap is None else parse_number(self.gap, "gap")
            rounds = whole_number(self.max_rounds, "max_rounds")
            threads = None if self.n_jobs in (None, -1) else whole_number(self.n_jobs, "n_jobs")
            features, scaling = prepare(
                features, scale=bool(self.scale), intercept=self.fit_intercept
            )
            offset = scaling.offset(loss, targets[0])
            problems = [CocoaProblem(features, y - offset, config, outputs) for y in targets]
            gap, seed = gap or problems[0].default_gap, self.random_state
            if not isinstance(seed, int | np.integer):
                seed = check_random_state(seed).randint(2**31)
            check_memory(8 * len(problems) * outputs * scaling.width * 2, "the model")
            finals = [last_state(train(p, devices, seed, gap, rounds, threads)) for p in problems]
        except InputError as error:
            raise ValueError(str(error)) from None
        if (worst := max(final.gap for final in finals)) > gap:
            warnings.warn(
                f"the gap is still {worst:.3g} after {rounds:,} rounds; raise max_rounds or "
                "regularization, or set scale=True",
                ConvergenceWarning,
                stacklevel=3,
            )
        weights = np.concatenate([final.weights for final in finals])
        self.coef_, intercepts = scaling.undo(weights, len(finals) * outputs)
        self.intercept_ = intercepts + offset
        self.rounds_ = np.array([final.rounds for final in finals])
        self.gap_ = np.array([final.gap for final in finals])
        self.objective_ = np.array([final.objective for final in finals])

    def _scores(self, features: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, features, reset=False, **_INPUT) @ self.coef_.T + self.intercept_


class CoCoARegressor(RegressorMixin, _CoCoAEstimator):
    """Ridge regression: minimises mean (x.w - y)^2 / 2 + regularization / 2 |w|^2.

    Args:
        regularization: Lambda. It is scikit-learn's `alpha` divided by the number of examples.
        devices: How many parts the examples are split into, at most one per example.
        gap: Training stops once the objective is proven to be this near the optimum. By
            default 1e-4, or less for labels that are smaller than 1.
        gamma: The weight of a device's update: "add", "average" or a number up to 1.
        solver: What a device runs: "sdca" or "gradient".
        passes: How often a device goes through its examples in a round. By default, 1 for SDCA and
            100 for the gradient solver.
        momentum: Whether the server uses momentum. By default, on badly conditioned problems.
        fit_intercept: Centre dense features and a regressor's labels, and add a constant feature.
        scale: Train on standardised features. `coef_` is still for the features as given.
        max_rounds: Warn and stop after this many.
        n_jobs: The thread limit. By default, one per core. It never changes the result.
        random_state: Seeds the split among devices, and the order of the examples.

    Attributes:
        coef_, intercept_: The model.
        rounds_, gap_, objective_: Where the training stopped.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on dense or sparse examples."""
        X, y = validate_data(self, X, y, y_numeric=True, **_INPUT)
        self._fit_each(X, [y], "ridge")
        for name in ("coef_", "intercept_", "rounds_", "gap_", "objective_"):
            setattr(self, name, getattr(self, name)[0])
        return self

    def predict(self, X: Any) -> Any:
        """Return the model's prediction for each example."""
        return self._scores(X)


class CoCoAClassifier(ClassifierMixin, _CoCoAEstimator):
    """A linear classifier.

    `loss` is "logistic", or "hinge" for the smoothed hinge. With more than two classes, the first
    is multinomial, and the second trains each class against the rest. The other arguments are
    those of `CoCoARegressor`, and so are the attributes. Here, `coef_` and `intercept_` have a row
    for each score, and the others an entry for each training.
    """

    def __init__(
        self,
        loss: str = "logistic",
        *,
        regularization: float = 0.01,
        devices: int = 1,
        gap: float | None = None,
        gamma: float | str = "add",
        solver: str = "sdca",
        passes: int | None = None,
        momentum: bool | None = None,
        fit_intercept: bool = True,
        scale: bool = False,
        max_rounds: int = MAX_ROUNDS,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        # scikit-learn reads the parameters from each class's own signature.
        given = locals()
        super().__init__(**{name: given[name] for name in _CoCoAEstimator._get_param_names()})
        self.loss = loss

    def fit(self, X: Any, y: Any) -> Self:
        """Train on dense or sparse examples."""
        if self.loss not in ("logistic", "hinge"):
            raise ValueError(f"loss is {self.loss!r}; choose logistic or hinge")
        X, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]!r}; give examples of two")
        if len(classes) > 2 and self.loss == "logistic":
            self._fit_each(X, [codes], self.loss, len(classes))
        else:
            positives = classes[1:] if len(classes) == 2 else classes
            self._fit_each(X, [np.where(y == label, 1.0, -1.0) for label in positives], self.loss)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> Any:
        """Return each class's score. With two classes, return only the second's."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Any:
        """Return the class with the highest score for each example."""
        scores = self.decision_function(X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]

    @available_if(lambda self: self.loss == "logistic")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each class."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.column_stack([-scores, scores]))
        return softmax(scores, axis=1)
