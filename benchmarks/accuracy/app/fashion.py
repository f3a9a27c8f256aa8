"""An ordinary Flower app: FedAvg of a 784-128-10 perceptron, on unequal shares of Fashion-MNIST."""

from functools import cache
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PIXELS, HIDDEN, CLASSES = 784, 128, 10
PIXEL_MEAN, PIXEL_DEVIATION = 72.9, 90.0  # of the training set
BATCH = 20
CONCENTRATION = 0.3  # of the Dirichlet distribution that divides each class among the clients

client, server = ClientApp(), ServerApp()


@cache
def _load(folder: str, name: str) -> NDArray[np.uint8]:
    return np.asarray(np.load(Path(folder, f"{name}.npy"), mmap_mode="r"))


@cache
def _shares(folder: str, clients: int, seed: int) -> list[NDArray[np.intp]]:
    """The indices of each client's examples."""
    labels, rng = _load(folder, "labels"), np.random.default_rng(seed)
    owners = np.empty(len(labels), np.intp)
    for label in range(CLASSES):
        rows = np.flatnonzero(labels == label)
        owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet([CONCENTRATION] * clients))
    return [np.flatnonzero(owners == owner) for owner in range(clients)]


def _scaled(images: NDArray[np.uint8]) -> Floats:
    scaled = np.subtract(images.reshape(-1, PIXELS), PIXEL_MEAN, dtype=np.float32)
    scaled *= 1 / PIXEL_DEVIATION
    return scaled


def _step(weights: list[Floats], images: Floats, labels: NDArray[np.uint8], rate: float) -> float:
    """Take one step of SGD in place, and return the sum of the batch's losses."""
    w1, b1, w2, b2 = weights
    hidden = np.maximum(images @ w1 + b1, 0)
    logits = hidden @ w2 + b2
    outer = np.exp(logits - logits.max(1, keepdims=True))
    outer /= outer.sum(1, keepdims=True)
    right = np.arange(len(labels)), labels
    loss = -np.log(outer[right] + 1e-12).sum()
    outer[right] -= 1
    outer *= rate / len(labels)
    inner = (outer @ w2.T) * (hidden > 0)
    w2 -= hidden.T @ outer
    b2 -= outer.sum(0)
    w1 -= images.T @ inner
    b1 -= inner.sum(0)
    return float(loss)


@client.train()
def train(message: Message, context: Context) -> Message:
    """Train for one epoch."""
    config, node = context.run_config, context.node_config
    folder, rate = str(config["data"]), float(config["learning-rate"])
    shares = _shares(folder, int(node["num-partitions"]), int(config["seed"]))
    rows = np.random.permutation(shares[int(node["partition-id"])])
    images, labels = _scaled(_load(folder, "images")[rows]), _load(folder, "labels")[rows]
    weights = [a.copy() for a in message.content.array_records["arrays"].to_numpy_ndarrays()]
    loss = sum(
        _step(weights, images[start : start + BATCH], labels[start : start + BATCH], rate)
        for start in range(0, len(rows), BATCH)
    )
    metrics = MetricRecord({"train_loss": loss / len(rows), "num-examples": len(rows)})
    return Message(
        RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message
    )


def _initial_arrays(seed: int) -> ArrayRecord:
    """Draw the weights as PyTorch does for a linear layer."""
    rng = np.random.default_rng(seed)
    return ArrayRecord(
        [
            (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
            for inputs, outputs in ((PIXELS, HIDDEN), (HIDDEN, CLASSES))
            for shape in ((inputs, outputs), (outputs,))
        ]
    )


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Average the clients' models. Report the updates so far, and the accuracy on the test set."""
    config, folder = context.run_config, str(context.run_config["data"])
    images, labels = _scaled(_load(folder, "test-images")), _load(folder, "test-labels")
    updates, best = 0, 0.0

    def count(replies: list[RecordDict], _weighted_by: str) -> MetricRecord:
        nonlocal updates
        updates += len(replies)
        return MetricRecord()

    def test(_round: int, arrays: ArrayRecord) -> MetricRecord:
        nonlocal best
        if best >= float(config["pause-tests-at"]) and updates <= int(config["resume-tests-at"]):
            return MetricRecord({"updates": updates})
        w1, b1, w2, b2 = arrays.to_numpy_ndarrays()
        accuracy = float(np.mean((np.maximum(images @ w1 + b1, 0) @ w2 + b2).argmax(1) == labels))
        best = max(best, accuracy)
        return MetricRecord({"updates": updates, "accuracy": accuracy})

    strategy = FedAvg(
        fraction_train=1e-9,  # so that min_train_nodes decides
        min_train_nodes=int(config["per-round"]),
        fraction_evaluate=0.0,
        train_metrics_aggr_fn=count,
    )
    arrays = _initial_arrays(int(config["seed"]))
    strategy.start(grid, arrays, num_rounds=int(config["rounds"]), evaluate_fn=test)
