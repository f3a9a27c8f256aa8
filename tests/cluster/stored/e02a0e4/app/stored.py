import os
import threading

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.query()
def echo(message, context):
    return Message(message.content, reply_to=message)


@client.train()
def append_call_number(message, context):
    """Each digit of "w" is the number of a call, so one that is lost or repeated shows."""
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    weights = 10 * message.content["arrays"]["w"].numpy() + calls["count"]
    metrics = MetricRecord({"num-examples": 1})
    content = RecordDict({"arrays": ArrayRecord({"w": Array(weights)}), "metrics": metrics})
    return Message(content, reply_to=message)


class Remembering(FedAvg):
    """Its own state, the rounds that it has aggregated, ends up in the model."""

    def __init__(self):
        super().__init__(1.0, 0.0, min_train_nodes=1, min_available_nodes=1)
        self.rounds = np.zeros(0)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        if server_round == 3 and "STORED_HANGS" in os.environ:
            threading.Event().wait()
        self.rounds = np.append(self.rounds, server_round)
        weights = arrays["w"].numpy()
        weights[1] = self.rounds.sum()
        return ArrayRecord({"w": Array(weights)}), metrics


@server.main()
def main(grid, context):
    content = RecordDict({"arrays": ArrayRecord({"w": Array(np.zeros(2))})})
    (reply,) = grid.send_and_receive([Message(content, grid.get_node_ids()[0], "query")])
    Remembering().start(grid, reply.content["arrays"], context.run_config["rounds"])
