"""The cluster's nodes as the Grid sees them: messages go to the node, and replies come back."""

import copy
import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Error, Message, Metadata, RecordDict

from umbel.cluster.app.checkpoints import ReplicatedCheckpoints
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
from umbel.cluster.rpc.protocol import MAX_FRAME_BYTES, CallRequest, CallResponse
from umbel.errors import DiskError, RunError
from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.calls import Fault, reply_with
from umbel.flower.codec import spill, wire
from umbel.flower.codec.content import size_of
from umbel.rounds.options import OWN_LOOP, refuse_without_loop
from umbel.rounds.screening.screen import fault_in
from umbel.rounds.statistics import sendings_of
from umbel.rounds.tracker import RoundTracker
from umbel.runs.blobs import Document
from umbel.runs.disk import writing
from umbel.runtime.grid import PendingReply
from umbel.selection.stragglers import Cutoff, closing_time
from umbel.units import MB, format_seconds

_MAX_HELD_BYTES = 100 * MB  # the replies to one send go to the disk beyond this


@dataclass(slots=True, kw_only=True, eq=False)
class Errand:
    """One message, from its send until its reply."""

    id: int
    client: int
    round: int
    is_in_round: bool
    subject: str
    ordinal: int
    metadata: Metadata
    seed_key: tuple[int | str, ...] | None
    content: Path
    size_bytes: int
    batch: "Batch"
    reply: PendingReply | None = field(default_factory=PendingReply)
    seconds: float = math.inf
    is_usable: bool = True
    is_cut_off: bool = False
    was_queued: bool = False
    """Whether it had to wait for an earlier call to its client."""
    last_online: float = field(default_factory=time.monotonic)


@dataclass(slots=True, eq=False)
class Batch:
    """Messages that were sent together."""

    timeout: float
    cutoff: Cutoff
    errands: list[Errand] = field(default_factory=list)
    sent_at: float = field(default_factory=time.monotonic)


class ClusterTransport:
    """Each client has one open call, since a call begins with the state that the last one left."""

    def __init__(
        self,
        setup: AppSetup,
        begin: TermStart,
        tracker: RoundTracker,
        shelf: ReplicatedCheckpoints,
        tell: Callable[[object], None],
    ) -> None:
        self.scene = begin.scene
        self.changed = threading.Condition()
        self.min_nodes = 0
        """How many the strategy needs. With fewer online, nothing is won by giving one up."""
        self.watched = threading.local()
        """Where the round loop's thread leaves a `cutoff` for a send, and finds its `errands`."""
        self.stopwatch = Stopwatch()
        self._setup = setup
        self._begin = begin
        self._tracker = tracker
        self._shelf = shelf
        self._tell = tell
        self._ever_online = set(begin.scene.online)
        self._ordinals: Counter[tuple[int, str]] = Counter()
        """The calls that the app has sent by itself, by client and subject."""
        self._ids = itertools.count(1)
        self._queues: dict[int, deque[Errand]] = defaultdict(deque)
        self._readers: Counter[Path] = Counter()
        self._spill = spill.SpillFile(setup.home.spool)

    @property
    def is_busy(self) -> bool:
        """Whether any call is open."""
        return bool(self._readers)

    @property
    def may_hand_over(self) -> bool:
        """Whether another aggregator is sure to be able to go on from the last commit."""
        return not self._shelf.has_own_sends

    def send(self, messages: Sequence[Message], timeout: float | None) -> list[PendingReply]:
        """Start the calls. Each is allowed `timeout` seconds, or its TTL if that is shorter."""
        settings, sendings = self._setup.settings, sendings_of(messages)
        if self._tracker.is_own_training(sendings):
            refuse_without_loop(settings.rules.loop_flags)
            self._tracker.notify(
                f"{OWN_LOOP}, so it has no checkpoints: if the aggregator is lost, the run goes on "
                "only if the app sends the very same messages again"
            )
        contents = {id(message.content): message.content for message in messages}
        documents = {key: wire.encode(content) for key, content in contents.items()}
        cutoff, is_in_round = getattr(self.watched, "cutoff", None), self._tracker.is_looping
        number, keys = self._tracker.sent(sendings)
        # The round loop has committed its own messages, and it alone gives a cutoff.
        subjects = [""] * len(messages) if cutoff else self._commit_own_send(messages, documents)
        files = {}
        for content_id, document in documents.items():
            path = self._setup.home.spool / f"term-{self._begin.epoch}-{next(self._ids)}"
            files[content_id] = path, document.write(path)
        batch = Batch(math.inf if timeout is None else timeout, cutoff or Cutoff())
        for message, sending, key, subject in zip(messages, sendings, keys, subjects, strict=True):
            errand = Errand(
                id=next(self._ids),
                client=sending.client,
                round=number,
                is_in_round=is_in_round,
                subject=subject,
                ordinal=self._next_ordinal(sending.client, subject) if subject else key[-1],
                metadata=copy.copy(message.metadata),
                seed_key=None if uses_system_entropy() else (settings.seed or 0, *key),
                content=files[id(message.content)][0],
                size_bytes=files[id(message.content)][1],
                batch=batch,
            )
            batch.errands.append(errand)
        if cutoff:
            self.watched.errands += batch.errands
        replies = [errand.reply for errand in batch.errands if errand.reply]
        with self.changed:
            self._readers.update(errand.content for errand in batch.errands)
            self.stopwatch.set_waiting(True)
            for errand in batch.errands:
                self._queues[errand.client].append(errand)
                errand.was_queued = len(self._queues[errand.client]) > 1
                if not errand.was_queued:
                    self._dispatch(errand)
        return replies

    def _commit_own_send(
        self, messages: Sequence[Message], documents: Mapping[int, Document]
    ) -> list[str]:
        """Give each message's subject, once the ledger knows what a successor must repeat."""
        is_in_round = self._tracker.is_looping
        place = self._shelf.last_checkpoint_id if is_in_round else ""
        hashes = {key: document.sha256() for key, document in documents.items()}
        subjects = [subject_of(m, hashes[id(m.content)], place) for m in messages]
        try:
            self._shelf.before_own_send(digests_of(messages, subjects), is_in_round=is_in_round)
        except RunError as error:
            self._tell(error)  # the run ends, even if the app catches this
            raise
        return subjects

    def _next_ordinal(self, client: int, subject: str) -> int:
        with self.changed:
            self._ordinals[client, subject] += 1
            return self._ordinals[client, subject]

    def see(self, scene: ClusterSnapshot) -> None:
        """Take in how the cluster is now."""
        with self.changed:
            self.scene = scene
            self._ever_online |= scene.online
            self.changed.notify_all()

    def deliver(self, replied: ReplyReceived) -> None:
        """Take in a reply, unless its call has been given up."""
        client, outcome, path = replied
        with self.changed:
            if (queue := self._queues.get(client)) and (errand := queue[0]).id == outcome.id:
                trouble = outcome.trouble
                body = Fault(**dict(trouble)) if trouble else self._read(errand, path)
                if not isinstance(body, Fault):
                    self._shelf.states[client] = outcome.state
                    self._time(errand, outcome)
                self._settle(errand, body)
        path.unlink(missing_ok=True)

    def give_up_on_the_late(self) -> None:
        """End the calls whose time is up, and those whose node has been away for too long."""
        with self.changed:
            now, scene = time.monotonic(), self.scene
            errands = [errand for queue in self._queues.values() for errand in queue]
            closings = {batch: _closing(batch) for batch in {errand.batch for errand in errands}}
            for errand in errands:
                client, batch, waited = errand.client, errand.batch, now - errand.batch.sent_at
                is_awaited = client in scene.online or len(scene.online) < self.min_nodes
                if is_awaited:
                    errand.last_online = now
                # A repeated round may call the lost aggregator, for which this term has waited.
                grace_seconds = self._begin.grace_seconds if client in self._ever_online else 0
                is_gone = not is_awaited and now - errand.last_online >= grace_seconds
                if is_gone or client not in scene.members:
                    self._settle(errand, Fault("dropout", f"client {client} is offline"))
                elif waited >= (limit := min(closings[batch], errand.metadata.ttl, batch.timeout)):
                    errand.is_cut_off = limit == closings[batch]
                    reason = f"client {client} gave no reply in {format_seconds(limit)}"
                    self._settle(errand, Fault("timeout", reason))

    def _dispatch(self, errand: Errand) -> None:
        metadata = errand.metadata
        order = CallRequest(
            epoch=self._begin.epoch,
            id=errand.id,
            round=errand.round,
            size_bytes=errand.size_bytes,
            message_id=metadata.message_id,
            message_type=metadata.message_type,
            group_id=metadata.group_id,
            ttl=metadata.ttl if math.isfinite(metadata.ttl) else None,
            partitions=len(self.scene.names),
            seed_key=errand.seed_key,
            state=self._shelf.states.get(errand.client),
            is_in_round=errand.is_in_round,
            subject=errand.subject,
            ordinal=errand.ordinal,
            is_retry=self._begin.is_retry,
        )
        self._tell(Dispatch(errand.client, order, errand.content))

    def _time(self, errand: Errand, outcome: CallResponse) -> None:
        if outcome.app_seconds is not None and not errand.was_queued:
            seconds = time.monotonic() - errand.batch.sent_at - outcome.app_seconds
            sizes = errand.size_bytes, outcome.size_bytes
            self.stopwatch.add(TimedCall(errand.client, seconds, *sizes, len(errand.batch.errands)))

    def _read(self, errand: Errand, path: Path) -> RecordDict | Error | Fault:
        def place(blobs: Sequence[bytes]) -> Sequence[bytes | spill.Extent]:
            if sum(map(len, blobs)) * len(errand.batch.errands) <= _MAX_HELD_BYTES:
                return blobs
            self._spill.rewind_if_unused()
            with writing(path.parent):
                return self._spill.redeem(spill.append(self._spill.fd, blobs))

        with path.open("rb") as file:
            try:
                return wire.decode(Document.read(file, MAX_FRAME_BYTES), place)
            except DiskError:
                raise
            except Exception:
                return Fault("error", f"client {errand.client} sent a reply that is malformed")

    def _settle(self, errand: Errand, body: RecordDict | Error | Fault) -> None:
        client, metadata, batch = errand.client, errand.metadata, errand.batch
        errand.seconds = time.monotonic() - batch.sent_at
        queue = self._queues[client]
        was_open = queue[0] is errand
        queue.remove(errand)
        if was_open and queue:
            self._dispatch(queue[0])
        elif was_open:
            self._tell(Dispatch(client, None))
        self._readers[errand.content] -= 1
        if not self._readers[errand.content]:
            del self._readers[errand.content]
            errand.content.unlink()
        self.stopwatch.set_waiting(self.is_busy)

        reply = reply_with(metadata, body)
        fault = body if isinstance(body, Fault) else fault_in(client, reply)
        errand.is_usable = not fault or errand.is_cut_off  # the round loop then takes it back
        if fault and not errand.is_cut_off:
            self._tracker.failed(errand.round, client, metadata.message_type, fault)
        size_bytes = size_of(body) if isinstance(body, RecordDict) else 0
        self._tracker.answered(
            errand.round,
            client,
            metadata.message_type,
            usable=errand.is_usable,
            size_bytes=size_bytes,
        )
        # As in Flower, a sender's timeout gives no reply, and an expired TTL gives an error.
        is_silent = isinstance(body, Fault) and errand.seconds >= batch.timeout
        pending, errand.reply = errand.reply, None  # the batch must not keep the arrays alive
        if pending:
            pending.set_result(None if is_silent and not errand.is_cut_off else reply)


def _closing(batch: Batch) -> float:
    """When the wait ends if no other reply comes."""
    errands = batch.errands
    return closing_time([e.seconds for e in errands], [e.is_usable for e in errands], batch.cutoff)
