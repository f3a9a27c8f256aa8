"""The ClientApp, which trains and evaluates on one client's examples."""

from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import model
from .data import EXAMPLES, Floats, Partition, partition

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Improve this client's dual variables, and send the resulting change of the weights."""
    config, examples = message.content.config_records["config"], own_examples(context)
    kept, alpha = accepted_alpha(message, context)
    scale = 1 / (float(context.run_config["regularization"]) * EXAMPLES)
    gamma, sigma = (cast(float, config[key]) for key in ("gamma", "sigma"))
    solved = model.solve(
        str(context.run_config["loss"]),
        examples,
        alpha,
        message.content.array_records["arrays"]["weights"].numpy(),
        step_scale=sigma * scale,
        passes=int(context.run_config["passes"]),
    )
    new = (1 - gamma) * alpha + gamma * solved
    number = str(config["server-round"])
    context.state["alpha"] = ArrayRecord({kept: Array(alpha), number: Array(new)})
    change = ArrayRecord({"weights": Array(scale * (new - alpha) @ examples.features)})
    metrics = MetricRecord({"num-examples": len(alpha)})
    return Message(RecordDict({"arrays": change, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Send this client's parts of the objective and of its dual."""
    features, labels = own_examples(context)
    loss, (_, alpha) = str(context.run_config["loss"]), accepted_alpha(message, context)
    scores = features @ message.content.array_records["arrays"]["weights"].numpy()
    metrics = MetricRecord(
        {
            "loss": float(model.losses(loss, scores, labels).sum()),
            "dual": float(model.dual_values(loss, alpha, labels).sum()),
            "right": int(np.sum((scores > 0) == (labels > 0))),
            "num-examples": len(labels),
        }
    )
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def accepted_alpha(message: Message, context: Context) -> tuple[str, Floats]:
    """Return the dual variables that the server's weights include, and their round.

    A reply can be lost, or a round can be run again. So a client keeps two versions, and the server
    says which one it has aggregated.
    """
    accepted = str(message.content.config_records["config"]["accepted-round"])
    if accepted == "0":
        return accepted, np.zeros(len(own_examples(context).labels))
    return accepted, context.state.array_records["alpha"][accepted].numpy()


def own_examples(context: Context) -> Partition:
    """Return the partition that belongs to this node."""
    return partition(
        int(context.node_config["partition-id"]), int(context.node_config["num-partitions"])
    )
