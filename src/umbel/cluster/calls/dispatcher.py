"""The leader's side of the calls. Clients dial in for them, so that they need no open port."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from umbel.cluster.app.ipc import Dispatch, ReplyReceived
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import CallResponse, CallSubscription, RemoteFault, UploadReceipt
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import BrokenTransferError, Transfers
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import ChangeSignal
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import DiskError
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
        self._calls: dict[int, Dispatch] = {}
        self._streams: dict[Member, asyncio.Event] = {}
        """For each client that listens for calls, the event that wakes its stream."""
        self._uploads: dict[Member, object] = {}
        """For each client, a token of its latest upload."""
        self._is_closed = False

    def online(self) -> list[Member]:
        """The clients that listen for calls and whose heartbeats arrive, however slow they are."""
        listening = (member for member in self.folder.roster.members if member in self._streams)
        return [m for m in listening if m == self.folder.me or self.liveness.recent_probe(m.name)]

    def dispatch(self, call: Dispatch) -> None:
        """Open a call for a client, or withdraw its open one."""
        self._calls[call.client] = call
        for member, wake in self._streams.items():
            if member.partition == call.client:
                wake.set()

    def close(self) -> None:
        """End every client's stream, which tells the clients at once that the term is over."""
        self._is_closed = True
        for wake in self._streams.values():
            wake.set()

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
        self.changes.notify()
        sent_id = subscription.has
        try:
            while self._streams.get(client) is wake and self._serves(client):
                wake.clear()
                call = self._calls.get(client.partition)
                if call and call.request and call.request.id != sent_id:
                    sent_id = call.request.id
                    async with aclosing(self._frames(client, call)) as frames:
                        async for frame in frames:
                            yield frame
                else:
                    await wake.wait()
        finally:
            if self._streams.get(client) is wake:
                del self._streams[client]
                self.changes.notify()

    async def receive_reply(
        self, client: Member, response: CallResponse, chunks: AsyncIterator[bytes]
    ) -> UploadReceipt:
        """Spool a reply and pass it on. Only the client that was called can give it, and once."""
        self.refuse_late_reply(client, response)
        self._uploads[client] = upload = object()

        async def wanted_chunks() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                self.refuse_late_reply(client, response)
                if self._uploads[client] is not upload:
                    raise RefusedError("a later upload has taken its place")
                self.liveness.record_activity(client.name)
                yield chunk

        if response.profile:
            self.liveness.record_profile(client.name, response.profile)
        if fault := size_limit_fault(self.folder, client, "reply", response.size_bytes):
            response = CallResponse(epoch=response.epoch, id=response.id, trouble=fault)
        path = self.run_folder.new_spool_file("term")
        try:
            seconds = await self.transfers.spool(wanted_chunks(), response.size_bytes, path)
        except BrokenTransferError as error:
            raise RefusedError(str(error)) from None
        except DiskError as error:
            self.disk_error = error
            self.changes.notify()
            raise
        # Close the call now, without waiting for the ServerApp's process to do so. Otherwise a
        # client that reconnects meanwhile would run it again, and replace its state.
        call = self._calls.get(client.partition)
        if call and call.request and call.request.id == response.id:
            del self._calls[client.partition]
        self.on_reply(ReplyReceived(client.partition, response, path))
        return UploadReceipt(seconds=seconds)

    def refuse_late_reply(self, client: Member, response: CallResponse) -> None:
        """Raise unless a response is to this client's open call, and not to one that is over."""
        call = self._calls.get(client.partition)
        request = call.request if call and self._serves(client) else None
        if not request or (request.epoch, request.id) != (response.epoch, response.id):
            raise RefusedError("no such call is open")

    def _serves(self, client: Member) -> bool:
        return not self._is_closed and client in self.folder.roster.members

    async def _frames(self, client: Member, call: Dispatch) -> AsyncGenerator[bytes, None]:
        """A call's request, and then its content in chunks."""
        if not (call.request and call.content):
            return
        try:
            file = call.content.open("rb")
        except FileNotFoundError:  # the call has just been withdrawn
            return
        with file:
            yield call.request.encode()
            async with aclosing(self.transfers.chunks(file)) as chunks:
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
