"""The aggregator's side of the calls. Clients dial in, so that they need no open port."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from umbel.cluster.app.ipc import Dispatch, ReplyReceived
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import CallResponse, CallSubscription, RemoteFault, UploadReceipt
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import BrokenTransferError
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.telemetry.prober import Prober
from umbel.errors import DiskError
from umbel.units import format_bytes

NOT_AGGREGATOR = "it is not the aggregator of that epoch"


class CallDispatcher:
    """Holds each client's open call until it is answered, however often the client reconnects."""

    def __init__(self, outlook: NodeState, prober: Prober, epoch: int) -> None:
        self.on_reply: Callable[[ReplyReceived], None] = lambda replied: None
        self.disk_error: DiskError | None = None
        self._outlook = outlook
        self._prober = prober
        self._epoch = epoch
        self._calls: dict[int, Dispatch] = {}
        self._streams: dict[Member, asyncio.Event] = {}
        self._uploads: dict[Member, object] = {}
        self._is_closed = False

    def online(self) -> list[Member]:
        """The clients that listen for calls, and whose heartbeat goes on. They may be slow."""
        me, members = self._outlook.me, self._outlook.roster.members
        listening = (member for member in members if member in self._streams)
        return [m for m in listening if m == me or self._prober.last_probe_from(m.name)]

    def dispatch(self, call: Dispatch) -> None:
        """Open a client's call, or close it."""
        self._calls[call.client] = call
        for member, wake in self._streams.items():
            if member.partition == call.client:
                wake.set()

    def close(self) -> None:
        """End the term. The clients hear of that at once."""
        self._is_closed = True
        for wake in self._streams.values():
            wake.set()

    async def orders(self, client: Member, asked: CallSubscription) -> AsyncGenerator[bytes, None]:
        """Send a client each of its calls."""
        outlook = self._outlook
        if asked.app_digest != outlook.manifest.app_digest:
            raise RefusedError("it runs another app")
        if asked.epoch != self._epoch:
            raise RefusedError(NOT_AGGREGATOR)
        if earlier := self._streams.get(client):
            earlier.set()
        self._streams[client] = wake = asyncio.Event()
        outlook.changes.notify()
        sent = asked.has
        try:
            while self._streams.get(client) is wake and self._serves(client):
                wake.clear()
                call = self._calls.get(client.partition)
                if call and call.order and call.order.id != sent:
                    sent = call.order.id
                    async with aclosing(self._frames(client, call)) as frames:
                        async for frame in frames:
                            yield frame
                else:
                    await wake.wait()
        finally:
            if self._streams.get(client) is wake:
                del self._streams[client]
                outlook.changes.notify()

    async def reply(
        self, client: Member, outcome: CallResponse, chunks: AsyncIterator[bytes]
    ) -> UploadReceipt:
        """Take a reply. Only the client that was called can give it, and only once."""
        outlook = self._outlook
        self.require_open(client, outcome)
        self._uploads[client] = upload = object()

        def require_wanted() -> None:
            self.require_open(client, outcome)
            if self._uploads[client] is not upload:
                raise RefusedError("a later upload has taken its place")

        async def wanted_chunks() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                require_wanted()
                self._prober.heard_from(client.name)
                yield chunk

        if outcome.profile:
            self._prober.take_profile(client.name, outcome.profile)
        if outcome.size_bytes > (limit := outlook.folder.settings.message_limit_bytes):
            reason = too_large(client, "reply", outcome.size_bytes, limit, outlook.me)
            outcome = CallResponse(epoch=outcome.epoch, id=outcome.id, trouble=reason)
        path = outlook.home.new_spool_file("term")
        try:
            received = await outlook.transfers.receive(
                wanted_chunks(), outcome.size_bytes, path, is_kept=False
            )
        except BrokenTransferError as error:
            raise RefusedError(str(error)) from None
        except DiskError as error:
            self.disk_error = error
            outlook.changes.notify()
            raise
        # At once, or a client that reconnects now would run the call again, and replace its state.
        if (
            (call := self._calls.get(client.partition))
            and call.order
            and call.order.id == outcome.id
        ):
            del self._calls[client.partition]
        self.on_reply(ReplyReceived(client.partition, outcome, path))
        return UploadReceipt(seconds=received.seconds)

    def require_open(self, client: Member, outcome: CallResponse) -> None:
        """Refuse an outcome that is not of this client's open call."""
        call = self._calls.get(client.partition)
        order = call.order if call and self._serves(client) else None
        if not order or (order.epoch, order.id) != (outcome.epoch, outcome.id):
            raise RefusedError("no such call is open")

    def _serves(self, client: Member) -> bool:
        return not self._is_closed and client in self._outlook.roster.members

    async def _frames(self, client: Member, call: Dispatch) -> AsyncGenerator[bytes, None]:
        if not (call.order and call.content):
            return
        try:
            file = call.content.open("rb")
        except FileNotFoundError:  # it has just been given up
            return
        with file:
            yield call.order.encode()
            async with aclosing(self._outlook.transfers.chunks(file)) as chunks:
                async for chunk in chunks:
                    if self._calls.get(client.partition) is not call or not self._serves(client):
                        yield b""  # the rest is not coming
                        return
                    yield chunk
                    self._prober.heard_from(client.name)


def too_large(
    client: Member, what: str, size_bytes: int, limit: int, receiver: Member
) -> RemoteFault:
    """The trouble with a message that is over its receiver's limit."""
    reason = (
        f"client {client.partition}'s {what} has {format_bytes(size_bytes)}, and message_limit in "
        f"the node.toml of {receiver.name} is {format_bytes(limit)}"
    )
    return RemoteFault(cause="error", reason=reason)
