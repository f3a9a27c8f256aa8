"""The ClientApp, which trains and evaluates on one client's examples."""

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import model
from .data import Examples, partition

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the server's model on this client's examples."""
    examples = own_examples(context)
    arrays, loss = model.train(
        message.content.array_records["arrays"],
        examples,
        epochs=int(context.run_config["epochs"]),
        batch_size=int(context.run_config["batch-size"]),
        learning_rate=float(context.run_config["learning-rate"]),
    )
    metrics = MetricRecord({"loss": loss, "num-examples": len(examples.labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Evaluate the server's model on this client's examples."""
    examples = own_examples(context)
    accuracy = model.accuracy(message.content.array_records["arrays"], examples)
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(examples.labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def own_examples(context: Context) -> Examples:
    """Return the partition that belongs to this node."""
    return partition(
        client=int(context.node_config["partition-id"]),
        clients=int(context.node_config["num-partitions"]),
        alpha=float(context.run_config["alpha"]),
    )
