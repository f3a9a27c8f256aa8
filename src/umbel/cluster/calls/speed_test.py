"""Measures a client's link in both directions, while no other transfer is under way.

That tells whether the client's own link limits its rate, or the leader's: see `telemetry/rates.py`.
Each direction gets a new connection, since TCP is slow to outgrow the rate that an old one has had.
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from umbel.cluster.app.ipc import Dispatch
from umbel.cluster.calls.dispatcher import CallDispatcher
from umbel.cluster.membership.certificates import Credentials
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import (
    TEST_DOWNLINK,
    TEST_UPLINK,
    CallRequest,
    DownlinkReport,
    EmptyMessage,
)
from umbel.cluster.rpc.server import RefusedError
from umbel.units import MB

_SECONDS_EACH_WAY = 2.0
_MAX_BYTES = 4 * MB
_MIN_CHUNK_BYTES = 2000
_CHUNKS_IN_SENT = 32
_MAX_SECONDS = 8.0  # for one client, with the handshakes
_SHARE_OF_TERM = 0.01
_SHARE_AT_END = 0.2
_MAX_SECONDS_AT_ONCE = 12.0
_PAUSE_SECONDS = 10.0
_FIRST_ID = 2**62  # beyond those of the app's calls


@dataclass(eq=False)
class SpeedTests:
    """The leader's side. It tests a client at most once in a term, and only if that is in doubt."""

    dispatcher: CallDispatcher

    def __post_init__(self) -> None:
        self._began = self._considered_at = time.monotonic()
        self._spent_seconds = 0.0
        self._tested: set[str] = set()
        self._client: Member | None = None

    async def between_calls(self) -> None:
        """Hold the training up for tests, if it has run so long that they cost it little."""
        now = time.monotonic()
        if now - self._considered_at > _PAUSE_SECONDS:
            self._considered_at = now
            await self._run(_SHARE_OF_TERM * (now - self._began) - self._spent_seconds)

    async def at_end(self) -> None:
        """Make the tests for which the run has been too short."""
        await self._run(_SHARE_AT_END * (time.monotonic() - self._began))

    async def serve_downlink(self, client: Member) -> AsyncGenerator[bytes, None]:
        """Send a client bytes to time, until it hangs up."""
        self._require_turn(client)
        yield EmptyMessage().encode()
        async for chunk in _filler():
            yield chunk

    async def serve_uplink(
        self, client: Member, report: DownlinkReport, chunks: AsyncIterator[bytes]
    ) -> EmptyMessage:
        """Record a client's downlink, and time the bytes that it sends."""
        self._require_turn(client)
        self.dispatcher.rates.messages.add_test(client.name, report.bps)
        self.dispatcher.rates.replies.add_test(client.name, await _arrival_bps(chunks))
        return EmptyMessage()

    def _require_turn(self, client: Member) -> None:
        if client != self._client:
            raise RefusedError("this node has not been asked for a speed test")

    async def _run(self, seconds: float) -> None:
        """Test one client after another, while there is time for a whole test."""
        began, dispatcher = time.monotonic(), self.dispatcher
        last_start = began + min(seconds, _MAX_SECONDS_AT_ONCE) - 2 * _SECONDS_EACH_WAY
        while not dispatcher.has_open_calls and time.monotonic() < last_start:
            online = {m.name: m for m in dispatcher.online() if m.name not in self._tested}
            if not (names := [name for name in dispatcher.rates.in_doubt() if name in online]):
                break
            await self._test(online[names[0]])
        self._spent_seconds += time.monotonic() - began

    async def _test(self, client: Member) -> None:
        """A client may have no open port, so it is asked by a call, which it answers when done."""
        dispatcher, self._client = self.dispatcher, client
        self._tested.add(client.name)
        request = CallRequest(
            is_speed_test=True,
            epoch=dispatcher.epoch,
            id=_FIRST_ID + len(self._tested),
            round=0,
            message_id="",
            message_type="",
            group_id="",
            ttl=None,
            partitions=0,
            seed_key=None,
            state=None,
            is_in_round=False,
            subject="",
            ordinal=0,
            is_retry=False,
        )
        dispatcher.dispatch(Dispatch(client.partition, request, Path(os.devnull)))
        await dispatcher.changes.within(_MAX_SECONDS, lambda: not dispatcher.has_open_calls)
        dispatcher.dispatch(Dispatch(client.partition, None))
        self._client = None


async def take_speed_test(leader: Member, credentials: Credentials) -> None:
    """The client's side. If the link breaks, the rates stay unknown."""
    peer = Peer(leader, credentials)
    try:
        with suppress(PeerError, TimeoutError):
            async with asyncio.timeout(_MAX_SECONDS):
                async with peer.download(TEST_DOWNLINK, EmptyMessage()) as download:
                    await download.next()
                    report = DownlinkReport(bps=await _arrival_bps(download))
                await peer.hang_up()
                await peer.upload(TEST_UPLINK, report, _filler())
    finally:
        await peer.hang_up()


async def _filler() -> AsyncGenerator[bytes, None]:
    sent_bytes = 0
    while sent_bytes < _MAX_BYTES:
        yield (chunk := bytes(max(_MIN_CHUNK_BYTES, sent_bytes // _CHUNKS_IN_SENT)))
        sent_bytes += len(chunk)


async def _arrival_bps(chunks: AsyncIterator[bytes]) -> float:
    """The mean rate at which chunks come from now on, for the length of a test; 0 if none does."""
    began, size_bytes, bps = time.monotonic(), 0, 0.0
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_EACH_WAY):
            while size_bytes < _MAX_BYTES and (chunk := await anext(chunks, b"")):
                size_bytes += len(chunk)
                bps = 8 * size_bytes / (time.monotonic() - began)
    return bps
