import os
import threading

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    if calls["count"] == 3 and "STORED_HANGS" in os.environ:
        threading.Event().wait()
    weights = 10 * message.content["arrays"]["w"].numpy() + calls["count"]
    metrics = MetricRecord({"num-examples": 1})
    content = RecordDict({"arrays": ArrayRecord({"w": Array(weights)}), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAvg(1.0, 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, ArrayRecord({"w": Array(np.zeros(1))}), context.run_config["rounds"])
