"""Implements `umbel.batched.train`. PyTorch is imported only when that is called."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from umbel.batched.loop import Loss, PlainLoop

Weights = dict[str, "Tensor"]
Batch = tuple["Tensor", ...]
Trained = tuple[Weights, "Tensor"]
"""The last weights, and the loss of each step."""
Step = Callable[..., Trained]


class TrainingRequest(NamedTuple):
    """The arguments of one client's call of `train`."""

    step: Step
    weights: Weights
    batches: list[Batch]
    settings: dict[str, Any]


class Trainer(Protocol):
    """What a simulator does in place of the plain loops."""

    def train(self, request: TrainingRequest) -> Trained:
        """Do what `train_alone` does."""

    def make_loop(self, model: "Module", optimizer: "Optimizer", loss: "Loss") -> "PlainLoop":
        """Return the loop for a call of `fit`."""


trainers: list[Trainer] = []
"""A simulator's worker adds itself here. `fit` and `train` use the last."""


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
    request = TrainingRequest(step, own, [_batch(batch) for batch in batches], settings)
    if not request.batches:
        return own, torch.empty(0)
    return trainers[-1].train(request) if trainers else train_alone(request)


def train_alone(request: TrainingRequest) -> Trained:
    """Train one client in a plain loop, step by step."""
    import torch

    weights, losses = request.weights, []
    for batch in request.batches:
        result = request.step(weights, batch, **request.settings)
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
