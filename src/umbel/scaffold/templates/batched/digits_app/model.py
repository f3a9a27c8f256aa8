"""A small neural network with a functional step, so that Umbel can train many clients at once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from .data import CLASSES, PIXELS, Examples

Weights = dict[str, Tensor]


def build() -> nn.Module:
    """The network, with random weights."""
    return nn.Sequential(nn.Linear(PIXELS, 64), nn.ReLU(), nn.Linear(64, CLASSES))


NETWORK = build()  # only its form is used; the weights are passed in


def initial_arrays() -> ArrayRecord:
    """The model before any training."""
    return ArrayRecord(build().state_dict())


def loss_of(weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
    """The mean loss of a batch."""
    return nn.functional.cross_entropy(torch.func.functional_call(NETWORK, weights, images), labels)


def step(weights: Weights, batch: tuple[Tensor, ...], rate: float) -> tuple[Weights, Tensor]:
    """One step of SGD. It changes nothing, draws no random numbers, and calls no `.item()`."""
    gradients, loss = torch.func.grad_and_value(loss_of)(weights, *batch)
    return {name: weights[name].sub(gradients[name], alpha=rate) for name in weights}, loss


def one_by_one(
    step: Callable[..., Any], weights: Weights, batches: Iterable[Any], /, **settings: Any
) -> tuple[Weights, Tensor]:
    """What `umbel.batched.train` computes, for a machine without Umbel."""
    losses = []
    for batch in batches:
        weights, loss = step(weights, batch, **settings)
        losses.append(loss)
    return weights, torch.stack(losses)


take_steps: Callable[..., tuple[Weights, Tensor]]
try:
    from umbel.batched import train as take_steps
except ImportError:
    take_steps = one_by_one


def train(
    arrays: ArrayRecord, examples: Examples, epochs: int, batch_size: int, learning_rate: float
) -> tuple[ArrayRecord, float]:
    """Run SGD, and return the new model with the mean loss."""
    images, labels = torch.from_numpy(examples.images), torch.from_numpy(examples.labels)
    batches = [
        (images[rows], labels[rows])
        for _ in range(epochs)
        for rows in torch.split(torch.randperm(len(labels)), batch_size)
    ]
    weights, losses = take_steps(step, arrays.to_torch_state_dict(), batches, rate=learning_rate)
    return ArrayRecord(weights), float(losses.mean())


def accuracy(arrays: ArrayRecord, examples: Examples) -> float:
    """The share of examples that the model gets right."""
    weights, images = arrays.to_torch_state_dict(), torch.from_numpy(examples.images)
    guesses = torch.func.functional_call(NETWORK, weights, images).argmax(dim=1)
    return float((guesses == torch.from_numpy(examples.labels)).float().mean())
