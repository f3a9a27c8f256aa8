"""The losses for training: cross-entropy for class scores, and otherwise squared error."""

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.models.activations import IDENTITY
from umbel.splitting.models.network import DenseNetwork, log_softmax


def gives_logits(network: DenseNetwork, has_classes: bool) -> bool:
    """Return whether the network's scores are logits, and so are trained with cross-entropy."""
    is_bare = network.layers[-1].activation == IDENTITY and network.sizes[-1] > 1
    return network.head is not None or (has_classes and is_bare)


def loss_and_gradient(scores: Floats, targets: Floats, are_logits: bool) -> tuple[float, Floats]:
    """Return the loss summed over the examples, and its gradient with respect to the scores."""
    if not are_logits:
        return float(np.square(scores - targets).sum() / 2), scores - targets
    logs = log_softmax(scores)
    return float(-(targets * logs).sum()), np.exp(logs) - targets
