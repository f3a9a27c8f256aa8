"""Implements `umbel.batched.fit`. PyTorch is imported only when that is called."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from umbel.batched.training import trainers

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


def fit(
    model: "Module",
    batches: Iterable[Sequence[Any]],
    optimizer: "Optimizer",
    loss: "Callable[[Any, Any], Tensor]",
) -> "Tensor":
    """Train a model in place, with one step of the optimizer for each batch.

    This is the usual loop of `zero_grad`, `loss(model(inputs), targets).backward()` and `step`.
    Under `umbel simulate`, the steps take less time, and give the same result to rounding. It does
    not call `model.train()`, and the optimizer's parameters are left without gradients.

    Args:
        model: Any module.
        batches: Pairs of inputs and targets, as from a `DataLoader`. Each is drawn after the step
            before it. Tensors are moved to the device of the optimizer's first parameter.
        optimizer: An optimizer of the model's parameters.
        loss: Takes the model's outputs and the targets, and returns a tensor with one number.

    Returns:
        The losses of all steps in one tensor.
    """
    from umbel.batched.loop import PlainLoop, check_arguments

    check_arguments(model, batches, optimizer, loss)
    make_loop = trainers[-1].make_loop if trainers else PlainLoop
    return make_loop(model, optimizer, loss).run(batches)
