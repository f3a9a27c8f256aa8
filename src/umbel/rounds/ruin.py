"""Ends a run at the first round that ruins its model, and keeps the last good model.

A model is ruined when it gains NaN or infinity, or a negative variance in a norm layer.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from flwr.app import ArrayRecord, Message

from umbel.errors import DivergedError, RuinedError
from umbel.flower.codec.content import arrays_in
from umbel.flower.codec.updates import Tensor, Tensors, UpdateReader
from umbel.flower.codec.weights import snapshot
from umbel.rounds.screening.checks import is_newly_not_finite, layout_of
from umbel.rounds.statistics import category
from umbel.rounds.tracker import RoundTracker

NO_SCREENING_HINT = "To let a run go on all the same, give --no-screening"
VARIANCES = ("running_var", "moving_variance")  # in PyTorch, and in Keras


class ModelValidator:
    """Compares each of a run's models with the one before, and raises if it is ruined."""

    def __init__(self, tracker: RoundTracker) -> None:
        self.last_good: ArrayRecord | None = None
        self.error: RuinedError | None = None
        """The error that was raised. It is kept, since the app may catch it and go on."""
        self._tracker = tracker
        self._tensors: Tensors = {}

    def start_from(self, arrays: ArrayRecord) -> None:
        """Accept a run's first or restored model, without checking it."""
        self._accept(*self._summarize(arrays))

    def check(self, arrays: ArrayRecord) -> None:
        """Check the model that a round has produced, and raise if it is ruined."""
        arrays, tensors = self._summarize(arrays)
        self._validate(arrays, tensors, tensors.keys())

    def sent(self, messages: Sequence[Message]) -> None:
        """Check the model in messages that are about to go out.

        In an app's own loop, that is the only place where a round's model can be seen.
        """
        if self.error:
            raise self.error
        first = messages[0]
        records = dict(
            sorted(arrays_in(first.content).items(), key=lambda item: item[0] != "arrays")
        )
        is_for_model = category(first.metadata.message_type) in ("train", "evaluate")
        is_apps_own = self._tracker.is_in_custom_phase or not self._tracker.is_looping
        if records and is_for_model and is_apps_own:
            arrays, tensors = self._summarize(records.pop(next(iter(records))))
            for name, record in records.items():  # such as SCAFFOLD's control variates
                tensors |= {f"{name}/{key}": t for key, t in self._summarize(record)[1].items()}
            # An array with a new key or shape need not be a part of a model, so it is not checked.
            known = {key for key, _, _ in layout_of(tensors) & layout_of(self._tensors)}
            self._validate(arrays, tensors, known)

    def received(self, replies: Sequence[Message]) -> None:
        """Do nothing. Replies are checked by `Screen`."""

    def _summarize(self, arrays: ArrayRecord) -> tuple[ArrayRecord, dict[str, Tensor]]:
        """Return a snapshot of a record and its summaries, reusing those of unchanged arrays."""
        arrays = snapshot(arrays)  # the app may go on to empty the record
        sources = {key: array.data for key, array in arrays.items()}
        known = {k: t for k, t in self._tensors.items() if t.source is sources.get(k)}
        new = UpdateReader().tensors(
            {key: data for key, data in sources.items() if key not in known}
        )
        return arrays, {**known, **new}

    def _accept(self, arrays: ArrayRecord, tensors: Tensors) -> None:
        self.last_good, self._tensors = arrays, tensors

    def _validate(self, arrays: ArrayRecord, tensors: Tensors, keys: Collection[str]) -> None:
        """Raise if any array under `keys` is ruined, and otherwise accept the model."""
        for key in sorted(keys):
            if not self.error and (damage := _damage(key, tensors[key], self._tensors.get(key))):
                number = self._tracker.number
                self.error = DivergedError(
                    f"round {number} has ruined the model: {damage}. {NO_SCREENING_HINT}"
                )
        if self.error:
            raise self.error
        self._accept(arrays, tensors)


def _damage(key: str, after: Tensor, before: Tensor | None) -> str | None:
    """Describe how an array has been ruined, or return None if it has not."""
    if after is before:
        return None
    # Infinity in an array that is new may be a mask.
    if is_newly_not_finite(after, before) and (before or _any(after, np.isnan)):
        return (
            f'"{key}" holds NaN or infinity. The likely cause is a learning rate that is too high, '
            "or a division by zero in the aggregation, as when no client has examples"
        )
    is_variance = key.endswith(VARIANCES) and after.summary.kind == "f"
    if is_variance and _any(after, _negative) and not (before and _any(before, _negative)):
        return (
            f'the variance "{key}" is negative. The likely cause is a server optimizer such as '
            "FedAdam, or noise for privacy, which treats a norm layer's statistics as weights; "
            "use GroupNorm or LayerNorm, or take the plain mean of those buffers"
        )
    return None


def _negative(values: np.ndarray) -> np.ndarray:
    return values < 0


def _any(tensor: Tensor, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    values = tensor.values()
    return values is not None and bool(test(values).any())
