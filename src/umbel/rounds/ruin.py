"""Ends a run at the first round whose model is ruined, and keeps the model before it."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from flwr.app import ArrayRecord, Message

from umbel.errors import RuinedError
from umbel.flower.codec.updates import Examiner, Tensor, Tensors
from umbel.flower.codec.weights import snapshot
from umbel.flower.patches.arrays import arrays_in
from umbel.rounds.screening.checks import is_newly_not_finite, layout_of
from umbel.rounds.statistics import category
from umbel.rounds.tracker import RoundTracker

GO_ON = "To let a run go on all the same, give --no-screening"

_VARIANCES = ("running_var", "moving_variance")  # in PyTorch, and in Keras


class ModelWatch:
    """Holds each model of a run against the one before it."""

    def __init__(self, tracker: RoundTracker) -> None:
        self.last_good: ArrayRecord | None = None
        self.error: RuinedError | None = None
        """It is remembered, since the app may catch it and go on."""
        self._tracker = tracker
        self._tensors: Tensors = {}

    def start_from(self, arrays: ArrayRecord) -> None:
        """Take a model as good, whatever it holds."""
        self._accept(*self._examine(arrays))

    def check(self, arrays: ArrayRecord) -> None:
        """Take in the model that has come of a round, and raise if it is ruined."""
        arrays, tensors = self._examine(arrays)
        self._judge(arrays, tensors, tensors.keys())

    def sent(self, messages: Sequence[Message]) -> None:
        """Outside Umbel's loop, the model is what goes out to be trained or evaluated."""
        if self.error:
            raise self.error
        first = messages[0]
        records = dict(
            sorted(arrays_in(first.content).items(), key=lambda item: item[0] != "arrays")
        )
        is_for_model = category(first.metadata.message_type) in ("train", "evaluate")
        if records and is_for_model and not self._tracker.is_looping:
            arrays, tensors = self._examine(records.pop(next(iter(records))))
            for name, record in records.items():  # such as SCAFFOLD's control variates
                tensors |= {f"{name}/{key}": t for key, t in self._examine(record)[1].items()}
            # Arrays that are unlike those before are something new, and need not be a model.
            known = {key for key, _, _ in layout_of(tensors) & layout_of(self._tensors)}
            self._judge(arrays, tensors, known)

    def received(self, replies: Sequence[Message]) -> None:
        """Replies are screening's concern."""

    def _examine(self, arrays: ArrayRecord) -> tuple[ArrayRecord, dict[str, Tensor]]:
        arrays = snapshot(arrays)  # the app may go on to empty the record
        sources = {key: array.data for key, array in arrays.items()}
        known = {k: t for k, t in self._tensors.items() if t.source is sources.get(k)}
        new = Examiner().tensors({key: data for key, data in sources.items() if key not in known})
        return arrays, {**known, **new}

    def _accept(self, arrays: ArrayRecord, tensors: Tensors) -> None:
        self.last_good, self._tensors = arrays, tensors

    def _judge(self, arrays: ArrayRecord, tensors: Tensors, keys: Collection[str]) -> None:
        for key in sorted(keys):
            if not self.error and (damage := _damage(key, tensors[key], self._tensors.get(key))):
                number = self._tracker.number
                self.error = RuinedError(f"round {number} has ruined the model: {damage}. {GO_ON}")
        if self.error:
            raise self.error
        self._accept(arrays, tensors)


def _damage(key: str, after: Tensor, before: Tensor | None) -> str | None:
    if after is before:
        return None
    if is_newly_not_finite(after, before) and (before or _any(after, np.isnan)):  # else a mask
        return (
            f'"{key}" holds NaN or infinity. The likely cause is a learning rate that is too high, '
            "or a division by zero in the aggregation, as when no client has examples"
        )
    is_variance = key.endswith(_VARIANCES) and after.facts.kind == "f"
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
