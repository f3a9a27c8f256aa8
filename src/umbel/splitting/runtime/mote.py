"""A mote's state machine, with no I/O: packets and timeouts go in, and packets come out.

The sink starts each round, and does not start the next until every mote has reported that it is
done. No mote can therefore miss an update of its weights, or apply one twice. A round is written as
a generator, which yields whenever the mote has to wait for packets.
"""

import struct
from collections.abc import Generator
from functools import partial

import numpy as np

from umbel.splitting.packets import DONE, REQUEST, START, Packet
from umbel.splitting.runtime.dense_program import DenseProgram
from umbel.splitting.runtime.graph_program import GraphProgram
from umbel.splitting.runtime.link import MoteLink, Retry
from umbel.splitting.runtime.mote_config import (
    AnyMoteConfig,
    DenseMoteConfig,
    MoteReport,
    OutgoingPacket,
    RoundCommand,
)

_COMMAND = struct.Struct("<BIf")
_ROUNDS = 2**16


class Mote:
    """One node of a plan. Its `program` says what it computes and exchanges in a round."""

    def __init__(self, config: AnyMoteConfig) -> None:
        self.config, self._link = config, MoteLink(config)
        self.program: DenseProgram | GraphProgram
        if isinstance(config, DenseMoteConfig):
            self.program = DenseProgram(config, self._link)
        else:
            self.program = GraphProgram(config, self._link)
        self._steps: Generator[Retry, None, None] | None = None
        self._retry: Retry | None = None
        self.progress = 0
        """A counter that rises whenever a packet arrives that the mote needed."""

    @property
    def is_idle(self) -> bool:
        """Whether the mote has finished its part of the round."""
        return self._retry is None

    def report(self) -> MoteReport:
        """Return the mote's counters and weights."""
        return MoteReport(self._link.counters, self.program.shards)

    def receive(self, data: bytes) -> list[OutgoingPacket]:
        """Handle a received packet, and return the packets to send."""
        packet = Packet.decode(data)
        if packet and packet.tag == self.config.tag and packet.sender != self.config.number:
            with np.errstate(all="ignore"):  # the runner reports it if training diverges
                self._handle(packet)
        return self._flush()

    def time_out(self) -> list[OutgoingPacket]:
        """Handle a timeout without progress, and return the packets to send."""
        if self._retry:
            self._retry()
        return self._flush()

    def _handle(self, packet: Packet) -> None:
        is_current = packet.round == self._link.round
        if packet.kind == START and len(packet.body) == _COMMAND.size:
            if packet.round == (self._link.round + 1) % _ROUNDS:
                self._begin(RoundCommand(*_COMMAND.unpack(packet.body)))
            elif is_current and self.is_idle:
                self._link.send_control(DONE, to=self.config.sink)
        elif (is_current or packet.kind == REQUEST) and self.program.receive(packet):
            self._advance()

    def _begin(self, command: RoundCommand) -> None:
        self._link.begin((self._link.round + 1) % _ROUNDS, self.program.needed)
        self._steps = self._round(command)
        self._advance()

    def _advance(self) -> None:
        self.progress += 1
        self._retry = next(self._steps, None) if self._steps else None

    def _flush(self) -> list[OutgoingPacket]:
        outgoing, self._link.outbox = self._link.outbox, []
        return outgoing

    def _round(self, command: RoundCommand) -> Generator[Retry, None, None]:
        yield from self.program.perform(command)
        self._link.send_control(DONE, to=self.config.sink)


class Sink(Mote):
    """The base station, which starts each round and collects the outputs."""

    def __init__(self, config: AnyMoteConfig) -> None:
        super().__init__(config)
        self.unfinished: set[int] = set()
        """The motes that have not yet reported that they are done with this round."""
        self.overheard: set[tuple[int, int, int]] = set()
        """The packets seen in this round. While the set grows, the motes are making progress."""

    def start(self, command: RoundCommand) -> list[OutgoingPacket]:
        """Begin a round, and return the packets to send."""
        self.unfinished, self.overheard = set(range(self.config.sink)), set()
        self._begin(command)
        return self._flush()

    def _handle(self, packet: Packet) -> None:
        if packet.round != self._link.round:
            return
        self.overheard.add((packet.kind, packet.sender, packet.part))
        if packet.kind != DONE:
            super()._handle(packet)
        elif packet.sender in self.unfinished:
            self.unfinished.remove(packet.sender)
            self._advance()

    def _round(self, command: RoundCommand) -> Generator[Retry, None, None]:
        announce = partial(self._link.send_control, START, body=_COMMAND.pack(*command))
        announce()
        for retry in self.program.perform(command):
            yield partial(_both, announce, retry)
        while self.unfinished:
            yield announce


def _both(first: Retry, second: Retry) -> None:
    first()
    second()
