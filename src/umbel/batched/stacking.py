"""Takes the training steps of several clients at once, with `torch.vmap`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from umbel.batched.training import Batch, Trained, TrainingRequest, Weights

_Signature = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]
"""The shape, the type and the device of each tensor. Tensors can be stacked if these agree."""


def stacking_key(request: TrainingRequest) -> object:
    """Return a key that is equal for requests that can be trained together."""
    settings = tuple((name, type(value), value) for name, value in request.settings.items())
    key = (request.step, settings, tuple(request.weights), _signature(request.weights.values()))
    try:
        hash(key)
    except TypeError:
        return id(request)
    return key


def train_together(requests: Sequence[TrainingRequest]) -> list[Trained]:
    """Train requests that have the same `stacking_key`, each as if it were alone.

    Nothing is padded or masked, so any step works. Each call of `vmap` takes all clients whose next
    batch has the same shape, and the largest such set goes first. So the full batches of unequal
    data sets are taken together, and then the last, shorter ones, size by size.
    """
    step = torch.vmap(partial(requests[0].step, **requests[0].settings))
    weights = [request.weights for request in requests]
    losses: list[list[torch.Tensor]] = [[] for _ in requests]
    waiting: dict[_Signature, list[int]] = defaultdict(list)
    for client, request in enumerate(requests):
        waiting[_signature(request.batches[0])].append(client)
    while waiting:
        signature = max(waiting, key=lambda signature: len(waiting[signature]))
        runs = {c: _run_length(requests[c].batches, len(losses[c])) for c in waiting.pop(signature)}
        # Longest run first, so that the clients that continue are always at the head of the stack.
        clients = sorted(runs, key=lambda client: -runs[client])
        stack = {name: _stack([weights[c][name] for c in clients]) for name in weights[clients[0]]}
        for taken in range(1, runs[clients[0]] + 1):
            batches = (requests[c].batches[len(losses[c])] for c in clients)
            stack, loss = step(stack, tuple(map(_stack, zip(*batches, strict=True))))
            for client, own in zip(clients, loss.detach().unbind(), strict=False):
                losses[client].append(own)
            while clients and runs[clients[-1]] == taken:
                client = clients.pop()
                weights[client] = _row(stack, len(clients))
                if rest := requests[client].batches[len(losses[client]) :]:
                    waiting[_signature(rest[0])].append(client)
            stack = {name: _head(tensor, len(clients)) for name, tensor in stack.items()}
    return [(own, torch.stack(steps)) for own, steps in zip(weights, losses, strict=True)]


def _signature(tensors: Iterable[torch.Tensor]) -> _Signature:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _run_length(batches: Sequence[Batch], start: int) -> int:
    """Count the batches in a row, from `start` on, that have the same signature."""
    signature, end = _signature(batches[start]), start + 1
    while end < len(batches) and _signature(batches[end]) == signature:
        end += 1
    return end - start


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack one tensor of each client.

    A lone client's tensor is stacked twice. Kernels round differently for a stack of one than for
    any larger stack, and a result must not depend on how many clients were trained together.
    """
    return torch.stack([*tensors, *tensors] if len(tensors) == 1 else list(tensors))


def _head(stack: torch.Tensor, count: int) -> torch.Tensor:
    """Keep the first `count` clients of a stack."""
    return _stack([stack[0]]) if count == 1 else stack[:count]


def _row(stack: Weights, index: int) -> Weights:
    """Copy one client's weights out of a stack, so that the stack can be freed."""
    return {
        name: tensor[index].clone(memory_format=torch.contiguous_format)
        for name, tensor in stack.items()
    }
