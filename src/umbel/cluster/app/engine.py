"""The process in which the ServerApp runs, for one term. The node kills it when that ends."""

import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy

from umbel.cluster.app.checkpoints import ReplicatedCheckpoints
from umbel.cluster.app.ipc import (
    Ack,
    AppFinished,
    AppSetup,
    ClusterSnapshot,
    HostFailure,
    Line,
    Ready,
    ReplyReceived,
    TermStart,
)
from umbel.cluster.app.network import ClusterGrid, ClusterNetwork
from umbel.cluster.app.transport import ClusterTransport
from umbel.cluster.state.records import CheckpointRecord
from umbel.errors import DiskError, RuinedError, UmbelError
from umbel.flower.app.loading import load_function, load_server_app
from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.codec.weights import to_safetensors
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.tracker import RoundTracker
from umbel.runs.blobs import Blobs
from umbel.runs.checkpoints import Checkpoints
from umbel.runs.events import Failure, Notice, Round
from umbel.runtime.processes import flush_output, kill_own_group
from umbel.runtime.server_runner import ServerRunner
from umbel.runtime.shutdown import shut_down
from umbel.selection.score import Score
from umbel.units import format_some

_TICK_SECONDS = 0.05


class Engine:
    """It is made before the app is imported, and runs in a fork of that process."""

    def __init__(self, setup: AppSetup) -> None:
        self._setup = setup
        settings = setup.settings
        self._answers: queue.SimpleQueue[Ack] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[ReplyReceived | ClusterSnapshot | None] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self._network = ClusterNetwork(setup.partition, self._tell, self._ask)
        self._tracker = RoundTracker(self._report, self._network)
        self._stage = ServerRunner(settings.project, settings.rules, self._tracker)
        self._loop: RoundLoop | None = None
        self._trained: set[int] = set()
        self._failed: set[int] = set()
        self._score: Score | None = None
        # Nodes may yet be added, so no strategy asks for more than there can be.
        self._stage.adapt_flower(
            self._start, sys.maxsize, self._network.await_nodes, verbose=settings.verbose
        )

    def run(self, prepare: Callable[[], None] | None, line: Line) -> None:
        """Import the ServerApp, stand by until this node has the role, and then run it."""
        settings, self._line = self._setup.settings, line
        if prepare:
            prepare()
        server_app = load_server_app(settings.project)
        if settings.rules.score:
            self._score = load_function(settings.project, settings.rules.score, "--score")
        line.send(Ready())
        begin: TermStart = line.receive()
        self._shelf = ReplicatedCheckpoints(begin, self._commit)
        courier = ClusterTransport(self._setup, begin, self._tracker, self._shelf, self._dispatch)
        self._network.connect(courier)
        for job in (self._listen, partial(self._deliver, courier)):
            threading.Thread(target=job, daemon=True).start()
        word: object
        try:
            self._stage.play(
                server_app, ClusterGrid(settings.project, self._network, self._tracker)
            )
            word = self._finish()
            shut_down()
        except RuinedError as error:
            word = AppFinished(self._put(self._stage.last_good), str(error))
        except UmbelError as error:
            word = HostFailure(str(error)) if isinstance(error, DiskError) else error
        flush_output()
        line.send(word)

    def _finish(self) -> AppFinished:
        weights = self._stage.result()
        if unused := sorted(self._failed - self._trained):
            names = format_some([self._network.describe(client)[0] for client in unused])
            self._tracker.notify(f"this aggregator has never had a usable update from {names}")
        return AppFinished(self._put(weights))

    def _put(self, weights: ArrayRecord | None) -> str | None:
        blobs = Blobs(self._setup.home.blobs)
        return blobs.put_bytes([to_safetensors(weights)]) if weights else None

    def _start(self, strategy: Strategy, /, *args: Any, **kwargs: Any) -> Result:
        self._loop = self._loop or self._new_loop()
        return self._loop.start(strategy, *args, **kwargs)

    def _new_loop(self) -> RoundLoop:
        settings = self._setup.settings
        loop = RoundLoop(
            settings.rules,
            secrets.randbits(63) if uses_system_entropy() else settings.seed or 0,
            self._network,
            self._tracker,
            Checkpoints(self._setup.home.blobs, self._shelf),
            ClientStates(),
            self._stage.context.state,
            self._stage.screen,
            self._stage.watch,
        )
        loop.selector.score = self._score
        self._network.while_waiting = loop.placement.review
        return loop

    def _listen(self) -> None:
        """It takes no lock, since the thread that waits for a `Ack` may hold any."""
        with suppress(EOFError, ConnectionError):
            while True:
                note = self._line.receive()
                (self._answers if isinstance(note, Ack) else self._news).put(note)
        kill_own_group()

    def _deliver(self, courier: ClusterTransport) -> None:
        try:
            next_tick = 0.0
            while True:
                with suppress(queue.Empty):
                    note = self._news.get(timeout=_TICK_SECONDS if courier.is_busy else None)
                    if isinstance(note, ReplyReceived):
                        courier.deliver(note)
                    elif note:
                        courier.see(note)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS / 2
                    courier.give_up_on_the_late()
        except Exception as error:  # the app's thread would wait for ever
            self._tell(HostFailure(str(error) if isinstance(error, UmbelError) else repr(error)))

    def _report(self, event: object) -> None:
        if isinstance(event, Round):
            self._shelf.commit_own_round(event)
            if timed := self._network.courier.stopwatch.lap(event.wall_seconds):
                self._tell(timed)
            self._trained.update(event.participants)
            self._failed.update({*event.clients} - {*event.participants, *event.late})
        elif isinstance(event, Notice | Failure):
            self._tell(event)

    def _commit(self, checkpoint: CheckpointRecord, ends_round: bool) -> None:
        began = time.monotonic()
        self._ask(checkpoint)
        if not ends_round:
            self._network.courier.stopwatch.add_commit(time.monotonic() - began)

    def _dispatch(self, note: object) -> None:
        self._tell(note)
        self._news.put(None)  # there is a time to keep now

    def _tell(self, note: object) -> None:
        self._line.send(note)

    def _ask(self, note: object) -> None:
        with self._asking:
            self._tell(note)
            self._answers.get()
