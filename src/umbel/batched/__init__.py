"""Train many simulated clients at once, by giving a functional PyTorch step."""

from umbel.batched.training import Batch, Step, Weights, train

__all__ = ["Batch", "Step", "Weights", "train"]
