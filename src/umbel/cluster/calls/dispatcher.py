"""The leader's side of the calls. Clients dial in for them, so that they need no open port."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from umbel.cluster.app.ipc import Dispatch, ReplyReceived
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.protocol import (
    CallRequest,
    CallResponse,
    CallSubscription,
    EmptyMessage,
    HeldPrefix,
    RemoteFault,
)
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import (
    BrokenTransferError,
    DamagedTransferError,
    Transfers,
    resume_offset,
)
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import ChangeSignal, race
from umbel.cluster.telemetry.liveness import Liveness
from umbel.cluster.telemetry.rates import LinkRates, TimedTransfer
from umbel.errors import DiskError
from umbel.runs.disk import writing
from umbel.units import format_bytes

NOT_AGGREGATOR = "it is not the aggregator of that epoch"


@dataclass(eq=False)
class CallDispatcher:
    """Holds each client's open call until it is answered, however often the client reconnects."""

    folder: NodeFolder
    run_folder: NodeRunFolder
    changes: ChangeSignal
    transfers: Transfers
    liveness: Liveness
    app_digest: str
    epoch: int
    on_reply: Callable[[ReplyReceived], None]

    def __post_init__(self) -> None:
        self.disk_error: DiskError | None = None
        """Set if a reply could not be written to this node's disk."""
        self.rates = LinkRates()
        self._calls: dict[int, Dispatch] = {}
        self._sent_at: dict[int, float] = {}
        """For each client, when this node last began to send it a message."""
        self._streams: dict[Member, asyncio.Event] = {}
        """For each client that listens for calls, the event that wakes its stream."""
        self._uploads: dict[int, asyncio.Event] = {}
        """For each client, the event that ends its latest upload, whose connection may be dead."""
        self._partial_replies: dict[int, PartialFiles] = {}
        """For each client, what has arrived of the reply to its open call."""
        self._is_closed = False

    @property
    def has_open_calls(self) -> bool:
        """Whether any client's reply is awaited."""
        return any(call.request for call in self._calls.values())

    def online(self) -> list[Member]:
        """The clients that listen for calls and whose heartbeats arrive, however slow they are."""
        listening = (member for member in self.folder.roster.members if member in self._streams)
        return [m for m in listening if m == self.folder.me or self.liveness.recent_probe(m.name)]

    def dispatch(self, call: Dispatch) -> None:
        """Open a call for a client, or withdraw its open one."""
        self._calls[call.client] = call
        self._end_upload(call.client)
        if partials := self._partial_replies.get(call.client):
            partials.keep_only(())
        for member, wake in self._streams.items():
            if member.partition == call.client:
                wake.set()

    def close(self) -> None:
        """End every client's stream, which tells the clients at once that the term is over."""
        self._is_closed = True
        for event in (*self._streams.values(), *self._uploads.values()):
            event.set()

    async def stream_calls(
        self, client: Member, subscription: CallSubscription
    ) -> AsyncGenerator[bytes, None]:
        """Send a client each of its calls, until it reconnects or the term ends."""
        if subscription.app_digest != self.app_digest:
            raise RefusedError("it runs another app")
        if subscription.epoch != self.epoch:
            raise RefusedError(NOT_AGGREGATOR)
        if earlier := self._streams.get(client):
            earlier.set()
        self._streams[client] = wake = asyncio.Event()
        self.liveness.record_activity(client.name)
        self.changes.notify()
        sent_id, held = subscription.has, subscription.held
        try:
            while self._streams.get(client) is wake and self._serves(client):
                wake.clear()
                call = self._calls.get(client.partition)
                if call and call.request and call.request.id != sent_id:
                    sent_id = call.request.id
                    async with aclosing(self._frames(client, call, held)) as frames:
                        async for frame in frames:
                            yield frame
                    held = None
                else:
                    await wake.wait()
        finally:
            if self._streams.get(client) is wake:
                del self._streams[client]
                self.changes.notify()

    async def receive_reply(
        self, client: Member, response: CallResponse, chunks: AsyncIterator[bytes]
    ) -> EmptyMessage:
        """Spool a reply and pass it on. Only the client that was called can give it, and once."""
        request = self.refuse_late_reply(client, response)
        self._end_upload(client.partition)
        if response.profile:
            self.liveness.record_profile(client.name, response.profile)
        path, began = self.run_folder.new_spool_file("term"), time.monotonic()
        fault = (
            response.trouble
            or size_limit_fault(self.folder, client, "reply", response.size_bytes)
            or await self._spool_reply(client, response, chunks, path)
        )
        seconds = None if response.offset else time.monotonic() - began
        if fault:
            response = CallResponse(epoch=response.epoch, id=response.id, trouble=fault)
        elif client != self.folder.me:
            self._record_rates(client, request, response, began, seconds)
        # Close the call now, without waiting for the ServerApp's process to do so. Otherwise a
        # client that reconnects meanwhile would run it again, and replace its state.
        call = self._calls.get(client.partition)
        if call and call.request and call.request.id == response.id:
            del self._calls[client.partition]
        if request.is_speed_test:
            path.unlink(missing_ok=True)
            self.changes.notify()
        else:
            self.on_reply(ReplyReceived(client.partition, response, path, seconds))
        return EmptyMessage()

    def reply_held(self, client: Member, response: CallResponse) -> HeldPrefix:
        """How much of a reply has arrived. Raises if its call is over."""
        self.refuse_late_reply(client, response)
        held = self._partial_reply(client).held()
        offset = resume_offset(held, response.sha256, response.size_bytes)
        return HeldPrefix(sha256=response.sha256, offset=offset)

    def refuse_late_reply(self, client: Member, response: CallResponse) -> CallRequest:
        """Return the open call that a client's response is to. Raises if that call is over."""
        call = self._calls.get(client.partition)
        request = call.request if call and self._serves(client) else None
        if not request or (request.epoch, request.id) != (response.epoch, response.id):
            raise RefusedError("no such call is open")
        return request

    def _record_rates(
        self,
        client: Member,
        request: CallRequest,
        response: CallResponse,
        began: float,
        seconds: float | None,
    ) -> None:
        timed = partial(TimedTransfer, client.name)
        if response.message_seconds and (sent_at := self._sent_at.get(client.partition)):
            message_seconds = min(response.message_seconds, began - sent_at)
            self.rates.messages.add(timed(request.size_bytes, sent_at, message_seconds))
        if seconds:
            self.rates.replies.add(timed(response.size_bytes, began, seconds))

    def _serves(self, client: Member) -> bool:
        return not self._is_closed and client in self.folder.roster.members

    async def _spool_reply(
        self, client: Member, response: CallResponse, chunks: AsyncIterator[bytes], path: Path
    ) -> RemoteFault | None:
        """Write a reply to `path`, or return why it is useless. A refused client tries again."""
        self._uploads[client.partition] = ended = asyncio.Event()

        async def noted_chunks() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                self.refuse_late_reply(client, response)
                self.liveness.record_activity(client.name)
                yield chunk

        try:
            partials = self._partial_reply(client)
            receiving = self.transfers.receive(noted_chunks(), response, partials)
            whole = await race(ended.wait(), receiving)
            if ended.is_set():
                raise RefusedError("a later upload or call has taken its place")
            with writing(path):
                whole.replace(path)
        except DamagedTransferError as error:
            if response.offset:  # the damage may be in the part that was here
                raise RefusedError(str(error)) from None
            reason = f"client {client.partition}'s reply is damaged"
            return RemoteFault(cause="error", reason=reason)
        except BrokenTransferError as error:
            raise RefusedError(str(error)) from None
        except DiskError as error:
            self.disk_error = error
            self.changes.notify()
            raise
        return None

    def _end_upload(self, partition: int) -> None:
        if ended := self._uploads.pop(partition, None):
            ended.set()

    def _partial_reply(self, client: Member) -> PartialFiles:
        if client.partition not in self._partial_replies:
            stem = self.run_folder.new_spool_file("term")
            self._partial_replies[client.partition] = PartialFiles(stem)
        return self._partial_replies[client.partition]

    async def _frames(
        self, client: Member, call: Dispatch, held: HeldPrefix | None
    ) -> AsyncGenerator[bytes, None]:
        """A call's request, and then in chunks what the client lacks of its content."""
        if not (call.request and call.content):
            return
        try:
            file = call.content.open("rb")
        except FileNotFoundError:  # the call has just been withdrawn
            return
        with file:
            offset = resume_offset(held, call.request.sha256, call.request.size_bytes)
            self._sent_at[client.partition] = time.monotonic()
            yield call.request.model_copy(update={"offset": offset}).encode()
            async with aclosing(self.transfers.chunks(file, offset)) as chunks:
                async for chunk in chunks:
                    if self._calls.get(client.partition) is not call or not self._serves(client):
                        yield b""  # an empty chunk tells the client that the rest is not coming
                        return
                    yield chunk
                    self.liveness.record_activity(client.name)


def size_limit_fault(
    receiver: NodeFolder, client: Member, what: str, size_bytes: int
) -> RemoteFault | None:
    """The fault of a message or a reply that is over its receiver's limit, or None if it fits."""
    if size_bytes <= (limit := receiver.settings.message_limit_bytes):
        return None
    reason = (
        f"client {client.partition}'s {what} has {format_bytes(size_bytes)}, and message_limit in "
        f"the node.toml of {receiver.me.name} is {format_bytes(limit)}"
    )
    return RemoteFault(cause="error", reason=reason)
