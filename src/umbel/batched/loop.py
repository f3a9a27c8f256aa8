"""The plain training loop, which defines what `fit` computes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Loss = Callable[[Any, Any], Tensor]


def check_arguments(model: object, batches: object, optimizer: object, loss: object) -> None:
    """Raise a `TypeError` that names the first of `fit`'s arguments that is of the wrong kind."""
    are_batches = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    for name, value, is_right, wanted in (
        ("model", model, isinstance(model, nn.Module), "a torch.nn.Module"),
        ("batches", batches, are_batches and not isinstance(batches, Tensor), "a list of pairs"),
        ("optimizer", optimizer, hasattr(optimizer, "param_groups"), "one from torch.optim"),
        ("loss", loss, callable(loss) and not isinstance(loss, type), "a function or a module"),
    ):
        if not is_right:
            kind = "a class" if isinstance(value, type) else f"of type {type(value).__name__}"
            raise TypeError(f"fit's argument `{name}` is {kind}; give {wanted}")


class PlainLoop:
    """One call of `fit`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, loss: Loss) -> None:
        self.model, self.optimizer, self.loss = model, optimizer, loss
        self.device: torch.device = next(
            parameter.device for group in optimizer.param_groups for parameter in group["params"]
        )

    def run(self, batches: Iterable[Sequence[Any]]) -> Tensor:
        """Take a step for each batch, and return the losses."""
        losses = []
        for batch in batches:
            if not (isinstance(batch, tuple | list) and len(batch) == 2):
                size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
                raise TypeError(
                    f"a batch is a {type(batch).__name__}{size}; give a pair (inputs, targets)"
                )
            losses.append(self.step(self._moved(batch[0]), self._moved(batch[1])))
        self.drop_gradients()
        return torch.stack(losses) if losses else torch.empty(0, device=self.device)

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Take one step, and return its loss."""
        is_usual = getattr(self.optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
        if is_usual:
            self.drop_gradients()  # the same, without its overhead
        else:
            self.optimizer.zero_grad()
        loss = self.loss_of(self.model(inputs), targets)
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        if is_usual:  # as after a faster step. Another `zero_grad` may need them.
            self.drop_gradients()
        return loss.detach()

    def loss_of(self, outputs: Any, targets: Any) -> Tensor:
        """Call the app's loss, and return a tensor with no dimensions."""
        loss = self.loss(outputs, targets)
        if not isinstance(loss, Tensor):
            raise TypeError(f"fit's loss has returned a {type(loss).__name__}; return a tensor")
        if loss.numel() != 1:
            raise ValueError(f"fit's loss has returned {loss.numel()} numbers; return their mean")
        return loss.reshape(()) if loss.dim() else loss

    def drop_gradients(self) -> None:
        """Free the gradients of the optimizer's parameters."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _moved(self, part: Any) -> Any:
        if not isinstance(part, Tensor) or part.device == self.device:
            return part
        if not (part.is_cpu and self.device.type == "cuda"):
            return part.to(self.device)
        # A blocking copy would wait for all earlier steps. CUDA reads ordinary memory before it
        # returns, but pinned memory only later, when the app may have filled it again.
        return (part.clone() if part.is_pinned() else part).to(self.device, non_blocking=True)
