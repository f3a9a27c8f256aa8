"""A TCP proxy that delays the links between processes on one machine. It needs no root."""

import asyncio
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from umbel.cluster.tasks import race, stop, wait_forever

_CHUNK_BYTES = 1 << 18
_CHUNKS_IN_FLIGHT = 64


Ports = tuple[int, int]
"""A connection's local port and its remote one. Two connections may share either."""


class LinkDelay(NamedTuple):
    """One link. With a `loss` of 1 it is down, and holds back its bytes as TCP would."""

    rtt_seconds: float = 0.0
    jitter_seconds: float = 0.0
    loss: float = 0.0

    def one_way_seconds(self, rng: random.Random) -> float:
        """Draw the time that a chunk takes in one direction."""
        return max(0, rng.gauss(self.rtt_seconds / 2, self.jitter_seconds / 2**0.5))


class DelayProxy:
    """Listens on the ports that nodes dial, and forwards each connection with its link's delay.

    `ports` maps each such port to the node behind it and the port on which that really listens.
    `dialler` names the node that has opened a connection, or returns None for any other program,
    whose connection is not delayed.
    """

    def __init__(
        self, ports: Mapping[int, tuple[str, int]], dialler: Callable[[Ports], str | None]
    ) -> None:
        self.links: dict[tuple[str, str], LinkDelay] = {}
        """Keyed by the node that dials and the node that listens. It may be changed at any time."""
        self._ports = ports
        self._dialler = dialler
        self._rng = random.Random(0)
        self._loop = asyncio.new_event_loop()
        self._servers = [self._loop.run_until_complete(self._listen(port)) for port in ports]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Drop all connections."""

        async def close() -> None:
            for server in self._servers:
                server.close()
            await stop(*asyncio.all_tasks() - {asyncio.current_task()})

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self, port: int) -> asyncio.Server:
        async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            owner, true_port = self._ports[port]
            with suppress(OSError, asyncio.CancelledError), closing(writer):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", true_port)
                with closing(far_writer):
                    dialler = await asyncio.to_thread(
                        self._dialler, (writer.get_extra_info("peername")[1], port)
                    )
                    pair = (dialler or "", owner)
                    await race(
                        self._forward(reader, far_writer, pair),
                        self._forward(far_reader, writer, pair),
                    )

        return await asyncio.start_server(connect, "127.0.0.1", port)

    async def _forward(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pair: tuple[str, str]
    ) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)

        async def read() -> None:
            while True:
                chunk, link = await reader.read(_CHUNK_BYTES), self.links.get(pair, LinkDelay())
                # A lost packet is resent after about a round trip, and delays those behind it.
                resend_seconds = link.rtt_seconds if self._rng.random() < link.loss else 0
                await in_flight.put(
                    (time.monotonic() + link.one_way_seconds(self._rng) + resend_seconds, chunk)
                )
                if not chunk:
                    await wait_forever()

        async def write() -> None:
            while True:
                due, chunk = await in_flight.get()
                await asyncio.sleep(due - time.monotonic())
                while self.links.get(pair, LinkDelay()).loss == 1:
                    await asyncio.sleep(0.05)
                if not chunk:
                    return
                writer.write(chunk)
                await writer.drain()

        await race(read(), write())
