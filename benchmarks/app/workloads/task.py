"""The models, and each client's share of Fashion-MNIST."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from workloads.resnet import resnet18


def build_model(workload: str) -> nn.Module:
    """Build a new model for one of the workloads that train."""
    if workload.startswith("resnet"):
        return resnet18()
    if workload == "tiny":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    width = 16 if workload == "cnn" else 32
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def initial_weights(workload: str) -> dict[str, torch.Tensor]:
    """Return the initial weights. Those of `large` are 44.8 MB, and those of `medium` 20 MB."""
    torch.manual_seed(0)
    if workload == "large":
        return {f"layer{i}": torch.randn(186_667) for i in range(60)}
    if workload == "medium":
        return {f"layer{i}": torch.randn(250_000) for i in range(20)}
    if workload == "idle":  # the model of `tiny`, which its clients do not train
        return build_model("tiny").state_dict()
    if workload in ("empty", "personal"):
        return {"layer": torch.zeros(10)}
    return build_model(workload).state_dict()


def examples_and_batch(workload: str, client: int) -> tuple[int, int]:
    """Return the number of images that a client has, and its batch size."""
    if workload == "tiny":
        return 20 + client * 7919 % 181, 20
    if workload == "cnn":
        return 600, 20
    if workload == "resnet":
        return 500, 32
    if workload == "largest":
        return 2048, 2048
    return 2048, (32, 1024, 2048)[client % 3]


@cache
def _dataset(folder: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    return np.load(Path(folder, "images.npy")), np.load(Path(folder, "labels.npy"))


def load_share(folder: str, client: int, examples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a client's images and labels."""
    images, labels = _dataset(folder)
    start = client * examples % (len(images) - examples)
    share = slice(start, start + examples)
    return torch.from_numpy(images[share]).float() / 255, torch.from_numpy(labels[share]).long()
