"""Moves a stale reply onto the present model, so that a strategy can take it for a fresh one.

The strategy gets: the present model + discount x (the reply - the model that its client was sent).
FedAvg then takes the step of FedBuff (Nguyen et al., 2022), weighted by examples.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.arrays import norm_of, values_of
from umbel.flower.codec.content import arrays_in
from umbel.flower.patches.arrays import from_numpy
from umbel.rounds.ruin import VARIANCES
from umbel.selection.stragglers import staleness_discount

Values = NDArray[Any]


def numbers_in(array: Array) -> Values | None:
    """An array's values, which must not be changed, or None unless they are numbers."""
    values = values_of(array.data)
    return values if values is not None and values.dtype.kind in "biufc" else None


def has_floats(model: ArrayRecord) -> bool:
    """Whether any of a model's arrays holds floats."""
    return any((v := numbers_in(a)) is not None and v.dtype.kind in "fc" for a in model.values())


def carries(content: RecordDict, model: ArrayRecord) -> bool:
    """Whether one of a message's records has the model, or some of its arrays, unchanged."""
    for record in arrays_in(content).values():
        shared = [(array, model[key]) for key, array in record.items() if key in model]
        if shared and all(_are_equal(*pair) for pair in shared):
            return True
    return False


def rebased(
    reply: RecordDict, sent: RecordDict, then: ArrayRecord, now: ArrayRecord, staleness: int
) -> RecordDict:
    """The reply to a message with the model `then`, as a discounted update of the model `now`.

    Whatever else the reply holds, such as control variates or metrics, stays as it is.
    """
    moved, factor = RecordDict(dict(reply.items())), staleness_discount(staleness)
    if name := _model_record(reply, sent, then):
        moved[name] = record = ArrayRecord(dict(arrays_in(reply)[name].items()))
        for key, trained, before, present in _aligned(record, then, now):
            record[key] = from_numpy(_rebased(key, trained, before, present, factor))
    return moved


def mean_model(
    replies: Sequence[tuple[RecordDict, RecordDict]], model: ArrayRecord
) -> dict[str, Values]:
    """The plain mean of those float arrays that are shaped like the model's.

    Each reply comes with the content that it answers.
    """
    sums: dict[str, tuple[Values, int]] = {}
    for reply, sent in replies:
        record = arrays_in(reply).get(_model_record(reply, sent, model), ArrayRecord())
        for key, values, _ in _aligned(record, model):
            if values.dtype.kind in "fc":
                total, count = sums.get(key, (0, 0))
                sums[key] = total + values.astype(np.promote_types(values.dtype, "f4")), count + 1
    return {key: total / count for key, (total, count) in sums.items()}


def replies_are_models(
    mean: Mapping[str, Values], before: ArrayRecord, after: ArrayRecord
) -> bool | None:
    """Tell from one aggregation whether the strategy takes replies for models, or for steps.

    In the first case the new model is near the replies' `mean`, and in the second it is near the
    old model plus that mean. None if it is not clearly nearer to either.
    """
    squares = np.zeros(4)
    with np.errstate(all="ignore"):
        for key, new, old in _aligned(after, before):
            if key in mean:
                step, pull = np.subtract(new, old, dtype=np.result_type(new, "f4")), mean[key] - old
                gaps = step - pull, step - mean[key], step, pull
                squares += np.square([norm_of(np.asarray(gap))[0] for gap in gaps])
        from_models, from_steps, moved, pulled = np.sqrt(squares)
        # A server with a low learning rate stays near its old model too, but heads for the mean.
        heads_for_mean = (
            moved**2 + pulled**2 - from_models**2 >= moved * pulled
        )  # within 60 degrees
    if 2 * from_models < from_steps:
        return True
    return False if moved and (10 if heads_for_mean else 2) * from_steps < from_models else None


def _are_equal(array: Array, other: Array) -> bool:
    if array.data == other.data:
        return True
    values, others = numbers_in(array), numbers_in(other)
    return values is not None and others is not None and np.array_equal(values, others, True)


def _model_record(reply: RecordDict, sent: RecordDict, model: ArrayRecord) -> str:
    """The name of the reply's record with the trained model, or "" if it has no arrays.

    That is the one with most of the model's keys. Of two, it is the one that is named as the
    record in which the model was sent, and else the first.
    """
    records, asked = arrays_in(reply), arrays_in(sent)

    def likeness(name: str) -> tuple[int, bool]:
        had_model = len(records) > 1 and name in asked
        had_model = had_model and carries(RecordDict({name: asked[name]}), model)
        return sum(key in model for key in records[name]), had_model

    return max(records, key=likeness, default="")


def _aligned(record: ArrayRecord, *models: ArrayRecord) -> Iterator[tuple[Any, ...]]:
    """Each key and its values in the record and the models, where all have numbers of one shape."""
    for key in list(record):
        if all(key in model for model in models):
            found = [numbers_in(arrays[key]) for arrays in (record, *models)]
            if len({None if v is None else v.shape for v in found}) == 1 and found[0] is not None:
                yield key, *found


def _rebased(key: str, trained: Values, before: Values, present: Values, factor: float) -> Values:
    """One array of an update, in the type that the client gave it."""
    is_float = trained.dtype.kind in "fc"
    kind = np.result_type(trained, before, present, np.float32 if is_float else np.float64)
    with np.errstate(all="ignore"):
        moved = np.asarray(present + factor * np.subtract(trained, before, dtype=kind))
        if not is_float:
            return _rounded(moved.real, trained.dtype)
        if key.endswith(VARIANCES) or _has_lost_its_sign(moved, trained, before, present):
            moved = np.asarray(present + factor * np.subtract(trained, present, dtype=kind))
        moved = moved.astype(trained.dtype, copy=False)
    is_finite = np.isfinite(moved)  # a mask's infinities have no difference
    return moved if is_finite.all() else np.where(is_finite, moved, trained)


def _has_lost_its_sign(moved: Values, *sources: Values) -> bool:
    """Whether values that were nowhere negative would be, as a variance without a name could."""
    if moved.dtype.kind != "f" or not moved.size or moved.min() >= 0:
        return False
    return all(values.min() >= 0 for values in sources)


def _rounded(values: Values, kind: np.dtype[Any]) -> Values:
    low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
    highest = high if float(high) == high else np.nextafter(float(high), 0)
    return np.asarray(np.clip(np.rint(values), low, highest)).astype(kind)
