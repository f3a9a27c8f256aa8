"""`tiny`'s training as a pure step, for `umbel.batched`."""

import torch
from torch import Tensor

from workloads.task import build_model

Weights = dict[str, Tensor]

_MODEL = build_model("tiny")


def _loss(weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
    scores = torch.func.functional_call(_MODEL, weights, images)
    return torch.nn.functional.cross_entropy(scores, labels)


def step(weights: Weights, batch: tuple[Tensor, ...]) -> tuple[Weights, Tensor]:
    """One step of SGD."""
    gradients, loss = torch.func.grad_and_value(_loss)(weights, *batch)
    return {name: weights[name].sub(gradients[name], alpha=0.05) for name in weights}, loss
