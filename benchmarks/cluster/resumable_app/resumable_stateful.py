"""A custom loop whose weights change if a round is lost, or if a client trains twice in one.

Such a loop goes on without a client that is away. So all clients give the same update, and the
weights do not depend on who has replied.
"""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

import umbel

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    """Give the update, or a wrong one if this client has already trained in this round."""
    number = ConfigRecord({"round": message.metadata.group_id})
    is_repeated, context.state["last"] = context.state.get("last") == number, number
    weights = np.cos(message.content.array_records["arrays"]["w"].numpy()) + is_repeated
    return Message(RecordDict({"arrays": ArrayRecord({"w": Array(weights)})}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds, with the weights in `context.state` and a sum in a local variable."""
    config = context.run_config
    total = np.zeros(int(config["size"]))
    context.state["arrays"] = ArrayRecord({"w": Array(total)})
    for number in umbel.resumable(context, int(config["rounds"])):
        while len(nodes := list(grid.get_node_ids())) < int(config["nodes"]):
            time.sleep(0.01)
        content = RecordDict({"arrays": context.state["arrays"]})
        messages = [Message(content, node, "train", group_id=str(number)) for node in nodes]
        replies = [r.content for r in grid.send_and_receive(messages) if r.has_content()]
        total = total + np.max([reply.array_records["arrays"]["w"].numpy() for reply in replies], 0)
        context.state["arrays"] = ArrayRecord({"w": Array(total + np.random.rand())})
        while config["gate"] and number > Path(str(config["gate"])).stat().st_size:
            time.sleep(0.02)
