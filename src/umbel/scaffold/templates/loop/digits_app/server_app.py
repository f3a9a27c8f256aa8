"""The ServerApp, which runs a loop of its own: federated averaging with momentum on the server."""

import random
import time

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp

import umbel

from . import model
from .data import test_set

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds. All that must outlast a crash or a failover is in `context.state`."""
    config, state = context.run_config, context.state
    state["arrays"] = first = model.initial_arrays()
    state["velocity"] = ArrayRecord({key: Array(0 * array.numpy()) for key, array in first.items()})

    # This is range(1, rounds + 1). After a crash, it restores the state, and skips what is done.
    for _ in umbel.resumable(context, rounds=int(config["rounds"])):
        content = RecordDict({"arrays": state["arrays"]})
        nodes = sample_nodes(grid, float(config["fraction-train"]))
        replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
        if updates := [reply.content for reply in replies if reply.has_content()]:
            apply_updates(state, updates, float(config["server-momentum"]))
        accuracy = model.accuracy(state.array_records["arrays"], test_set())
        state["metrics"] = MetricRecord({"accuracy": accuracy})


def sample_nodes(grid: Grid, fraction: float) -> list[int]:
    """Pick a share of the nodes that are online, and at least one."""
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(1)
    return random.sample(nodes, max(1, int(fraction * len(nodes))))


def apply_updates(state: RecordDict, updates: list[RecordDict], momentum: float) -> None:
    """Move the model towards the mean of the clients' models, weighted by their examples."""
    arrays, velocity = state.array_records["arrays"], state.array_records["velocity"]
    examples = np.array([update.metric_records["metrics"]["num-examples"] for update in updates])
    for key in list(arrays):
        models = [update.array_records["arrays"][key].numpy() for update in updates]
        present = arrays[key].numpy()
        step = momentum * velocity[key].numpy() + np.average(models, 0, examples) - present
        velocity[key] = Array(step.astype(present.dtype))
        arrays[key] = Array((present + step).astype(present.dtype))
