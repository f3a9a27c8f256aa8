"""The server side of the RPCs. A handler sees only requests that are well formed and allowed."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from grpc import StatusCode
from pydantic import ValidationError

from umbel.cluster.membership.addresses import Address
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import (
    MAX_FRAME_BYTES,
    SERVICE,
    Access,
    Request,
    Response,
    RpcMethod,
)
from umbel.errors import InputError, UmbelError

NOT_LISTED = "the roster here does not list this node"

_Context = Any
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_FRAME_BYTES,
    "grpc.max_concurrent_streams": 32,
    "grpc.server_handshake_timeout_ms": 30_000,
    "grpc.keepalive_time_ms": 120_000,  # only to clear up after peers that have vanished
    "grpc.keepalive_timeout_ms": 600_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
}


class RefusedError(Exception):
    """A handler raises this to reject a request. The sender gets its text in a `PeerError`."""


class _Frames:
    """The frames of an upload.

    gRPC's own iterator is a reference cycle unless it is read to its end. That would keep each
    call's buffers until the next full collection of garbage, which may be thousands of rounds away.
    """

    def __init__(self, context: _Context) -> None:
        self._context = context

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if not isinstance(frame := await self._context.read(), bytes):
            raise StopAsyncIteration
        return frame


class RpcServer:
    """Passes each handler the request, and the member whose certificate the sender presented."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._handlers: dict[str, Any] = {}

    def add_unary(
        self,
        method: RpcMethod[Request, Response],
        handle: Callable[[Member, Request], Awaitable[Response]],
    ) -> None:
        """Register the handler of an RPC with one request and one response."""

        async def serve(data: bytes, context: _Context) -> bytes:
            async with self._authorized(method, context) as sender:
                return (await handle(sender, method.request.model_validate_json(data))).encode()

        self._handlers[method.name] = grpc.unary_unary_rpc_method_handler(serve)

    def add_download(
        self,
        method: RpcMethod[Request, Any],
        handle: Callable[[Member, Request], AsyncGenerator[bytes, None]],
    ) -> None:
        """Register the handler of an RPC whose response is a stream."""

        async def serve(data: bytes, context: _Context) -> None:
            async with self._authorized(method, context) as sender:
                request = method.request.model_validate_json(data)
                async with aclosing(handle(sender, request)) as frames:
                    async for frame in frames:
                        await context.write(frame)

        self._handlers[method.name] = grpc.unary_stream_rpc_method_handler(serve)

    def add_upload(
        self,
        method: RpcMethod[Request, Response],
        handle: Callable[[Member, Request, AsyncIterator[bytes]], Awaitable[Response]],
    ) -> None:
        """Register the handler of an RPC whose request is followed by bytes."""

        async def serve(_frames: object, context: _Context) -> bytes:
            frames = _Frames(context)
            async with self._authorized(method, context) as sender:
                request = method.request.model_validate_json(await anext(frames, b""))
                return (await handle(sender, request, frames)).encode()

        self._handlers[method.name] = grpc.stream_unary_rpc_method_handler(serve)

    @asynccontextmanager
    async def listening(self, address: Address) -> AsyncIterator[None]:
        """Serve the registered RPCs for as long as the `async with` block lasts."""
        authority, certificate, key = self._folder.credentials
        tls = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
        handlers = [grpc.method_handlers_generic_handler(SERVICE, self._handlers)]
        server = grpc.aio.server(handlers=handlers, options=list(_OPTIONS.items()))
        try:
            server.add_secure_port(str(address), tls)
        except RuntimeError:
            raise InputError(f"cannot listen on {address}") from None
        await server.start()
        try:
            yield
        finally:
            await server.stop(0.2)

    @asynccontextmanager
    async def _authorized(
        self, method: RpcMethod[Any, Any], context: _Context
    ) -> AsyncIterator[Member]:
        """Identify the sender, check its access, and turn the handler's errors into statuses."""
        roster = self._folder.roster
        names = {
            n.decode() for n in context.auth_context().get("x509_subject_alternative_name", ())
        }
        sender = next((member for member in roster.members if member.tls_name in names), None)
        if not sender and (old := next((m for m in roster.shut_out if m.tls_name in names), None)):
            await context.abort(StatusCode.PERMISSION_DENIED, roster.why_shut_out(old))
        if method.access >= Access.MEMBER and not sender:
            await context.abort(StatusCode.PERMISSION_DENIED, NOT_LISTED)
        if method.access >= Access.VOTER and not (sender and sender.is_voter):
            await context.abort(StatusCode.PERMISSION_DENIED, "only a voter may ask that")
        try:
            yield sender or _UNLISTED
        except ValidationError:
            await context.abort(StatusCode.INVALID_ARGUMENT, "the request is malformed")
        except (RefusedError, UmbelError) as error:
            await context.abort(StatusCode.FAILED_PRECONDITION, str(error))


_UNLISTED = Member(name="", partition=-1, serial=0, address=None, is_voter=False, is_founder=False)
"""Stands for a sender with a valid certificate that the roster does not list."""
