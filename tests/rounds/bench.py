"""Runs a strategy's rounds in this process, with replies that a test gives."""

from dataclasses import dataclass, field

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters
from flwr.server.compat.grid_client_proxy import GridClientProxy

from umbel.flower.app.identity import act_as, client_of, node_of
from umbel.flower.patches.versions import Run, installed
from umbel.flower.patches.versions import recorddict_compat as compat
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.message_api import StrategyAdapter
from umbel.rounds.network import Arrival, Network
from umbel.rounds.options import RoundOptions
from umbel.rounds.ruin import ModelValidator
from umbel.rounds.screening.screen import Screen
from umbel.rounds.tracker import RoundTracker
from umbel.runs.events import Failure, Notice
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.transport import PendingReply

# Before Flower 1.28, several of its strategies raise on an array without dimensions.
STEPS_SHAPE = () if installed() >= (1, 28) else (1,)
MODEL = {"w": np.zeros((2, 3)), "steps": np.zeros(STEPS_SHAPE, int)}
OK = Status(Code.OK, "")


def record(arrays):
    return ArrayRecord({key: Array(np.asarray(value)) for key, value in arrays.items()})


def content(arrays=MODEL, examples=1, **metrics):
    counted = {} if examples is None else {"num-examples": examples}
    records = RecordDict({"metrics": MetricRecord(counted | metrics)})
    if arrays is not None:
        records["arrays"] = record(arrays)
    return records


def filled(value, examples=1, **metrics):
    """A reply whose weights all have this value."""
    return content(MODEL | {"w": np.full((2, 3), float(value))}, examples, **metrics)


def fit_result(value, examples=1, **metrics):
    array = value if isinstance(value, np.ndarray) else np.full(3, float(value))
    result = FitRes(OK, ndarrays_to_parameters([array]), examples, metrics)
    return compat.fitres_to_recorddict(result, keep_input=True)


def evaluate_result(loss, examples=1, **metrics):
    return compat.evaluateres_to_recorddict(EvaluateRes(OK, loss, examples, metrics))


@dataclass
class Bench:
    events: list = field(default_factory=list)
    rounds: list = field(default_factory=list)

    def __post_init__(self):
        act_as(1)
        self.tracker = RoundTracker(self.events.append)
        self.screen, self.validator = Screen(self.tracker), ModelValidator(self.tracker)

    def send(self, messages, _timeout, cutoff):
        number, keys = self.tracker.sent(messages)
        bodies, pending = self.rounds.pop(0), []
        for message, key in zip(messages, keys, strict=True):
            client = client_of(message.metadata.dst_node_id)
            body = (
                bodies[client]
                if isinstance(bodies[client], RecordDict)
                else content(bodies[client])
            )
            if cutoff:
                self.tracker.answered(number, client, message.metadata.message_type, usable=True)
            pending.append(PendingReply(number, key))
            pending[-1].set_result(Arrival(Message(body, reply_to=message)))
        return pending

    def grid(self, *rounds):
        self.rounds = list(rounds)
        grid = UmbelGrid(Run.create_empty(1), len(rounds[0]), self, self.tracker)
        grid.watchers = [self.validator, self.screen]
        return grid

    def start(self, strategy, *rounds, model=MODEL):
        """Train a round for each list of replies, and return Flower's `Result`."""
        for layer in (strategy, getattr(strategy, "strategy", strategy)):
            layer.fraction_evaluate, layer.min_train_nodes, layer.min_available_nodes = 0, 1, 1
        grid = self.grid(*rounds)
        parts = (
            Network(len(rounds[0])),
            grid,
            self.tracker,
            None,
            ClientStates(),
            RecordDict(),
        )
        loop = RoundLoop(RoundOptions(), 0, *parts, self.screen, self.validator)
        adapter = StrategyAdapter(self.tracker, strategy, grid, record(model))
        loop.run(adapter, len(rounds))
        return adapter.result

    def ask(self, replies, message_type="train", model=MODEL):
        """Send the model as a loop of the app's own would, and return the replies."""
        sent = RecordDict({"arrays": record(model)})
        messages = [Message(sent, node_of(c), message_type) for c in range(len(replies))]
        return self.grid(replies).send_and_receive(messages)

    def legacy_results(self, replies, message_type="train"):
        """The results as the legacy API's workflows give them to a strategy."""
        answers = self.ask(replies, message_type, {"0": np.zeros(3)})
        return [
            (
                GridClientProxy(reply.metadata.src_node_id, None, 1),
                compat.recorddict_to_fitres(reply.content, False)
                if message_type == "train"
                else compat.recorddict_to_evaluateres(reply.content),
            )
            for reply in answers
        ]

    @property
    def dropped(self):
        failures = (event for event in self.events if isinstance(event, Failure))
        return [failure.reason.removesuffix(", so its reply is dropped") for failure in failures]

    @property
    def notices(self):
        return "\n".join(event.text for event in self.events if isinstance(event, Notice))
