"""The client side of the RPCs."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, Generic

import grpc
from pydantic import ValidationError

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.certificates import Credentials
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import MAX_FRAME_BYTES, SERVICE, Request, Response, RpcMethod

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_FRAME_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # or the two channels would share one connection
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 500,
    # A client that waits for calls sends nothing, and would not notice that a NAT has forgotten it.
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
}
_PORT_CLOSED = "nothing listens there"
_REFUSALS = {"PERMISSION_DENIED", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "UNIMPLEMENTED"}


class PeerError(Exception):
    """An RPC has failed. `code` names gRPC's status, or is "ENDED" for a stream that ended."""

    def __init__(self, text: str, code: str = "UNAVAILABLE") -> None:
        super().__init__(text)
        self.code = code

    @property
    def is_refusal(self) -> bool:
        """Whether the peer was reached and rejected the request, so that a retry is of no use."""
        return self.code in _REFUSALS

    @property
    def is_port_closed(self) -> bool:
        """Whether the connection itself was refused, as it is once the peer's process has died."""
        return not self.is_refusal and str(self) == _PORT_CLOSED


class Download(Generic[Response]):
    """A stream from a peer. `next` reads a response; iterating reads the bytes that follow it."""

    def __init__(self, peer: "Peer", call: Any, kind: type[Response]) -> None:
        self._peer, self._call, self._kind = peer, call, kind

    async def next(self) -> Response:
        """Wait for the next response."""
        frame = await anext(self)
        with _as_peer_error():
            return self._kind.model_validate_json(frame)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        with _as_peer_error():
            frame = await self._call.read()
        if not isinstance(frame, bytes):
            raise PeerError("it has ended the call", "ENDED")
        self._peer.heard_at = time.monotonic()
        return frame


class Peer:
    """The connections to one other node, which must present that very node's certificate.

    Transfers have a connection of their own, so that no probe queues behind one.
    """

    def __init__(self, member: Member, credentials: Credentials, at: Address | None = None) -> None:
        self.member = member
        self.heard_at = self.dialled_at = time.monotonic()
        self._address = at or member.address
        authority, certificate, key = credentials
        self._tls = grpc.ssl_channel_credentials(authority, key, certificate)
        self._channels: dict[bool, Any] = {}

    async def ask(
        self, method: RpcMethod[Request, Response], request: Request, timeout: float | None
    ) -> Response:
        """Make a unary RPC. One with no timeout goes over the connection for transfers."""
        with _as_peer_error():
            call = self._channel(is_bulk=timeout is None).unary_unary(_path(method))
            data = await call(request.encode(), timeout=timeout)
            self.heard_at = time.monotonic()
            return method.response.model_validate_json(data)

    @asynccontextmanager
    async def download(
        self, method: RpcMethod[Request, Response], request: Request
    ) -> AsyncIterator[Download[Response]]:
        """Make an RPC whose response is a stream."""
        call = self._channel(is_bulk=True).unary_stream(_path(method))(request.encode())
        try:
            yield Download(self, call, method.response)
        finally:
            call.cancel()

    async def upload(
        self,
        method: RpcMethod[Request, Response],
        request: Request,
        chunks: AsyncGenerator[bytes, None],
    ) -> Response:
        """Make an RPC whose request is followed by `chunks`."""

        async def frames() -> AsyncGenerator[bytes, None]:
            yield request.encode()
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
                    self.heard_at = time.monotonic()

        async with aclosing(frames()) as stream:
            call = self._channel(is_bulk=True).stream_unary(_path(method))()
            try:
                with _as_peer_error():
                    with suppress(asyncio.InvalidStateError):  # the peer has answered early
                        async for frame in stream:
                            await call.write(frame)
                        await call.done_writing()
                    data = await call
            finally:
                call.cancel()
        with _as_peer_error():
            return method.response.model_validate_json(data)

    async def hang_up(self) -> None:
        """Close the connections, failing every RPC. The next dials anew, free of TCP's backoff."""
        channels, self._channels = self._channels, {}
        self.dialled_at = time.monotonic()
        for channel in channels.values():
            await channel.close()

    def _channel(self, *, is_bulk: bool) -> Any:
        if is_bulk not in self._channels:
            options = _OPTIONS | {"grpc.ssl_target_name_override": self.member.tls_name}
            self._channels[is_bulk] = grpc.aio.secure_channel(
                f"dns:///{self._address}", self._tls, list(options.items())
            )
        return self._channels[is_bulk]


def _path(method: RpcMethod[Any, Any]) -> str:
    return f"/{SERVICE}/{method.name}"


@contextmanager
def _as_peer_error() -> Iterator[None]:
    """Turn the ways in which gRPC fails into a `PeerError`."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        code, details = error.code().name, error.details() or ""
        raise PeerError(
            details if code in _REFUSALS else _plain_cause(code, details), code
        ) from None
    except ValidationError:
        raise PeerError("its answer is malformed") from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise PeerError("no answer") from None  # `hang_up` cancelled the RPC, not this task


def _plain_cause(code: str, details: str) -> str:
    """Say in a few words why a peer could not be reached."""
    causes = {
        "refused": _PORT_CLOSED,
        "certificate": "it is not this cluster's node",
        "hostname verification": "it is not this cluster's node",
        "resolv": "its name is not known",
        "unreachable": "there is no route to it",
        "no route": "there is no route to it",
    }
    return next((cause for hint, cause in causes.items() if hint in details.lower()), "no answer")
