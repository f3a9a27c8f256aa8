"""The loop of `fit` in a simulation. For each step, it takes the shortest way that is right.

A small model's step is mostly the overhead of Python, autograd and the optimizer. Stacking clients
would share that, but could not run each client's own code. So it is cut for each client instead.
Only what a client's own call holds decides the way, so no result depends on the worker.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from umbel.batched.chain import chain_of, may_walk, walk
from umbel.batched.channels_last import ChannelsLast, poolings_to_reorder
from umbel.batched.dense import dense_gradients, dense_layers, is_cross_entropy, is_labelled_batch
from umbel.batched.loop import Loss, PlainLoop
from umbel.batched.updates import Updates, optimizer_obstacle


class FastLoop(PlainLoop):
    """`report` is given the reason whenever a step is that of the plain loop."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, loss: Loss, report: Callable[[str], None]
    ) -> None:
        super().__init__(model, optimizer, loss)
        self._report = report
        self._updates = Updates(optimizer)
        self._ones: dict[torch.dtype, Tensor] = {}
        self._may_be_dense = True
        # DistributedDataParallel has hooks in the graph that Python cannot see.
        self._may_be_chain = not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        self._poolings: int | None = None
        """How many to compute in channels-last order; None before the first forward pass."""

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Take one step, and return its loss."""
        # All is checked for each step, since the code that makes the batches may change anything.
        if obstacle := optimizer_obstacle(self.optimizer) or _mode_obstacle():
            self._report(obstacle)
            return super().step(inputs, targets)
        self._updates.begin_step()
        if self._may_be_dense and (loss := self._dense_step(inputs, targets)) is not None:
            return loss
        self._may_be_dense = False
        order = ChannelsLast(self._poolings) if self._poolings else None
        loss = self._step_with_graph(inputs, targets, order)
        if order:
            order.restore_kept()
        return loss

    def _dense_step(self, inputs: Any, targets: Any) -> Tensor | None:
        if not (is_cross_entropy(self.loss) and is_labelled_batch(inputs, targets)):
            return None
        if not (layers := dense_layers(self.model, inputs.dim(), self._updates.groups)):
            return None
        with torch._C._InferenceMode(True):
            loss, products = dense_gradients(layers, inputs, targets, self._one(inputs))
            self._updates.end_step(products)
        return loss

    def _step_with_graph(self, inputs: Any, targets: Any, order: ChannelsLast | None) -> Tensor:
        hooks_before = RemovableHandle.next_id  # it counts every hook that is registered
        loss = self._forward(inputs, targets, order)
        self._may_be_chain = (
            self._may_be_chain
            and RemovableHandle.next_id == hooks_before
            and not (isinstance(inputs, Tensor) and inputs.requires_grad)
            and type(loss) is Tensor
        )
        links = chain_of(loss) if self._may_be_chain else None
        if links and may_walk(links, self._updates.groups):
            with torch.no_grad():
                self._updates.end_step(walk(links, self._one(loss)))
        else:
            self._may_be_chain = False
            # For a GPU, autograd would hand the work to another thread, and wait for that.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()  # type: ignore[no-untyped-call]
            with torch.no_grad():
                self._updates.end_step([])
        return loss.detach()

    def _forward(self, inputs: Any, targets: Any, order: ChannelsLast | None) -> Tensor:
        """The first pass shows whether the later ones would be faster in channels-last order."""
        if order:
            with order:
                return self.loss_of(self.model(inputs), targets)
        outputs = self.model(inputs)
        if self._poolings is None:
            self._poolings = poolings_to_reorder(outputs) if self._has_images() else 0
        return self.loss_of(outputs, targets)

    def _has_images(self) -> bool:
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return self.device.type == "cpu" and any(p.dim() == 4 for p in parameters)

    def _one(self, like: Tensor) -> Tensor:
        """The gradient with which a backward pass starts."""
        one = self._ones.get(like.dtype)
        if one is None or one.device != like.device:
            one = self._ones[like.dtype] = like.new_ones(())
        return one


def _mode_obstacle() -> str | None:
    if torch._C._is_any_autocast_enabled():
        return "it trains under autocast"
    if torch.is_anomaly_enabled():
        return "autograd is looking for anomalies"
    return None if torch.is_grad_enabled() else "gradients are turned off"
