"""One round of FedAvg with two clients and a large random model, which no link could compress."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, _context: Context) -> Message:
    """Add noise, so that a reply that was computed again would differ from the first."""
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + np.random.default_rng().random(weights.size, np.float32)])
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Train once, and evaluate nothing."""
    weights = np.random.default_rng(0).random(int(context.run_config["size"]), np.float32)
    FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([weights]), 1)
