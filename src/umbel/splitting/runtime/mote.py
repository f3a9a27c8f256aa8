"""A mote's state machine, with no I/O: packets and timeouts go in, and packets come out.

The sink starts each round, and does not start the next until every mote has reported that it is
done. No mote can therefore miss an update of its weights, or apply one twice. A round is written as
a generator, which yields whenever the mote has to wait for packets.
"""

import struct
from collections.abc import Callable, Generator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.models.losses import loss_and_gradient
from umbel.splitting.packets import DONE, REQUEST, START, Packet
from umbel.splitting.runtime.link import MoteLink
from umbel.splitting.runtime.mote_config import MoteConfig, MoteReport, OutgoingPacket

_COMMAND = struct.Struct("<BIf")
_ROUNDS = 2**16

_Retry = Callable[[], None]
"""What a waiting mote calls if the packets that it waits for do not arrive in time."""


class RoundKind(IntEnum):
    """What the motes do in a round."""

    DISCOVER = 0
    GATHER = 1
    """Receive and keep an example's inputs, so that later rounds need not send them again."""
    INFER = 2
    TRAIN = 3


class RoundCommand(NamedTuple):
    """The body of a START packet: the kind of round, the example, and the learning rate."""

    kind: int
    example: int = 0
    rate: float = 0.0


class Mote:
    """One node of a plan, which computes with its own shard of each layer."""

    def __init__(self, config: MoteConfig) -> None:
        self.config, self._link = config, MoteLink(config)
        self._gathered: dict[int, Floats] = {}
        self._steps: Generator[_Retry, None, None] | None = None
        self._retry: _Retry | None = None
        self.scores: Floats = np.empty(0)
        self.loss = 0.0
        self.progress = 0
        """A counter that rises whenever a packet arrives that the mote needed."""

    @property
    def is_idle(self) -> bool:
        """Whether the mote has finished its part of the round."""
        return self._retry is None

    def report(self) -> MoteReport:
        """Return the mote's counters and weights."""
        return MoteReport(self._link.counters, self.config.shards)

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
        elif (is_current or packet.kind == REQUEST) and self._link.receive(packet):
            self._advance()

    def _begin(self, command: RoundCommand) -> None:
        self._link.begin((self._link.round + 1) % _ROUNDS)
        self._steps = self._round(command)
        self._advance()

    def _advance(self) -> None:
        self.progress += 1
        self._retry = next(self._steps, None) if self._steps else None

    def _flush(self) -> list[OutgoingPacket]:
        outgoing, self._link.outbox = self._link.outbox, []
        return outgoing

    def _round(self, command: RoundCommand) -> Generator[_Retry, None, None]:
        yield from self._perform(command)
        self._link.send_control(DONE, to=self.config.sink)

    def _perform(self, command: RoundCommand) -> Generator[_Retry, None, None]:
        if command.kind == RoundKind.DISCOVER:
            self._link.request_providers()
            while not self._link.directory.is_complete:
                yield self._link.request_providers
            return
        inputs = self._gathered.get(command.example)
        if inputs is None:
            sensed = np.zeros(len(self.config.senses))
            sensed[self.config.senses] = self.config.readings[command.example]
            inputs = yield from self._exchange(1, sensed)
        if command.kind == RoundKind.GATHER:
            self._gathered[command.example] = inputs
            return
        sums, values = yield from self._forward(inputs)
        self.scores = values[-1]
        if command.kind == RoundKind.TRAIN:
            errors: Floats = np.zeros(len(self.scores))
            if (targets := self.config.targets) is not None:
                self.loss, errors = loss_and_gradient(
                    self.scores, targets[command.example], self.config.are_logits
                )
            yield from self._backward(sums, values, errors, command.rate)

    def _forward(
        self, inputs: Floats
    ) -> Generator[_Retry, None, tuple[list[Floats], list[Floats]]]:
        sums, values = [], [inputs]
        for level, shard in enumerate(self.config.shards, start=1):
            own = shard.bias.copy()
            own[shard.rows] += shard.weights @ values[-1][shard.columns]
            sums.append((yield from self._exchange(2 * level, own)))
            finished = np.where(shard.adds, shard.activation(sums[-1]), 0)
            values.append((yield from self._exchange(2 * level + 1, finished)))
        return sums, values

    def _backward(
        self, sums: list[Floats], values: list[Floats], errors: Floats, rate: float
    ) -> Generator[_Retry, None, None]:
        for depth, shard in reversed(list(enumerate(self.config.shards))):
            stage = 2 * (len(values) + depth)
            errors = yield from self._exchange(stage + 1, errors)
            own = np.where(shard.adds, errors * shard.activation.slope(sums[depth]), 0)
            deltas = yield from self._exchange(stage, own)
            errors = np.zeros(len(values[depth]))
            errors[shard.columns] = deltas[shard.rows] @ shard.weights
            gradient = np.outer(deltas[shard.rows], values[depth][shard.columns])
            shard.weights[:] -= rate * gradient * shard.holds
            shard.bias[:] -= rate * deltas * shard.keeps_bias

    def _exchange(self, stage: int, own: Floats) -> Generator[_Retry, None, Floats]:
        """Broadcast this mote's values for a stage, wait for its peers' values, and add them."""
        self._link.send(stage, own)
        while self._link.awaits(stage):
            yield partial(self._link.ask_again, stage)
        return own + self._link.received(stage)


class Sink(Mote):
    """The base station, which starts each round and collects the outputs."""

    def __init__(self, config: MoteConfig) -> None:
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

    def _round(self, command: RoundCommand) -> Generator[_Retry, None, None]:
        announce = partial(self._link.send_control, START, body=_COMMAND.pack(*command))
        announce()
        for retry in self._perform(command):
            yield partial(_both, announce, retry)
        while self.unfinished:
            yield announce


def _both(first: _Retry, second: _Retry) -> None:
    first()
    second()
