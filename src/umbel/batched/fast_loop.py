"""The loop of `fit` in a simulation. For each step, it takes the shortest way that is right.

A small model's step is mostly the overhead of Python, autograd and the optimizer. Stacking clients
would share that, but could not run each client's own code. So it is cut for each client instead.
Only what a client's own call holds decides the way, so no result depends on the worker.

The gradients come from `sequential.py` if the model needs no graph, else from `chain.py` if its
graph has no branches, and else from autograd. `updates.py` applies them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from umbel.batched.chain import chain_of, may_walk, walk
from umbel.batched.channels_last import ChannelsLast, poolings_to_reorder
from umbel.batched.layers import KnownLayer
from umbel.batched.loop import Loss, PlainLoop
from umbel.batched.sequential import (
    is_cross_entropy,
    is_labelled_batch,
    layers_of,
    loss_and_gradients,
)
from umbel.batched.updates import Updates, optimizer_obstacle

_READY_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


class FastLoop(PlainLoop):
    """`report` is given the reason whenever a step is that of the plain loop."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, loss: Loss, report: Callable[[str], None]
    ) -> None:
        super().__init__(model, optimizer, loss)
        self._report = report
        self._updates = Updates(optimizer)
        self._ones: dict[torch.dtype, Tensor] = {}
        self._has_ready_batches = False
        self._layers: list[KnownLayer] | None = None
        """A known model's layers. Empty once a step has needed a graph; None at first."""
        self._dimensions = 0
        """How many the inputs had when `_layers` was found."""
        self._hooks_before = RemovableHandle.next_id
        """This counts every hook that is registered, as on a tensor in the graph."""
        # DistributedDataParallel has hooks in the graph that Python cannot see.
        self._may_be_chain = not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        self._poolings: int | None = None
        """How many to compute in channels-last order; None before the first forward pass."""

    def run(self, batches: Iterable[Sequence[Any]]) -> Tensor:
        """Take a step for each batch, and return the losses."""
        self._has_ready_batches = _are_ready(batches)
        return super().run(batches)

    def step(self, inputs: Any, targets: Any) -> Tensor:
        """Take one step, and return its loss."""
        dimensions = inputs.dim() if is_labelled_batch(inputs, targets) else 0
        # The app's code may change anything, so all is checked again if any of it may have run.
        if not (self._layers and self._has_ready_batches and dimensions == self._dimensions):
            if obstacle := optimizer_obstacle(self.optimizer) or _mode_obstacle():
                self._layers = []
                self._report(obstacle)
                return super().step(inputs, targets)
            self.drop_gradients()
            self._layers, self._dimensions = self._known_layers(dimensions), dimensions
        if self._layers:
            with torch._C._InferenceMode(True):
                loss, found = loss_and_gradients(self._layers, inputs, targets, self._one(inputs))
                self._updates.apply(found)
            return loss
        order = ChannelsLast(self._poolings) if self._poolings else None
        loss = self._step_with_graph(inputs, targets, order)
        if order:
            order.restore_kept()
        return loss

    def _known_layers(self, dimensions: int) -> list[KnownLayer]:
        if self._layers == [] or not is_cross_entropy(self.loss):
            return []
        self._updates.read_settings()
        return layers_of(self.model, dimensions, self._updates.rates)

    def _step_with_graph(self, inputs: Any, targets: Any, order: ChannelsLast | None) -> Tensor:
        loss = self._forward(inputs, targets, order)
        self._may_be_chain = (
            self._may_be_chain
            and RemovableHandle.next_id == self._hooks_before
            and not (isinstance(inputs, Tensor) and inputs.requires_grad)
            and type(loss) is Tensor
        )
        links = chain_of(loss) if self._may_be_chain else None
        self._updates.read_settings()
        if links and may_walk(links, self._updates.rates):
            with torch.no_grad():
                self._updates.apply(walk(links, self._one(loss)))
        else:
            self._may_be_chain = False
            # For a GPU, autograd would hand the work to another thread, and wait for that.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()  # type: ignore[no-untyped-call]
            with torch.no_grad():
                self._updates.apply_stored()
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


def _are_ready(batches: Any) -> bool:
    """Whether drawing the batches runs none of the app's code."""
    if type(batches) is zip:
        return all(type(source) in _READY_ITERATORS for source in batches.__reduce__()[1])
    return type(batches) in (list, tuple)


def _mode_obstacle() -> str | None:
    if torch._C._is_any_autocast_enabled():
        return "it trains under autocast"
    if torch.is_anomaly_enabled():
        return "autograd is looking for anomalies"
    return None if torch.is_grad_enabled() else "gradients are turned off"
