"""FedAvg of an MLP 784-128-10 on Fashion-MNIST, in numpy. A client trains for some milliseconds."""

from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

_EXAMPLES, _BATCH, _RATE = 400, 20, 0.1

client = ClientApp()
server = ServerApp()


def _share(context: Context, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
    folder, rows = (
        str(context.run_config["data"]),
        slice(index * _EXAMPLES, (index + 1) * _EXAMPLES),
    )
    images, labels = (np.load(Path(folder, f"{n}.npy"), "r")[rows] for n in ("images", "labels"))
    return images.reshape(_EXAMPLES, -1) / np.float32(255), labels


@client.train()
def train(message: Message, context: Context) -> Message:
    """Run one epoch of SGD."""
    first, second = message.content.array_records["arrays"].to_numpy_ndarrays()
    images, labels = _share(context, int(context.node_config["partition-id"]))
    for rows in np.random.permutation(_EXAMPLES).reshape(-1, _BATCH):
        hidden = np.maximum(images[rows] @ first, 0)
        logits = hidden @ second
        error = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        error[range(_BATCH), labels[rows]] -= 1
        first -= _RATE / _BATCH * images[rows].T @ (error @ second.T * (hidden > 0))
        second -= _RATE / _BATCH * hidden.T @ error
    arrays, metrics = ArrayRecord([first, second]), MetricRecord({"num-examples": _EXAMPLES})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Train with all clients, and test each round's model on images that none of them has."""
    images, labels = _share(context, 100)

    def test(_round: int, arrays: ArrayRecord) -> MetricRecord:
        first, second = arrays.to_numpy_ndarrays()
        guesses = (np.maximum(images @ first, 0) @ second).argmax(axis=1)
        return MetricRecord({"accuracy": float(np.mean(guesses == labels))})

    random, clients = np.random.default_rng(0), int(context.run_config["clients"])
    weights = [random.normal(0, 0.05, shape).astype("f") for shape in ((784, 128), (128, 10))]
    fraction = float(context.run_config["fraction"])
    strategy = FedAvg(fraction, 0, int(fraction * clients), min_available_nodes=clients)
    strategy.start(grid, ArrayRecord(weights), int(context.run_config["rounds"]), evaluate_fn=test)
