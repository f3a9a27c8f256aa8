"""The tests that a reply can fail. Each names the problem as what the client did: "sent ..."."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from umbel.flower.codec.updates import Tensor, Tensors, Update
from umbel.flower.patches.arrays import norm_of

Problems = dict[int, str]
"""For each reply that fails a test, by its index, what is wrong with it."""
Updates = Mapping[int, Update]
Layout = frozenset[tuple[str, tuple[int, ...] | None, bool]]
"""For each array: its key, its shape, and whether it is complex."""

OUTLIER_RATIO = 1e5
"""Honest sites differ by a thousand times and more, and a fault is about a million times off."""

_MIN_OTHERS = 3  # of fewer, the median may itself be the outlier
_T = TypeVar("_T", bound=Hashable)


def commonest(values: Iterable[_T]) -> _T:
    """The most frequent value, and of equally frequent ones the first."""
    return Counter(values).most_common(1)[0][0]


def is_amount(value: object) -> bool:
    """Whether it is a finite number from zero up."""
    return isinstance(value, int | float) and 0 <= value < math.inf


def is_newly_not_finite(after: Tensor, before: Tensor | None) -> bool:
    """Whether an array has NaN or infinity where it had none. A mask may always have had some."""
    if after.facts.is_finite:
        return False
    if before is None or before.facts.is_finite or before.facts.shape != after.facts.shape:
        return True
    new, old = after.values(), before.values()
    assert new is not None
    assert old is not None
    return bool((~np.isfinite(new) & (new != old) & ~(np.isnan(new) & np.isnan(old))).any())


def weight_problem(update: Update, weight_key: str, loss_key: str | None) -> str | None:
    """A negative or non-finite number among those by which a reply is weighed."""
    for key, value in (weight_key, update.weight), (loss_key, update.metrics.get(loss_key or "")):
        if isinstance(value, int | float) and not is_amount(value):
            return f'gave "{key}" as {value}'
    return None


def value_problem(update: Update, sent: Sequence[Tensors]) -> str | None:
    """NaN or infinity that none of the records which the client was `sent` had."""
    for record in update.records.values():
        for key, tensor in record.items():
            if tensor.facts.is_finite:
                continue
            if all(is_newly_not_finite(tensor, model.get(key)) for model in (*sent, {})):
                return f'sent NaN or infinity in "{key}"'
    return None


def record_problems(updates: Updates, weight_key: str) -> Problems:
    """The replies over which Flower's check of replies would end the run, but for their metrics.

    If no reply has the metric that weighs it, the fault is the app's, and Flower says so.
    """
    weighed = [update for update in updates.values() if update.weight is not None]
    if not weighed:
        return {}
    usual = commonest(update.record_names for update in weighed)
    problems = {}
    for index, update in updates.items():
        if update.weight is None:
            problems[index] = f'left out the metric "{weight_key}"'
        elif isinstance(update.weight, list):
            problems[index] = f'gave "{weight_key}" as a list'
        elif extra := update.record_names - usual:
            problems[index] = f'sent the record "{min(extra)}", unlike the others'
        elif missing := usual - update.record_names:
            problems[index] = f'left out the record "{min(missing)}"'
    return problems


def loss_problems(updates: Updates, loss_key: str) -> Problems:
    """The replies without the loss by which QFedAvg weighs them, if any reply has it."""
    lacking = [i for i, u in updates.items() if not is_amount(u.metrics.get(loss_key))]
    if len(lacking) == len(updates):
        return {}
    return dict.fromkeys(lacking, f'gave no number as "{loss_key}"')


def layout_of(tensors: Tensors, *, with_shapes: bool = True) -> Layout:
    """What must agree between arrays that are averaged.

    Of the type, only whether it is complex counts, since averaging turns integers into floats.
    """
    if not with_shapes:
        return frozenset((key, (), False) for key in tensors)
    return frozenset((key, t.facts.shape, t.facts.kind == "c") for key, t in tensors.items())


def layout_problems(found: Mapping[int, Layout], expected: Layout) -> Problems:
    """The replies whose arrays are not as expected."""
    return {i: _difference(layout, expected) for i, layout in found.items() if layout != expected}


def _difference(found: Layout, expected: Layout) -> str:
    if not (found and expected):
        return "sent no arrays" if expected else "sent arrays, unlike the others"
    have, want = ({key: rest for key, *rest in layout} for layout in (found, expected))
    if missing := want.keys() - have.keys():
        return f'left out the array "{min(missing)}"'
    if extra := have.keys() - want.keys():
        return f'sent an array "{min(extra)}" that the model does not have'
    key = min(key for key in have if have[key] != want[key])
    (shape, is_complex), (wanted_shape, _) = have[key], want[key]
    if shape == wanted_shape:
        return f'sent "{key}" as {"complex" if is_complex else "real"} numbers, unlike the model'
    sent = "that is not numbers" if shape is None else f"with the shape {shape}"
    return f'sent "{key}" {sent} in place of {wanted_shape}'


def integer_problems(updates: Updates, models: Mapping[int, Tensors]) -> Problems:
    """The replies with integers where the model and most others have floats.

    The legacy API sums into the first reply, which would then truncate the mean.
    """
    integers = {
        index: [key for key, tensor in update.tensors.items() if tensor.facts.kind in tuple("biu")]
        for index, update in updates.items()
    }
    senders = Counter(key for keys in integers.values() for key in keys)
    return {
        index: f'sent "{key}" as integers, unlike the others'
        for index, keys in integers.items()
        for key in keys
        if 2 * senders[key] < len(updates)
        and key in models[index]
        and models[index][key].facts.kind == "f"
    }


def first_of_usual_precision(updates: Updates) -> int | None:
    """Flower sums into the first reply, so one of half precision must not be that."""
    widths = {
        index: sum(tensor.facts.item_bytes for tensor in update.tensors.values())
        for index, update in updates.items()
    }
    usual = commonest(sorted(widths.values(), reverse=True)) if widths else 0
    first = next((index for index, width in widths.items() if width >= usual), None)
    return None if first == next(iter(widths), None) else first


def weight_outliers(updates: Updates, weight_key: str) -> Problems:
    """The replies whose number of examples would drown out all the others."""
    weights = {i: u.weight for i, u in updates.items() if isinstance(u.weight, int | float)}
    return {
        index: f'gave "{weight_key}" as {weights[index]:.3g}, where the others give {usual:.3g}'
        for index, usual in outliers_among(weights).items()
        if weights[index] > OUTLIER_RATIO  # shares that an app has put there may be that uneven
    }


def norm_outliers(updates: Updates, models: Mapping[int, Tensors]) -> Problems:
    """The replies that are far further from the model, or from zero, than the others are.

    Only a reply of more than twice the model's norm is judged. That spares an ordinary step among
    clients that have converged, and it means that an ordinary round reads no array again.
    """
    norms = {index: _norm(update.tensors) for index, update in updates.items()}
    suspects = {index for index, norm in norms.items() if norm > 2 * _norm(models[index])}
    if not suspects or len(updates) <= _MIN_OTHERS:
        return {}
    steps = {index: _distance(update.tensors, models[index]) for index, update in updates.items()}
    return {
        index: f"sent an update with the norm {sizes[index]:.3g}, where the others have {usual:.3g}"
        for sizes in (norms, steps)  # an app's replies may be differences already
        for index, usual in outliers_among(sizes).items()
        if index in suspects
    }


def outliers_among(sizes: Mapping[int, float]) -> dict[int, float]:
    """For each size that is an outlier, the median of the others that are not zero."""
    ordered = sorted(size for size in sizes.values() if size > 0)
    if len(ordered) <= _MIN_OTHERS:
        return {}
    usual = statistics.median_low(ordered[:-1])  # an outlier is in the upper half, like the last
    return {index: usual for index, size in sizes.items() if size > OUTLIER_RATIO * usual}


def _norm(tensors: Tensors) -> float:
    return math.hypot(*(tensor.facts.norm for tensor in tensors.values()))


def _distance(tensors: Tensors, model: Tensors) -> float:
    return math.hypot(*(_step(tensor, model.get(key)) for key, tensor in tensors.items()))


def _step(after: Tensor, before: Tensor | None) -> float:
    if before and before.facts.norm and before.facts.shape == after.facts.shape:
        new, old = after.values(), before.values()
        if new is not None and old is not None:
            with np.errstate(all="ignore"):
                return norm_of(np.subtract(new, old, dtype=np.result_type(new, old, float)))[0]
    return after.facts.norm
