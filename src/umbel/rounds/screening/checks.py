"""The checks that a reply can fail.

Each describes a problem as what the client did, such as "sent no arrays", so that the client's name
can go in front.
"""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from umbel.flower.codec.arrays import norm_of
from umbel.flower.codec.content import is_valid_weight
from umbel.flower.codec.updates import Tensor, Tensors, Update

Problems = dict[int, str]
"""What is wrong with each reply that fails a check, by the reply's index."""
Updates = Mapping[int, Update]
Layout = frozenset[tuple[str, tuple[int, ...] | None, bool]]
"""For each array: its key, its shape, and whether it is complex."""

OUTLIER_RATIO = 1e5
"""A value is an outlier if it is this many times the median.

Honest sites differ by a factor of a thousand and more, while a fault is off by about a million.
"""

_NORM_ERROR = 1e-3  # relative; a norm may have been summed in float32
_MIN_OTHERS = 3  # with fewer other replies, the median may itself be the outlier
_T = TypeVar("_T", bound=Hashable)


def most_common_of(values: Iterable[_T]) -> _T:
    """Return the most frequent value, or in a tie the one that comes first."""
    return Counter(values).most_common(1)[0][0]


def is_newly_not_finite(after: Tensor, before: Tensor | None) -> bool:
    """Whether an array has NaN or infinity where it had none. A mask may always have had some."""
    if after.summary.is_finite:
        return False
    if before is None or before.summary.is_finite or before.summary.shape != after.summary.shape:
        return True
    new, old = after.values(), before.values()
    assert new is not None
    assert old is not None
    return bool((~np.isfinite(new) & (new != old) & ~(np.isnan(new) & np.isnan(old))).any())


def weight_problem(update: Update, weight_key: str, loss_key: str | None) -> str | None:
    """Check that the numbers by which a reply is weighted are finite and not negative."""
    for key, value in (weight_key, update.weight), (loss_key, update.metrics.get(loss_key or "")):
        if isinstance(value, int | float) and not is_valid_weight(value):
            return f'gave "{key}" as {value}'
    return None


def value_problem(update: Update, sent: Sequence[Tensors]) -> str | None:
    """Check for NaN or infinity that was not already in the records that the client was `sent`."""
    for record in update.records.values():
        for key, tensor in record.items():
            if tensor.summary.is_finite:
                continue
            if all(is_newly_not_finite(tensor, model.get(key)) for model in (*sent, {})):
                return f'sent NaN or infinity in "{key}"'
    return None


def record_problems(updates: Updates, weight_key: str) -> Problems:
    """Find the replies without a single weight, or with other records than most replies have.

    Flower's consistency check would end the run over these. If no reply has a weight, the mistake
    is the app's, and Flower is left to report it.
    """
    weighted = [update for update in updates.values() if update.weight is not None]
    if not weighted:
        return {}
    usual = most_common_of(update.record_names for update in weighted)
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
    """Find the replies without the loss by which QFedAvg weights them, unless all lack it."""
    lacking = [i for i, u in updates.items() if not is_valid_weight(u.metrics.get(loss_key))]
    if len(lacking) == len(updates):
        return {}
    return dict.fromkeys(lacking, f'gave no number as "{loss_key}"')


def layout_of(tensors: Tensors, *, with_shapes: bool = True) -> Layout:
    """Return what must agree between records that are averaged.

    Of an array's type, only whether it is complex counts, since averaging turns integers into
    floats.
    """
    if not with_shapes:
        return frozenset((key, (), False) for key in tensors)
    return frozenset((key, t.summary.shape, t.summary.kind == "c") for key, t in tensors.items())


def layout_problems(found: Mapping[int, Layout], expected: Layout) -> Problems:
    """Find the replies whose layout is not the expected one, and say how it differs."""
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
    """Find the replies with integers where the model and most other replies have floats.

    The legacy API sums into the first reply's arrays, which would then truncate the mean.
    """
    integers = {
        index: [
            key for key, tensor in update.tensors.items() if tensor.summary.kind in tuple("biu")
        ]
        for index, update in updates.items()
    }
    senders = Counter(key for keys in integers.values() for key in keys)
    return {
        index: f'sent "{key}" as integers, unlike the others'
        for index, keys in integers.items()
        for key in keys
        if 2 * senders[key] < len(updates)
        and key in models[index]
        and models[index][key].summary.kind == "f"
    }


def first_of_usual_precision(updates: Updates) -> int | None:
    """Return the index of the reply that should come first, or None if the order will do.

    Flower sums into the first reply's arrays, so a reply of lower precision must not be first.
    """
    widths = {
        index: sum(tensor.summary.item_bytes for tensor in update.tensors.values())
        for index, update in updates.items()
    }
    usual = most_common_of(sorted(widths.values(), reverse=True)) if widths else 0
    first = next((index for index, width in widths.items() if width >= usual), None)
    return None if first == next(iter(widths), None) else first


def weight_outliers(updates: Updates, weight_key: str) -> Problems:
    """Find the replies whose number of examples would outweigh all the others by far."""
    weights = {i: u.weight for i, u in updates.items() if isinstance(u.weight, int | float)}
    return {
        index: f'gave "{weight_key}" as {weights[index]:.3g}, where the others give {usual:.3g}'
        for index, usual in outliers_among(weights).items()
        # An app may weight by fractions, which can be that uneven without a fault.
        if weights[index] > OUTLIER_RATIO
    }


def norm_outliers(updates: Updates, models: Mapping[int, Tensors]) -> Problems:
    """Find the replies that are much further from the model, or from zero, than the others are.

    Only a reply of more than twice the model's norm can be an outlier. That spares an ordinary step
    among clients that have converged, and it means that an ordinary round reads no array again.
    """
    norms = {index: _norm(update.tensors) for index, update in updates.items()}
    suspects = {index for index, norm in norms.items() if norm > 2 * _norm(models[index])}
    if not suspects or len(updates) <= _MIN_OTHERS:
        return {}
    steps = {}
    if _may_step_too_far(updates, models, suspects):
        steps = {index: _distance(u.tensors, models[index]) for index, u in updates.items()}
    return {
        index: f"sent an update with the norm {sizes[index]:.3g}, where the others have {usual:.3g}"
        for sizes in (norms, steps)  # an app's replies may be differences already
        for index, usual in outliers_among(sizes).items()
        if index in suspects
    }


def _may_step_too_far(updates: Updates, models: Mapping[int, Tensors], suspects: set[int]) -> bool:
    """Whether the norms alone leave it open that a suspect's step is an outlier.

    They mostly do not, and that saves reading every reply while, say, a count of batches doubles.
    """
    longest = max(_norm(updates[index].tensors) + _norm(models[index]) for index in suspects)
    least = sorted(_least_distance(u.tensors, models[index]) for index, u in updates.items())
    return longest > OUTLIER_RATIO * statistics.median_low(least[:-1]) / 2


def _least_distance(tensors: Tensors, model: Tensors) -> float:
    """Return a lower bound of `_distance`, from the triangle inequality."""
    pairs = ((t.summary, model[key].summary) for key, t in tensors.items() if key in model)
    norms = ((new.norm, old.norm) for new, old in pairs if new.shape == old.shape)
    return math.hypot(*(max(0.0, abs(new - old) - _NORM_ERROR * old) for new, old in norms))


def outliers_among(sizes: Mapping[int, float]) -> dict[int, float]:
    """Map the index of each outlier to the median of the other sizes that are not zero."""
    ordered = sorted(size for size in sizes.values() if size > 0)
    if len(ordered) <= _MIN_OTHERS:
        return {}
    # An outlier is in the upper half, so dropping the largest size gives the median of its others.
    usual = statistics.median_low(ordered[:-1])
    return {index: usual for index, size in sizes.items() if size > OUTLIER_RATIO * usual}


def _norm(tensors: Tensors) -> float:
    return math.hypot(*(tensor.summary.norm for tensor in tensors.values()))


def _distance(tensors: Tensors, model: Tensors) -> float:
    return math.hypot(*(_step(tensor, model.get(key)) for key, tensor in tensors.items()))


def _step(after: Tensor, before: Tensor | None) -> float:
    """Return the norm of an array's change, or of the array itself if there is none to compare."""
    if before and before.summary.norm and before.summary.shape == after.summary.shape:
        new, old = after.values(), before.values()
        if new is not None and old is not None:
            with np.errstate(all="ignore"):
                return norm_of(np.subtract(new, old, dtype=np.result_type(new, old, float)))[0]
    return after.summary.norm
