"""Flower's `Grid`, through which a ServerApp reaches its clients, on top of a transport."""

import math
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from logging import ERROR
from typing import Any, NamedTuple, Protocol, Self

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from umbel.errors import RunError
from umbel.flower.app.identity import client_of, node_of
from umbel.flower.app.wait_detector import WaitDetector
from umbel.flower.calls import fault_in, reply_to_unknown
from umbel.flower.codec.content import keep_wire_size, wire_size
from umbel.flower.patches.internals import (
    SUPERLINK_NODE_ID,
    NodeInfo,
    NodeStatus,
    Run,
    copy_metadata,
    log,
    new_message,
    set_message_id,
)
from umbel.flower.patches.versions import sign_as_sent
from umbel.rounds.buffering.calls import CallCollector
from umbel.rounds.client_states import ClientStates
from umbel.rounds.journal import Journal
from umbel.rounds.network import Arrival
from umbel.rounds.statistics import category
from umbel.rounds.tracker import CallKey, RoundTracker, buffered_keys
from umbel.runtime.collector import RealTimeCollector
from umbel.runtime.transport import PendingReply, Transport
from umbel.selection.stragglers import Cutoff

_ID_DIGITS = 16


class GridWatcher(Protocol):
    """Is shown every message and every reply that crosses the Grid."""

    def sent(self, messages: Sequence[Message]) -> None:
        """Called before one or more messages go out. If this raises, they do not."""

    def received(self, replies: Sequence[Message]) -> None:
        """Called before the app gets these replies."""


class OpenPhase(NamedTuple):
    """The phase of a round that `send_phase` is running."""

    thread: threading.Thread
    cutoff: Cutoff
    started: dict[str, PendingReply]


class UmbelGrid(Grid):
    """A thread-safe Grid, which reports to the tracker the replies that it hands to the app."""

    def __init__(
        self, run: Run, clients: int, transport: Transport[Any], tracker: RoundTracker
    ) -> None:
        self.watchers: Sequence[GridWatcher] = ()
        self.undelivered_training: str | None = None
        """The error for the last message to train that was addressed to no existing node."""
        self._run = run
        self._transport = transport
        self._tracker = tracker
        self._phase: OpenPhase | None = None
        self._journal, self._deadline = Journal(), math.inf
        self._own_pushed: set[str] = set()
        self._node_ids = [node_of(client) for client in range(clients)]
        self._lock = threading.Lock()
        self._count = 0
        self._pushed: dict[str, PendingReply] = {}
        self._waiting = WaitDetector(clients)

    def set_run(self, run: Run) -> None:
        """Set the run that `run` describes."""
        self._run = run

    def __deepcopy__(self, memo: object) -> Self:
        """A legacy strategy may hold proxies, and so the Grid, when the app copies it."""
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """The Grid has no use in another process or in a file, and so becomes None there."""
        return type(None), ()

    @property
    def run(self) -> Run:
        """The run."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """The older way to construct a message."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """The nodes that are online, in the order of their partitions."""
        return self._journal.nodes(self._online_nodes())

    def get_nodes(self) -> list[NodeInfo]:
        """The nodes of `get_node_ids`, which are those that are online."""
        return [NodeInfo(node_id=node, status=NodeStatus.ONLINE) for node in self.get_node_ids()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Start the calls, and return the ids with which to pull their replies."""
        return self._hold(self._send(self._deliverable(messages), timeout=None))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come, each handed out once, and an error for each unknown id."""
        self._waiting.did_other_work()
        asked = sorted(set(map(str, message_ids)))
        done = [key for key in asked if (p := self._pushed.get(key)) and p.done()]
        pending = [p for key in done if (p := self._pushed.pop(key, None))]
        self._own_pushed.difference_update(done)
        replies = self._hand_out(sorted(pending, key=lambda reply: reply.arrived_at))
        return replies + [reply_to_unknown(key) for key in asked if not self._has_sent(key)]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Make the calls and wait. A client that runs for longer than `timeout` gives no reply."""
        pending = self._send(self._deliverable(messages), self._within_deadline(timeout)).values()
        wait(pending)
        return self._receive(pending)

    def send_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Send the round loop's messages, and gather the replies that come before `cutoff`.

        As in Flower, they go through the Grid that the app has given to `Strategy.start`. That may
        be the app's wrapper of this one, which can rebuild the messages or send them in parts, and
        has no argument for a cutoff. So until it returns, this Grid takes what is sent for a
        part of the phase.
        """
        phase = self._phase = OpenPhase(threading.current_thread(), cutoff, {})
        try:
            replies = app_grid.send_and_receive(messages, timeout=timeout)
        finally:
            self._phase = None
        return [_arrival_of(reply, phase.started) for reply in replies]

    def new_collector(self, client_states: ClientStates) -> CallCollector:
        """What makes the calls of buffered rounds."""
        return RealTimeCollector(self._send_buffered, self._withdraw, self._collecting)

    @property
    def open_calls(self) -> int:
        """How many messages the app has pushed by itself, without pulling their replies."""
        return len(self._own_pushed)

    @contextmanager
    def custom_phase(self, journal: Journal, deadline: float) -> Iterator[None]:
        """While the app's own code runs a phase, keep its journal, and limit each of its waits."""
        self._journal, self._deadline = journal, deadline
        self._tracker.is_in_custom_phase = True
        try:
            yield
        finally:
            self._journal, self._deadline = Journal(), math.inf
            self._tracker.is_in_custom_phase = False
            journal.close()

    def _within_deadline(self, timeout: float | None) -> float | None:
        """The round loop applies the deadline to its own phases."""
        has_deadline = self._deadline < math.inf and not self._present_phase()
        return min(self._deadline, timeout or math.inf) if has_deadline else timeout

    def _present_phase(self) -> OpenPhase | None:
        """The phase that a send is a part of, or None if the app sends by itself."""
        return self._phase

    def _online_nodes(self) -> list[int]:
        self._waiting.asked_for_nodes()
        return self._node_ids.copy()

    def _hold(self, started: dict[str, PendingReply]) -> list[str]:
        """Keep replies until they are pulled, and return their ids."""
        self._pushed.update(started)
        self._own_pushed.update(() if self._present_phase() else started)
        return list(started)

    def _deliverable(self, messages: Iterable[Message]) -> list[Message]:
        """A message that is given twice is sent twice, and so needs a copy for its second id."""
        batch: dict[int, Message] = {}
        for given in filter(self._can_deliver, messages):
            is_new = id(given) not in batch
            message = given if is_new else new_message(copy_metadata(given.metadata), given.content)
            sign_as_sent(message, self._run.run_id, SUPERLINK_NODE_ID)
            batch[id(message)] = message
        return list(batch.values())

    def _send(self, batch: Sequence[Message], timeout: float | None) -> dict[str, PendingReply]:
        self._waiting.did_other_work()
        if not batch:
            return {}
        for watcher in self.watchers:
            watcher.sent(batch)
        self._journal.sent(batch)
        ids, phase = self._give_ids(batch), self._present_phase()
        pending = self._transport.send(batch, timeout, phase.cutoff if phase else None)
        started = dict(zip(ids, pending, strict=True))
        if phase:
            phase.started.update(started)
        return started

    def _send_buffered(
        self, messages: Sequence[Message], keys: Sequence[CallKey], timeout: float | None
    ) -> list[PendingReply]:
        """The watchers are not told, since they see a buffered round's calls when it ends."""
        self._waiting.did_other_work()
        if len(batch := self._deliverable(messages)) < len(messages):
            raise RunError("the strategy has made a message for a node that does not exist")
        self._give_ids(batch)
        token = buffered_keys.set(keys)
        try:
            return self._transport.send(batch, timeout, None)
        finally:
            buffered_keys.reset(token)

    def _withdraw(self, pending: PendingReply) -> None:
        """End a buffered call that has been given up, if the transport can."""

    def _collecting(self) -> AbstractContextManager[None]:
        """Is entered while a buffered round waits for its next reply."""
        return nullcontext()

    def _give_ids(self, batch: Sequence[Message]) -> list[str]:
        with self._lock:
            ids = [f"{self._count + n + 1:0{_ID_DIGITS}d}" for n in range(len(batch))]
            self._count += len(batch)
        for message, message_id in zip(batch, ids, strict=True):
            set_message_id(message, message_id)
        return ids

    def _has_sent(self, message_id: str) -> bool:
        is_ours = len(message_id) == _ID_DIGITS and message_id.isdecimal()
        return is_ours and 0 < int(message_id) <= self._count

    def _has_client(self, client: int) -> bool:
        return 0 <= client < len(self._node_ids)

    def _can_deliver(self, message: Message) -> bool:
        """As in Flower, a message for a node that does not exist is logged, and gets no id."""
        metadata = message.metadata
        if metadata.reply_to_message_id or metadata.ttl <= 0 or not message.has_content():
            raise ValueError(
                f"the message for node {metadata.dst_node_id} must have content and a TTL above "
                "zero, and must not be a reply"
            )
        if self._has_client(client_of(metadata.dst_node_id)):
            return True
        text = f"there is no node {metadata.dst_node_id}; take ids from grid.get_node_ids()"
        log(ERROR, text)
        if category(metadata.message_type) == MessageType.TRAIN:
            self.undelivered_training = text
        return False

    def _receive(self, pending: Collection[PendingReply]) -> list[Message]:
        """Hand out the replies to one send. A sum of floats depends on its order, so fix that."""
        replies = self._hand_out(sorted(pending, key=lambda reply: reply.client))
        if not self._present_phase():
            trained = (p.result() for p in pending if category(p.message_type) == "train")
            self._tracker.waited_for([arrival for arrival in trained if arrival])
        return replies

    def _hand_out(self, pending: Sequence[PendingReply]) -> list[Message]:
        arrivals = [item.result() for item in pending]
        if not self._present_phase():
            for item, arrival in zip(pending, arrivals, strict=True):
                self._report(item, arrival)
            arrivals = [arrival for arrival in arrivals if arrival and not arrival.is_cut_off]
        replies = [arrival.reply for arrival in arrivals if arrival]
        for watcher in self.watchers:
            watcher.received(replies)
        return replies

    def _report(self, pending: PendingReply, arrival: Arrival | None) -> None:
        """Tell the tracker how a call of the app's own has ended."""
        call = pending.round, pending.client, pending.message_type
        if arrival and arrival.is_cut_off:
            self._tracker.cut_off(*call)
        elif not arrival or fault_in(pending.client, arrival.reply):
            if arrival and arrival.lost:
                self._tracker.failed(*call, arrival.lost)
            self._tracker.answered(*call, usable=False)
        else:
            self._tracker.answered(*call, usable=True, size_bytes=wire_size(arrival.reply))
            self._tracker.own_metrics.add_reply(pending.message_type, arrival.reply.content)


def _arrival_of(reply: Message, started: dict[str, PendingReply]) -> Arrival:
    """When a reply came. The app's Grid may have changed it since, or made it up."""
    pending = started.get(reply.metadata.reply_to_message_id)
    arrival = pending.result() if pending and pending.done() else None
    if arrival:
        keep_wire_size(arrival.reply, reply)
    return arrival._replace(reply=reply) if arrival else Arrival(reply)
