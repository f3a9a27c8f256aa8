"""A client's PyTorch training loop, which the simulator runs faster than a plain one."""

from umbel.batched.fitting import fit
from umbel.batched.training import Batch, Step, Weights, train

__all__ = ["Batch", "Step", "Weights", "fit", "train"]
