"""An app for `--buffer`, whose weights can be computed from what its rounds report.

A client adds a step to the weights that depends on how often it has trained. Each round's metrics
have that count for each update in it.
"""

import time
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    """Count the call, and add its step."""
    record = context.state.metric_records.setdefault("calls", MetricRecord({"count": 0}))
    count = record["count"] = cast(int, record["count"]) + 1
    number = int(context.node_config["partition-id"])
    weights = message.content.array_records["arrays"]["w"].numpy() + 2 + np.sin(number + count)
    metrics = MetricRecord({"num-examples": 1, "client": number, "count": count})
    content = RecordDict({"arrays": ArrayRecord({"w": Array(weights)}), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Evaluate nothing."""
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


def _counts(replies: list[RecordDict], _weighted_by: str) -> MetricRecord:
    records = (reply.metric_records["metrics"] for reply in replies)
    return MetricRecord({str(record["client"]): record["count"] for record in records})


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds. If there is a gate file, each round waits until its size has reached it."""
    config = context.run_config

    def await_gate(number: int, _arrays: ArrayRecord) -> None:
        while config["gate"] and number > Path(str(config["gate"])).stat().st_size:
            time.sleep(0.02)

    arrays = ArrayRecord({"w": Array(np.zeros(int(config["size"])))})
    strategy = FedAvg(min_available_nodes=int(config["nodes"]), train_metrics_aggr_fn=_counts)
    strategy.start(grid, arrays, int(config["rounds"]), evaluate_fn=await_gate)
