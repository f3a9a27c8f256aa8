"""Takes the steps of several clients at once, with `torch.vmap`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from umbel.batched.training import Batch, Lesson, Trained, Weights

_Form = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]


def likeness(lesson: Lesson) -> object:
    """Lessons can be joined if this is equal."""
    settings = tuple((name, type(value), value) for name, value in lesson.settings.items())
    key = (lesson.step, settings, tuple(lesson.weights), _form(lesson.weights.values()))
    try:
        hash(key)
    except TypeError:
        return id(lesson)
    return key


def train_together(lessons: Sequence[Lesson]) -> list[Trained]:
    """Train lessons that are alike, each as if it were alone.

    Nothing is padded or masked, so any step works. Each call of `vmap` takes all clients whose
    next batch has the same shape, and the largest such set goes first. So the full batches of
    unequal data sets are taken together, and then the last ones, size by size.
    """
    step = torch.vmap(partial(lessons[0].step, **lessons[0].settings))
    weights = [lesson.weights for lesson in lessons]
    losses: list[list[torch.Tensor]] = [[] for _ in lessons]
    waiting: dict[_Form, list[int]] = defaultdict(list)
    for client, lesson in enumerate(lessons):
        waiting[_form(lesson.batches[0])].append(client)
    while waiting:
        form = max(waiting, key=lambda form: len(waiting[form]))
        runs = {c: _run_length(lessons[c].batches, len(losses[c])) for c in waiting.pop(form)}
        # Longest first, so that those who go on are always the head of the stack.
        clients = sorted(runs, key=lambda client: -runs[client])
        stack = {name: _stack([weights[c][name] for c in clients]) for name in weights[clients[0]]}
        for taken in range(1, runs[clients[0]] + 1):
            batches = (lessons[c].batches[len(losses[c])] for c in clients)
            stack, loss = step(stack, tuple(map(_stack, zip(*batches, strict=True))))
            for client, own in zip(clients, loss.detach().unbind(), strict=False):
                losses[client].append(own)
            while clients and runs[clients[-1]] == taken:
                client = clients.pop()
                weights[client] = _row(stack, len(clients))
                if rest := lessons[client].batches[len(losses[client]) :]:
                    waiting[_form(rest[0])].append(client)
            stack = {name: _head(tensor, len(clients)) for name, tensor in stack.items()}
    return [(own, torch.stack(steps)) for own, steps in zip(weights, losses, strict=True)]


def _form(tensors: Iterable[torch.Tensor]) -> _Form:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _run_length(batches: Sequence[Batch], start: int) -> int:
    form, end = _form(batches[start]), start + 1
    while end < len(batches) and _form(batches[end]) == form:
        end += 1
    return end - start


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A lone client is doubled. Kernels round differently for one, and alike for any more."""
    return torch.stack([*tensors, *tensors] if len(tensors) == 1 else list(tensors))


def _head(stack: torch.Tensor, count: int) -> torch.Tensor:
    return _stack([stack[0]]) if count == 1 else stack[:count]


def _row(stack: Weights, index: int) -> Weights:
    """A copy, so that the stack can be freed."""
    return {
        name: tensor[index].clone(memory_format=torch.contiguous_format)
        for name, tensor in stack.items()
    }
