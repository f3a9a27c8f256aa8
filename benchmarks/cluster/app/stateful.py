"""An app with state on both sides, so its weights change if a round or a call is lost or repeated.

The server runs FedAdam. The clients count their calls, and draw random numbers.
"""

import time
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam

client = ClientApp()
server = ServerApp()


def _count(context: Context) -> int:
    record = context.state.setdefault("calls", MetricRecord({"count": 0}))
    count = record["count"] = cast(int, record["count"]) + 1  # type: ignore[assignment]
    return count


@client.train()
def train(message: Message, context: Context) -> Message:
    """Move the weights by an amount that depends on every call so far."""
    weights = message.content.array_records["arrays"]["w"].numpy()
    weights = np.cos(weights + _count(context) * np.random.rand())
    arrays, metrics = ArrayRecord({"w": Array(weights)}), MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Count the call, and evaluate nothing."""
    metrics = MetricRecord({"num-examples": 1, "calls": _count(context)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds. If there is a gate file, each round waits until its size has reached it."""
    config = context.run_config

    def await_gate(number: int, _arrays: ArrayRecord) -> None:
        while config["gate"] and number > Path(str(config["gate"])).stat().st_size:
            time.sleep(0.02)

    arrays = ArrayRecord({"w": Array(np.zeros(int(config["size"]), np.float32))})
    strategy = FedAdam(min_available_nodes=int(config["nodes"]))
    strategy.start(grid, arrays, int(config["rounds"]), evaluate_fn=await_gate)
