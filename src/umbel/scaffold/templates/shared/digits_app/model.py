"""Softmax regression in numpy."""

import numpy as np
from flwr.app import Array, ArrayRecord

from .data import CLASSES, PIXELS, Examples


def initial_arrays() -> ArrayRecord:
    """The model before any training."""
    weight, bias = np.zeros((PIXELS, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    return ArrayRecord({"weight": Array(weight), "bias": Array(bias)})


def train(
    arrays: ArrayRecord, examples: Examples, epochs: int, batch_size: int, learning_rate: float
) -> tuple[ArrayRecord, float]:
    """Run SGD, and return the new model with the mean loss."""
    weight, bias = arrays["weight"].numpy(), arrays["bias"].numpy()
    losses = []
    for _ in range(epochs):
        order = np.random.permutation(len(examples.labels))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            images, truth = examples.images[rows], np.eye(CLASSES)[examples.labels[rows]]
            logits = images @ weight + bias
            log_odds = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            losses.append(-(truth * log_odds).sum() / len(rows))
            gradient = (np.exp(log_odds) - truth) / len(rows)
            weight -= learning_rate * images.T @ gradient
            bias -= learning_rate * gradient.sum(axis=0)
    return ArrayRecord({"weight": Array(weight), "bias": Array(bias)}), float(np.mean(losses))


def accuracy(arrays: ArrayRecord, examples: Examples) -> float:
    """The share of examples that the model gets right."""
    logits = examples.images @ arrays["weight"].numpy() + arrays["bias"].numpy()
    return float(np.mean(logits.argmax(axis=1) == examples.labels))
