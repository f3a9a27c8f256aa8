"""FedAsync as a custom loop: each reply is mixed in as it comes, and another client is asked."""

import random
from collections.abc import Iterator

from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

_MIXING = 0.1


def updates(grid: Grid, arrays: ArrayRecord, in_flight: int) -> Iterator[Message]:
    """Keep this many clients training, and yield each reply when it has been used."""
    busy: dict[str, int] = {}
    while True:
        idle = sorted(set(grid.get_node_ids()).difference(busy.values()))
        for node in random.sample(idle, in_flight - len(busy)):
            (key,) = grid.push_messages([Message(RecordDict({"arrays": arrays}), node, "train")])
            busy[key] = node
        while not (replies := list(grid.pull_messages(list(busy)))):
            pass
        for reply in replies:
            del busy[reply.metadata.reply_to_message_id]
            if reply.has_content():
                arrays = _mixed(arrays, reply.content.array_records["arrays"])
            yield reply


def _mixed(old: ArrayRecord, new: ArrayRecord) -> ArrayRecord:
    return ArrayRecord(
        {k: Array((1 - _MIXING) * old[k].numpy() + _MIXING * new[k].numpy()) for k in old}
    )
