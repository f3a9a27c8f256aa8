"""A small neural network in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import nn

from .data import CLASSES, PIXELS, Examples


def build(arrays: ArrayRecord | None = None) -> nn.Module:
    """The network, with the given weights or with random ones."""
    network = nn.Sequential(nn.Linear(PIXELS, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    if arrays is not None:
        network.load_state_dict(arrays.to_torch_state_dict())
    return network


def initial_arrays() -> ArrayRecord:
    """The model before any training."""
    return ArrayRecord(build().state_dict())


def plain_loop(model: nn.Module, batches: Any, optimizer: Any, loss: Any) -> torch.Tensor:
    """What `umbel.batched.fit` computes, for a machine without Umbel."""
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        losses.append(loss(model(inputs), targets))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


fit: Callable[..., torch.Tensor]
try:
    from umbel.batched import fit  # the same loop, which a simulation runs faster
except ImportError:
    fit = plain_loop


def train(
    arrays: ArrayRecord, examples: Examples, epochs: int, batch_size: int, learning_rate: float
) -> tuple[ArrayRecord, float]:
    """Run SGD, and return the new model with the mean loss."""
    network = build(arrays)
    images, labels = torch.from_numpy(examples.images), torch.from_numpy(examples.labels)
    batches = [
        (images[rows], labels[rows])
        for _ in range(epochs)
        for rows in torch.split(torch.randperm(len(labels)), batch_size)
    ]
    optimizer = torch.optim.SGD(network.parameters(), lr=learning_rate)
    losses = fit(network, batches, optimizer, nn.CrossEntropyLoss())
    return ArrayRecord(network.state_dict()), float(losses.mean())


@torch.no_grad()
def accuracy(arrays: ArrayRecord, examples: Examples) -> float:
    """The share of examples that the model gets right."""
    guesses = build(arrays)(torch.from_numpy(examples.images)).argmax(dim=1)
    return float((guesses == torch.from_numpy(examples.labels)).float().mean())
