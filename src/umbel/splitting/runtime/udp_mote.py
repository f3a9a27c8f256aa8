"""Connects a mote to UDP sockets on loopback, and is the main module of a mote's process."""

import contextlib
import os
import pickle
import random
import select
import socket
import sys
import time
from typing import IO

from umbel.splitting.packets import MAX_PACKET_BYTES, Packet
from umbel.splitting.runtime.mote import Mote
from umbel.splitting.runtime.mote_config import OutgoingPacket

_LOOPBACK, _BROADCAST = "127.0.0.1", "127.255.255.255"
_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.02, 0.32
_BUFFER_BYTES = 2**22


class UdpEndpoint:
    """A mote's two sockets: its own, and one on the channel that all motes share for broadcasts.

    The channel is the port number of the sink's own socket, which keeps two runs apart.
    """

    def __init__(self, mote: Mote, channel: int | None, loss: float, seed: int) -> None:
        self._mote, self._loss = mote, loss
        self._random = random.Random(f"{seed} {mote.config.number}")
        self._own = _bound(_LOOPBACK, 0, socket.SO_BROADCAST)
        self.channel: int = channel or self._own.getsockname()[1]
        self._shared = _bound(_BROADCAST, self.channel, socket.SO_REUSEADDR)
        self._peers: dict[int, tuple[str, int]] = {}
        self._wait_seconds = _FIRST_WAIT_SECONDS

    def send(self, outgoing: list[OutgoingPacket]) -> None:
        """Send packets. A unicast goes to the address that the peer last sent from."""
        for data, to in outgoing:
            if address := (_BROADCAST, self.channel) if to is None else self._peers.get(to):
                self._own.sendto(data, address)

    def listen(self, control: IO[bytes] | None = None) -> bool:
        """Pass arriving packets to the mote, until it has waited too long for one that it needs.

        Returns False as soon as the `control` pipe can be read, and otherwise True. Without such a
        pipe, it also returns when the mote is idle.
        """
        mote, sockets = self._mote, [self._shared, self._own]
        watched: list[socket.socket | IO[bytes]] = [*sockets, control] if control else [*sockets]
        deadline = time.monotonic() + self._wait_seconds
        while control or not mote.is_idle:
            seconds = None if mote.is_idle else max(0, deadline - time.monotonic())
            ready = select.select(watched, [], [], seconds)[0]
            if control in ready:
                return False
            progress = mote.progress
            if ready:
                self._receive(next(each for each in sockets if each in ready))
            if mote.progress != progress:
                self._wait_seconds = _FIRST_WAIT_SECONDS
                deadline = time.monotonic() + self._wait_seconds
            elif not ready and not mote.is_idle:
                self._wait_seconds = min(2 * self._wait_seconds, _MAX_WAIT_SECONDS)
                break
        return True

    def close(self) -> None:
        """Close both sockets."""
        self._own.close()
        self._shared.close()

    def _receive(self, source: socket.socket) -> None:
        data, address = source.recvfrom(MAX_PACKET_BYTES)
        packet = Packet.decode(data)
        if packet and packet.tag == self._mote.config.tag and self._random.random() >= self._loss:
            self._peers[packet.sender] = address
            self.send(self._mote.receive(data))


def _bound(host: str, port: int, option: int) -> socket.socket:
    made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.setsockopt(socket.SOL_SOCKET, option, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    made.bind((host, port))
    return made


def main() -> None:
    """Run one mote.

    The parent first writes the configuration to standard input. Each later message there asks for a
    report, and the end of the input ends the process.
    """
    control = sys.stdin.buffer
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        os.fdopen(sys.stdout.fileno(), "wb") as back,
    ):
        config, *settings = pickle.load(control)
        mote = Mote(config)
        station = UdpEndpoint(mote, *settings)
        while True:
            pickle.dump(mote.report(), back)
            back.flush()
            while station.listen(control):
                station.send(mote.time_out())
            pickle.load(control)


if __name__ == "__main__":
    main()
