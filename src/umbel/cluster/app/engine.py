"""The process in which the ServerApp runs for one term. The node kills it when the term ends."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from flwr.app import ArrayRecord

from umbel.cluster.app.checkpoints import ReplicatedCheckpoints, TrialCheckpoints
from umbel.cluster.app.ipc import (
    Ack,
    AppFinished,
    AppSetup,
    ClusterSnapshot,
    HostFailure,
    Ready,
    ReplyReceived,
    TermStart,
)
from umbel.cluster.app.network import ClusterGrid, ClusterNetwork
from umbel.cluster.app.transport import ClusterTransport
from umbel.cluster.state.records import CheckpointRecord
from umbel.errors import DiskError, RuinedError, UmbelError
from umbel.flower.codec.weights import to_safetensors
from umbel.rounds.client_states import ClientStates
from umbel.rounds.tracker import RoundTracker
from umbel.runs.blobs import Blobs
from umbel.runs.checkpoints import ChangedRows, Checkpoints, Snapshot
from umbel.runs.disk import DiskFullError
from umbel.runs.events import Failure, Notice, Round
from umbel.runtime.ipc import Channel, ChannelClosedError
from umbel.runtime.processes import flush_output, kill_own_group
from umbel.runtime.server_runner import ServerRunner
from umbel.runtime.shutdown import shut_down
from umbel.units import format_some

_TICK_SECONDS = 0.05


class _NodeCheckpoints(Checkpoints):
    """Tells the node of a full disk at once, since the app might catch the error and go on."""

    def __init__(
        self, setup: AppSetup, heads: ReplicatedCheckpoints, tell_node: Callable[[object], None]
    ) -> None:
        super().__init__(setup.run_folder.blobs, heads)
        self._tell_node = tell_node

    def commit(
        self, snapshot: Snapshot, tables: Mapping[str, ChangedRows], finished: Round | None = None
    ) -> None:
        try:
            super().commit(snapshot, tables, finished)
        except DiskFullError as error:
            self._tell_node(error)
            raise


class ClusterEngine:
    """Connects the ServerApp to the cluster, through messages to and from the node's process.

    It is made in the fork server before the app is imported, and runs in a fork of that process.
    """

    def __init__(self, setup: AppSetup) -> None:
        self._setup = setup
        options = setup.options
        self._acks: queue.SimpleQueue[Ack] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[ReplyReceived | ClusterSnapshot | None] = queue.SimpleQueue()
        self._request_lock = threading.Lock()
        self._network = ClusterNetwork(setup.partition, self._tell_node, self._ask_node)
        self._tracker = RoundTracker(self._report, self._network)
        self._runner = ServerRunner(
            options.project, options, options.seed or 0, self._network, self._tracker
        )
        self._trained: set[int] = set()
        self._failed: set[int] = set()
        # Nodes may yet be added, so no strategy asks for more than there can be.
        self._runner.patch_flower(
            self._before_start, sys.maxsize, self._await_nodes, verbose=options.verbose
        )

    def run(self, channel: Channel) -> None:
        """Import the ServerApp, stand by until this node is the aggregator, and then run it."""
        self._channel = channel
        self._runner.load()
        channel.send(Ready())
        term: TermStart = channel.receive()
        self._checkpoints = ReplicatedCheckpoints(term, self._commit)
        transport = ClusterTransport(
            self._setup, term, self._tracker, self._checkpoints, self._dispatch
        )
        self._network.connect(transport)
        for job in (self._listen, partial(self._drive, transport)):
            threading.Thread(target=job, daemon=True).start()
        ending = self._run_server_app(is_trial=term.is_trial)
        flush_output()
        channel.send(ending)

    def _run_server_app(self, *, is_trial: bool) -> AppFinished | HostFailure | UmbelError:
        grid = ClusterGrid(self._setup.options.project, self._network, self._tracker)
        checkpoints: Checkpoints = _NodeCheckpoints(self._setup, self._checkpoints, self._tell_node)
        if is_trial:
            blobs = self._setup.run_folder.blobs
            checkpoints = TrialCheckpoints(blobs, self._checkpoints, self._ask_node)
        try:
            self._checkpoints.require_all_state()
            # Each client keeps its own state on its node, so none is held here.
            self._runner.run(grid, checkpoints, ClientStates())
            weights = self._runner.result()
            self._warn_of_unused_clients()
            finished = AppFinished(self._store(weights), reached=self._runner.target.reached)
        except RuinedError as error:
            return AppFinished(self._store(self._runner.last_good), str(error))
        except DiskError as error:
            return error if isinstance(error, DiskFullError) else HostFailure(str(error))
        except UmbelError as error:
            return error
        shut_down()
        return finished

    def _warn_of_unused_clients(self) -> None:
        if unused := sorted(self._failed - self._trained):
            names = format_some([self._network.describe(client)[0] for client in unused])
            self._tracker.notify(f"this aggregator has never had a usable update from {names}")

    def _store(self, weights: ArrayRecord | None) -> str | None:
        """Write the weights as a blob, if there are any, and return its name."""
        blobs = Blobs(self._setup.run_folder.blobs)
        return blobs.put_bytes([to_safetensors(weights)]) if weights else None

    def _before_start(self, _: object) -> None:
        self._network.while_waiting = self._runner.loop.placement.review

    def _await_nodes(self, count: int) -> None:
        if self._tracker.is_looping:
            self._network.await_nodes(count)
        else:
            self._network.begin_phase(count)  # which forgets who was online before
            self._network.transport.min_nodes = 0

    def _listen(self) -> None:
        """Sort the node's messages into queues.

        This takes no lock, since the thread that waits for an `Ack` may hold any of them.
        """
        with suppress(ChannelClosedError):
            while True:
                message = self._channel.receive()
                (self._acks if isinstance(message, Ack) else self._inbox).put(message)
        kill_own_group()

    def _drive(self, transport: ClusterTransport) -> None:
        """Feed the transport with replies and snapshots, and have it check its deadlines."""
        try:
            next_tick = 0.0
            while True:
                with suppress(queue.Empty):
                    message = self._inbox.get(timeout=_TICK_SECONDS if transport.is_busy else None)
                    if isinstance(message, ReplyReceived):
                        transport.receive_reply(message)
                    elif message:
                        transport.update_snapshot(message)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS / 2
                    transport.drop_late_calls()
        except Exception as error:  # the app's thread would wait for ever
            text = str(error) if isinstance(error, UmbelError) else repr(error)
            self._tell_node(error if isinstance(error, DiskFullError) else HostFailure(text))

    def _report(self, event: object) -> None:
        if isinstance(event, Round):
            self._checkpoints.commit_own_round(event)
            if timing := self._network.transport.stopwatch.lap(event.wall_seconds):
                self._tell_node(timing)
            self._trained.update(event.participants)
            self._failed.update({*event.clients} - {*event.participants, *event.late})
        elif isinstance(event, Notice | Failure):
            self._tell_node(event)

    def _commit(self, checkpoint: CheckpointRecord, ends_round: bool) -> None:
        began = time.monotonic()
        self._ask_node(checkpoint)
        seconds = time.monotonic() - began
        self._network.transport.stopwatch.add_commit(seconds, ends_round=ends_round)

    def _dispatch(self, message: object) -> None:
        self._tell_node(message)
        self._inbox.put(None)  # wakes `_drive`, which now has a deadline to watch

    def _tell_node(self, message: object) -> None:
        self._channel.send(message)

    def _ask_node(self, request: object) -> None:
        with self._request_lock:
            self._tell_node(request)
            self._acks.get()
