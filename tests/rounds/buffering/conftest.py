import random

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common import EvaluateRes, FitRes, ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import fedavg

from tests.rounds.bench import OK
from umbel.flower.app.identity import client_of
from umbel.flower.codec.arrays import values_of
from umbel.flower.codec.content import arrays_in
from umbel.flower.patches import sampling
from umbel.flower.patches.client_manager import attach
from umbel.flower.patches.legacy_adapters import LegacyServerAdapter
from umbel.flower.patches.versions import Run
from umbel.flower.patches.versions import recorddict_compat as compat
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.message_api import StrategyAdapter
from umbel.rounds.network import Arrival, Network
from umbel.rounds.options import RoundOptions
from umbel.runs.events import Round
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.transport import PendingReply
from umbel.simulation.time.clock import Clock
from umbel.simulation.time.collector import SimulatedCollector
from umbel.simulation.time.flights import Flight, Flights


class TimedFlights(Flights):
    def __init__(self, clock, seconds):
        super().__init__(clock)
        self.seconds = seconds

    def start_buffered(self, message, computed, timeout, in_flight, earlier):
        now = self._clock.now
        seconds = self.seconds(computed.client, computed.message_type)
        return Flight(computed, now + seconds), {"sent_at": now}


class Federation:
    """Runs rounds in this process. Client i steps towards 1 + i / 100, and takes 1 + i seconds."""

    def __init__(self, bench):
        self.bench, self.clock, self.sent = bench, Clock(print), []
        self.train = lambda client, values: [v + (1 + client / 100 - v) / 2 for v in values]
        self.seconds = lambda client, message_type: 1.0 + client
        self.wrap = lambda grid: grid

    @property
    def rounds(self):
        return [event for event in self.bench.events if isinstance(event, Round)]

    def run(self, strategy, rounds, *, clients=8, model=None, server=Server, **options):
        """Return the final weights. `adapter` then has the history."""
        random.seed(0)
        bench, model = self.bench, [np.zeros(3)] if model is None else model
        grid = UmbelGrid(Run.create_empty(1), clients, self, bench.tracker)
        grid.watchers = [bench.validator, bench.screen]
        flights = TimedFlights(self.clock, self.seconds)
        grid.new_collector = lambda states: SimulatedCollector(
            grid._send_buffered, self.clock, flights, states
        )
        if hasattr(strategy, "aggregate_fit"):
            first = ndarrays_to_parameters(model) if isinstance(model, list) else model
            strategy.initialize_parameters = lambda **_: first
            attach(grid, manager := SimpleClientManager())
            legacy = server(client_manager=manager, strategy=strategy)
            self.adapter = LegacyServerAdapter(legacy, None, None)
        else:
            arrays = model if isinstance(model, ArrayRecord) else ArrayRecord(model)
            self.adapter = StrategyAdapter(bench.tracker, strategy, self.wrap(grid), arrays)
        parts = Network(clients), grid, bench.tracker, None, ClientStates(), RecordDict()
        loop = RoundLoop(RoundOptions(**options), 0, *parts, bench.screen, bench.validator)
        loop.run(self.adapter, rounds)
        return [values_of(a.data) for a in self.adapter.arrays.values()]

    def send(self, messages, _timeout, cutoff):
        number, keys = self.bench.tracker.sent(messages)
        pending = [PendingReply(number, key) for key in keys]
        for message, reply in zip(messages, pending, strict=True):
            self.sent.append((self.clock.now, *reply.key[:3]))
            if cutoff:
                self.bench.tracker.answered(number, *reply.key[:2], usable=True)
            reply.set_result(Arrival(Message(self._answer(message), reply_to=message)))
        return pending

    def _answer(self, message):
        client, (name, arrays) = (
            client_of(message.metadata.dst_node_id),
            *arrays_in(message.content).items(),
        )
        values = [values_of(array.data) for array in arrays.values()]
        loss, is_legacy = float(values[0].flat[0]), name.endswith("ins.parameters")
        if message.metadata.message_type == "evaluate":
            if is_legacy:
                return compat.evaluateres_to_recorddict(EvaluateRes(OK, loss, 1, {}))
            return RecordDict({"metrics": MetricRecord({"num-examples": 1, "weight": loss})})
        values = self.train(client, values)
        if is_legacy:
            return compat.fitres_to_recorddict(
                FitRes(OK, ndarrays_to_parameters(values), 1, {}), True
            )
        metrics = MetricRecord({"num-examples": 1, "train_loss": 1.0})
        return RecordDict({"arrays": ArrayRecord(values), "metrics": metrics})


@pytest.fixture
def federation(bench, monkeypatch):
    monkeypatch.setattr(fedavg, "sample_nodes", sampling._sample_nodes)
    return Federation(bench)
