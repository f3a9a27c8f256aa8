"""A mote on real sockets, and the process that it lives in. Nothing leaves loopback."""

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

_LOOPBACK, _EVERYONE = "127.0.0.1", "127.255.255.255"
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 0.32
_BUFFER_BYTES = 2**22


class UdpEndpoint:
    """One socket of its own, and one on the channel that all share for broadcasts.

    The channel is a port number: that of the sink's own socket, which keeps two runs apart.
    """

    def __init__(self, mote: Mote, channel: int | None, loss: float, seed: int) -> None:
        self._mote, self._loss = mote, loss
        self._random = random.Random(f"{seed} {mote.config.number}")
        self._own = _bound(_LOOPBACK, 0, socket.SO_BROADCAST)
        self.channel: int = channel or self._own.getsockname()[1]
        self._shared = _bound(_EVERYONE, self.channel, socket.SO_REUSEADDR)
        self._peers: dict[int, tuple[str, int]] = {}
        self._wait_seconds = _FIRST_WAIT_SECONDS

    def send(self, outgoing: list[OutgoingPacket]) -> None:
        """A unicast goes to where that peer was last heard from."""
        for data, to in outgoing:
            if address := (_EVERYONE, self.channel) if to is None else self._peers.get(to):
                self._own.sendto(data, address)

    def listen(self, cable: IO[bytes] | None = None) -> bool:
        """Serve the mote until it has waited in vain for a while. False if the `cable` calls.

        With no cable to wait for, it also returns when the mote is idle.
        """
        mote, sockets = self._mote, [self._shared, self._own]
        watched: list[socket.socket | IO[bytes]] = [*sockets, cable] if cable else [*sockets]
        deadline = time.monotonic() + self._wait_seconds
        while cable or not mote.is_idle:
            seconds = None if mote.is_idle else max(0, deadline - time.monotonic())
            ready = select.select(watched, [], [], seconds)[0]
            if cable in ready:
                return False
            progress = mote.progress
            if ready:
                self._receive(next(each for each in sockets if each in ready))
            if mote.progress != progress:
                self._wait_seconds = _FIRST_WAIT_SECONDS
                deadline = time.monotonic() + self._wait_seconds
            elif not ready and not mote.is_idle:
                self._wait_seconds = min(2 * self._wait_seconds, _LONGEST_WAIT_SECONDS)
                break
        return True

    def close(self) -> None:
        """Close its sockets."""
        self._own.close()
        self._shared.close()

    def _receive(self, source: socket.socket) -> None:
        data, address = source.recvfrom(MAX_PACKET_BYTES)
        packet = Packet.decode(data)
        if packet and packet.tag == self._mote.config.tag and self._random.random() >= self._loss:
            self._peers[packet.sender] = address
            self.send(self._mote.hear(data))


def _bound(host: str, port: int, option: int) -> socket.socket:
    made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.setsockopt(socket.SOL_SOCKET, option, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    made.bind((host, port))
    return made


def main() -> None:
    """Be one mote. Standard input brings the brief, then calls for reports, and ends the run."""
    cable = sys.stdin.buffer
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        os.fdopen(sys.stdout.fileno(), "wb") as back,
    ):
        config, *settings = pickle.load(cable)
        mote = Mote(config)
        station = UdpEndpoint(mote, *settings)
        while True:
            pickle.dump(mote.report(), back)
            back.flush()
            while station.listen(cable):
                station.send(mote.time_out())
            pickle.load(cable)


if __name__ == "__main__":
    main()
