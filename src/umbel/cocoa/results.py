"""What testing and applying a model return."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldOut:
    """How well models like the trained one predict rows that they were not trained on."""

    rows: int
    """How many rows were predicted."""
    accuracy: float | None = None
    """None for regression."""
    baseline_accuracy: float | None = None
    """The accuracy of always giving the commonest class."""
    rmse: float | None = None
    """For regression, the root of the mean squared error."""
    baseline_rmse: float | None = None
    """That of always giving the mean."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Predictions:
    """What a saved model says about each row of a file."""

    lines: tuple[int, ...]
    """The line of each row in the file."""
    predictions: tuple[str, ...] | tuple[float, ...]
    """Classes, or for regression, numbers."""
    probabilities: tuple[float, ...] | None
    """The probability of each predicted class. None unless the loss is logistic."""
    remarks: tuple[str, ...] = ()
