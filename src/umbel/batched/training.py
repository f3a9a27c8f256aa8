"""`umbel.batched.train`. It imports PyTorch only when it is called."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
Batch = tuple["Tensor", ...]
Trained = tuple[Weights, "Tensor"]
Step = Callable[..., Trained]


class Lesson(NamedTuple):
    """All that one client has to train."""

    step: Step
    weights: Weights
    batches: list[Batch]
    settings: dict[str, Any]


teachers: list[Callable[[Lesson], Trained]] = []
"""A simulator's worker puts itself here, to be given every lesson."""


def train(
    step: Step,
    weights: "Mapping[str, Tensor]",
    batches: "Iterable[Sequence[Tensor]]",
    /,
    **settings: Any,
) -> Trained:
    """Call `weights, loss = step(weights, batch, **settings)` for each batch.

    Under `umbel simulate`, the steps of many clients are taken together by `torch.vmap`. Anywhere
    else, this is a plain loop.

    Args:
        step: A pure function, and the same object for all clients.
        weights: The tensors that the step changes, by name. An optimizer's state may be among
            them. They are left as they are.
        batches: Each is a tuple of tensors, such as inputs and labels. All are drawn before the
            first step. Their number and their sizes may differ between clients.
        settings: Whatever else the step takes. Only clients with equal settings are joined.

    Returns:
        The last weights, and the losses of all steps in one tensor.
    """
    import torch

    own = {name: _tensor(value, f'weight "{name}"').clone() for name, value in weights.items()}
    lesson = Lesson(step, own, [_batch(batch) for batch in batches], settings)
    if not lesson.batches:
        return own, torch.empty(0)
    return teachers[-1](lesson) if teachers else train_plainly(lesson)


def train_plainly(lesson: Lesson) -> Trained:
    """One client, step by step."""
    import torch

    weights, losses = lesson.weights, []
    for batch in lesson.batches:
        result = lesson.step(weights, batch, **lesson.settings)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise TypeError("the step must return the new weights, as a dict, and the loss")
        weights = dict(result[0])
        losses.append(torch.as_tensor(result[1]).detach())
    return weights, torch.stack(losses)


def _batch(batch: "Sequence[Tensor]") -> Batch:
    if not isinstance(batch, tuple | list):
        raise TypeError(f"a batch is a {type(batch).__name__}; give a tuple, such as (x, y)")
    return tuple(_tensor(part, "a part of a batch") for part in batch)


def _tensor(value: object, name: str) -> "Tensor":
    import torch

    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; give a torch.Tensor")
    return value.detach() if value.requires_grad else value
