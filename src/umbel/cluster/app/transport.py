"""The cluster's transport: hands each call to the node, which sends it to the client's node."""

import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from flwr.app import Error, Message, RecordDict

from umbel.cluster.app.checkpoints import ReplicatedCheckpoints
from umbel.cluster.app.contents import CompressedSend, SentContent, encode_content, read_reply
from umbel.cluster.app.ipc import (
    AppSetup,
    ClusterSnapshot,
    Dispatch,
    ReplyReceived,
    TermStart,
    TimedCall,
)
from umbel.cluster.app.own_sends import digests_of, subject_of
from umbel.cluster.app.stopwatch import Stopwatch
from umbel.cluster.rpc.protocol import CallRequest
from umbel.errors import RunError
from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.calls import Fault, fault_in, late_fault, reply_with
from umbel.flower.codec.content import set_wire_size
from umbel.rounds.network import Arrival
from umbel.rounds.options import OWN_LOOP
from umbel.rounds.tracker import RoundTracker, buffered_keys
from umbel.runs.blobs import Document
from umbel.runs.disk import DiskFullError
from umbel.runtime.compression import CompressedContent
from umbel.runtime.spilling import ReplyStore
from umbel.runtime.transport import OpenCall, PendingReply, Transport
from umbel.selection.stragglers import Cutoff, closing_time


class _ContentFile(NamedTuple):
    """A message's content in a file, from which the node sends it."""

    path: Path
    size_bytes: int
    sha256: str


@dataclass(slots=True, eq=False)
class _Send:
    """Calls whose messages were sent together."""

    timeout: float
    cutoff: Cutoff
    is_awaited: bool
    """False for buffered calls, which stay open while the server does its own work."""
    calls: list["_NodeCall"] = field(default_factory=list)
    sent_at: float = field(default_factory=time.monotonic)

    def closing_seconds(self) -> float:
        """How long after the send the wait ends, if no other reply comes."""
        seconds = [call.seconds for call in self.calls]
        return closing_time(seconds, [not call.has_failed for call in self.calls], self.cutoff)


@dataclass(slots=True, kw_only=True, eq=False)
class _NodeCall:
    """A call, with what is needed to send it to its node, and to know when to give it up."""

    call: OpenCall
    id: int
    send: _Send
    content: _ContentFile
    sent: CompressedSend | None
    is_seeded: bool
    is_in_round: bool
    subject: str
    """Names a message that the app sends by itself. It is empty for the round loop's."""
    ordinal: int
    """Which of its client's calls with this subject, or else of this type in this round, it is."""
    seconds: float = math.inf
    """How long after the send it ended."""
    has_failed: bool = False
    was_queued: bool = False
    """Whether it had to wait for an earlier call to its client."""
    last_online: float = field(default_factory=time.monotonic)


class ClusterTransport(Transport[SentContent]):
    """Sends each client one call at a time, since a call starts from the state that the last left.

    `tell_node` passes a message to the node's own process.
    """

    def __init__(
        self,
        setup: AppSetup,
        term: TermStart,
        tracker: RoundTracker,
        checkpoints: ReplicatedCheckpoints,
        tell_node: Callable[[object], None],
    ) -> None:
        super().__init__(setup.options, setup.options.seed or 0, tracker)
        self.snapshot = term.snapshot
        self.changed = threading.Condition()
        """Guards the open calls, and is notified when `snapshot` is replaced."""
        self.min_nodes = 0
        """How many nodes the strategy needs. While fewer are online, no absent one is given up."""
        self.stopwatch = Stopwatch()
        self._setup = setup
        self._term = term
        self._checkpoints = checkpoints
        self._tell_node = tell_node
        self._ever_online = set(term.snapshot.online)
        self._own_send_counts: Counter[tuple[int, str]] = Counter()
        """The calls that the app has sent by itself, by client and subject."""
        self._waits = 0
        self._ids = itertools.count(1)
        self._queues: dict[int, deque[_NodeCall]] = defaultdict(deque)
        self._file_users: Counter[Path] = Counter()
        """How many open calls need each content file."""
        self._replies = ReplyStore(setup.run_folder.spool, math.inf, can_spill=True)
        self._spill = self._replies.new_file()

    @property
    def is_busy(self) -> bool:
        """Whether any call is open."""
        return bool(self._file_users)

    @property
    def may_hand_over(self) -> bool:
        """Whether another aggregator is sure to be able to go on from the last commit."""
        return self._checkpoints.is_complete

    def update_snapshot(self, snapshot: ClusterSnapshot) -> None:
        """Record how the cluster is now."""
        with self.changed:
            self.snapshot = snapshot
            self._ever_online |= snapshot.online
            self.changed.notify_all()

    def receive_reply(self, received: ReplyReceived) -> None:
        """Deliver a reply that the node has received, unless its call has been given up."""
        client, response, path, _ = received
        with self.changed:
            if (queue := self._queues.get(client)) and (entry := queue[0]).id == response.id:
                if response.trouble:
                    self._end(entry, Fault(**dict(response.trouble)))
                else:
                    self._take_in(entry, received)
        path.unlink(missing_ok=True)

    def withdraw(self, pending: PendingReply) -> None:
        """Take back a call whose reply is no longer wanted, unless it has ended."""
        with self.changed:
            for entry in [e for e in self._queues[pending.client] if e.call.pending is pending]:
                self._dequeue(entry)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count this time as a wait for the clients, and not as the server's own."""
        self._add_waits(1)
        try:
            yield
        finally:
            self._add_waits(-1)

    def drop_late_calls(self) -> None:
        """End the calls whose time is up, and those whose node has been offline for too long."""
        with self.changed:
            now, snapshot = time.monotonic(), self.snapshot
            entries = [entry for queue in self._queues.values() for entry in queue]
            closings = {send: send.closing_seconds() for send in {entry.send for entry in entries}}
            for entry in entries:
                client, send = entry.call.client, entry.send
                is_awaited = client in snapshot.online or len(snapshot.online) < self.min_nodes
                if is_awaited:
                    entry.last_online = now
                # A repeated round may call the lost aggregator, for which this term has waited.
                grace_seconds = self._term.grace_seconds if client in self._ever_online else 0
                is_gone = not is_awaited and now - entry.last_online >= grace_seconds
                limit = min(closings[send], entry.call.metadata.ttl, send.timeout)
                if is_gone or client not in snapshot.members:
                    self._end(entry, Fault("dropout", f"client {client} is offline"))
                elif now - send.sent_at >= limit:
                    is_cut_off = entry.call.is_in_phase and limit == closings[send]
                    self._end(entry, late_fault(client, limit), is_cut_off=is_cut_off)

    def _encode(self, content: RecordDict, compressed: CompressedContent | None) -> SentContent:
        return encode_content(content, compressed)

    def _on_own_loop(self) -> None:
        self._tracker.notify(
            f"{OWN_LOOP}, so it has no checkpoints: if the aggregator is lost, the run goes on "
            "only if the app sends the very same messages again; umbel.resumable gives it some"
        )

    def _start(
        self,
        calls: Sequence[OpenCall],
        messages: Sequence[Message],
        contents: Sequence[SentContent],
        timeout: float | None,
        cutoff: Cutoff | None,
    ) -> None:
        documents = {id(content): content.document for content in contents}
        hashes = {key: document.sha256() for key, document in documents.items()}
        is_committed = (cutoff and not self._tracker.is_in_custom_phase) or buffered_keys.get()
        if is_committed:  # by the round loop
            subjects = [""] * len(calls)
        else:
            subjects = self._commit_own_send(messages, [hashes[id(c)] for c in contents])
        files = {key: self._write_content(documents[key], hashes[key]) for key in documents}
        send = _Send(
            math.inf if timeout is None else timeout, cutoff or Cutoff(), not buffered_keys.get()
        )
        with self.changed:
            if not self.is_busy:
                self._replies.begin_round()
            send.calls = [
                _NodeCall(
                    call=call,
                    id=next(self._ids),
                    send=send,
                    content=files[id(content)],
                    sent=content.compressed,
                    is_seeded=not uses_system_entropy(),
                    is_in_round=self._tracker.is_looping,
                    subject=subject,
                    ordinal=self._next_ordinal(call, subject),
                )
                for call, content, subject in zip(calls, contents, subjects, strict=True)
            ]
            self._file_users.update(entry.content.path for entry in send.calls)
            self._add_waits(len(calls) if send.is_awaited else 0)
            for entry in send.calls:
                queue = self._queues[entry.call.client]
                entry.was_queued = bool(queue)
                queue.append(entry)
                if not entry.was_queued:
                    self._dispatch(entry)

    def _commit_own_send(self, messages: Sequence[Message], hashes: Sequence[str]) -> list[str]:
        """Commit what a successor would have to repeat, and return each message's subject."""
        is_in_round = self._tracker.is_looping
        place = self._checkpoints.last_checkpoint_id if is_in_round else ""
        subjects = [subject_of(m, h, place) for m, h in zip(messages, hashes, strict=True)]
        try:
            self._checkpoints.before_own_send(
                digests_of(messages, subjects), is_in_round=is_in_round
            )
        except RunError as error:
            self._tell_node(error)  # the run ends, even if the app catches this
            raise
        return subjects

    def _write_content(self, document: Document, sha256: str) -> _ContentFile:
        path = self._setup.run_folder.spool / f"term-{self._term.epoch}-{next(self._ids)}"
        try:
            return _ContentFile(path, document.write(path), sha256)
        except DiskFullError as error:
            self._tell_node(error)  # the term ends, even if the app catches this
            raise

    def _next_ordinal(self, call: OpenCall, subject: str) -> int:
        if not subject:
            return call.seed_key[-1]
        self._own_send_counts[call.client, subject] += 1
        return self._own_send_counts[call.client, subject]

    def _dispatch(self, entry: _NodeCall) -> None:
        call, metadata = entry.call, entry.call.metadata
        request = CallRequest(
            epoch=self._term.epoch,
            id=entry.id,
            round=call.round,
            size_bytes=entry.content.size_bytes,
            sha256=entry.content.sha256,
            message_id=metadata.message_id,
            message_type=metadata.message_type,
            group_id=metadata.group_id,
            ttl=metadata.ttl if math.isfinite(metadata.ttl) else None,
            partitions=len(self.snapshot.names),
            seed_key=call.seed_key if entry.is_seeded else None,
            state=self._checkpoints.states.get(call.client),
            is_in_round=entry.is_in_round,
            subject=entry.subject,
            ordinal=entry.ordinal,
            is_retry=self._term.is_retry,
        )
        self._tell_node(Dispatch(call.client, request, entry.content.path))

    def _record_timing(self, entry: _NodeCall, received: ReplyReceived) -> None:
        client, response, _, reply_seconds = received
        if response.app_seconds is not None and not entry.was_queued:
            seconds = time.monotonic() - entry.send.sent_at - response.app_seconds
            self.stopwatch.add(TimedCall(client, seconds, response.message_seconds, reply_seconds))

    def _take_in(self, entry: _NodeCall, received: ReplyReceived) -> None:
        client, response, path, _ = received
        body, wire_bytes = read_reply(
            client, path, entry.sent, lambda blobs: self._replies.store(blobs, self._spill)
        )
        if not isinstance(body, Fault):
            self._checkpoints.states[client] = response.state
            self._record_timing(entry, received)
        self._end(entry, body, wire_bytes=wire_bytes)

    def _end(
        self,
        entry: _NodeCall,
        body: RecordDict | Error | Fault,
        *,
        is_cut_off: bool = False,
        wire_bytes: int | None = None,
    ) -> None:
        call = entry.call
        entry.seconds = time.monotonic() - entry.send.sent_at
        self._dequeue(entry)
        reply = reply_with(call.metadata, body)
        if wire_bytes is not None:
            set_wire_size(reply, wire_bytes)
        if is_cut_off:
            self._tracker.call_ended(call.round)
            self._tracker.cut_off(call.round, call.client, call.metadata.message_type)
        else:
            fault = body if isinstance(body, Fault) else fault_in(call.client, reply)
            entry.has_failed = bool(fault)
            self._record_end(call, reply, fault)
        # As in Flower, the sender's timeout gives no reply, and an expired TTL gives an error.
        has_timed_out = isinstance(body, Fault) and entry.seconds >= entry.send.timeout
        arrival = Arrival(reply, entry.seconds, is_cut_off=is_cut_off)
        call.deliver(None if has_timed_out and not is_cut_off else arrival)

    def _dequeue(self, entry: _NodeCall) -> None:
        """Start the client's next call, if it has one, and delete a content that none needs."""
        client, path = entry.call.client, entry.content.path
        queue = self._queues[client]
        was_dispatched = queue[0] is entry
        queue.remove(entry)
        if was_dispatched and queue:
            self._dispatch(queue[0])
        elif was_dispatched:
            self._tell_node(Dispatch(client, None))
        self._file_users[path] -= 1
        if not self._file_users[path]:
            del self._file_users[path]
            path.unlink()
        self._add_waits(-1 if entry.send.is_awaited else 0)

    def _add_waits(self, count: int) -> None:
        with self.changed:
            self._waits += count
            self.stopwatch.set_waiting(self._waits > 0)
