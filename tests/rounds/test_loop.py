"""Umbel's loop against Flower's own `Strategy.start`."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as strategies

from umbel.flower.app.identity import act_as
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.message_api import StrategyAdapter
from umbel.rounds.network import Arrival, Network
from umbel.rounds.options import RoundOptions
from umbel.rounds.tracker import RoundTracker

STRATEGIES = {
    **dict.fromkeys(["FedAvg", "FedAdam", "FedYogi", "FedMedian", "FedProx", "Krum"], ()),
    "FedAvgM": (("server_momentum", 0.9),),
    "QFedAvg": (("client_learning_rate", 0.1),),
}


class NotingGrid:
    def __init__(self):
        self.sent = []

    def get_node_ids(self):
        return range(10, 18)

    def send_and_receive(self, messages, *, timeout):
        return [self._answer(message, timeout) for message in messages]

    def _answer(self, message, timeout):
        node, content = message.metadata.dst_node_id, message.content
        self.sent.append((node, message.metadata.message_type, dict(content["config"]), timeout))
        reply = RecordDict(
            {"metrics": MetricRecord({"num-examples": node, "train_loss": 1 / node})}
        )
        if message.metadata.message_type == "train":
            reply["arrays"] = ArrayRecord([content["arrays"]["0"].numpy() + node])
        return Message(reply, reply_to=message)


def send_phase(grid, messages, timeout, _cutoff):
    return [Arrival(reply) for reply in grid.send_and_receive(messages, timeout=timeout)]


def outcome(start):
    act_as(1)
    random.seed(0)
    grid = NotingGrid()
    result = start(
        grid,
        ArrayRecord([np.ones(2)]),
        2,
        timeout=77,
        train_config=ConfigRecord({"rate": 0.1}),
        evaluate_fn=lambda _, arrays: MetricRecord({"w": arrays["0"].numpy().tolist()}),
    )
    return grid.sent, {**vars(result), "arrays": result.arrays["0"].data}


@pytest.mark.parametrize("name", STRATEGIES)
def test_loop_sends_and_returns_what_flowers_does(name):
    make = partial(getattr(strategies, name), fraction_train=0.75, **dict(STRATEGIES[name]))
    tracker = RoundTracker(lambda _: None)
    grid = SimpleNamespace(send_phase=send_phase)
    loop = RoundLoop(
        RoundOptions(), 0, Network(8), grid, tracker, None, ClientStates(), RecordDict()
    )

    def start(*args, **kwargs):
        adapter = StrategyAdapter(tracker, make(), *args, **kwargs)
        loop.run(adapter, adapter.rounds)
        return adapter.result

    ours = outcome(start)
    assert ours == outcome(make().start)
    assert len(ours[0]) == 2 * (6 + 8)
