"""A mote, with no I/O: packets and timeouts go in, and packets come out.

The sink starts each round, and starts no other until every mote has said that it is done. So no
mote can miss an update of its weights, or make one twice.
"""

import struct
from collections.abc import Callable, Generator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.losses import loss_and_gradient
from umbel.splitting.packets import DONE, REQUEST, START, Packet
from umbel.splitting.runtime.link import Link
from umbel.splitting.runtime.parts import Brief, Outgoing, Report

_ORDER = struct.Struct("<BIf")
_ROUNDS = 2**16

_Retry = Callable[[], None]
"""What a mote that has to wait does when nothing comes."""


class Task(IntEnum):
    """What a round is for."""

    DISCOVER = 0
    GATHER = 1
    """Keep an example's inputs, so that they need not be sent again."""
    INFER = 2
    TRAIN = 3


class Order(NamedTuple):
    """The body of a START."""

    task: int
    example: int = 0
    rate: float = 0.0


class Mote:
    """One node."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self._link = brief, Link(brief)
        self._gathered: dict[int, Floats] = {}
        self._work: Generator[_Retry, None, None] | None = None
        self._retry: _Retry | None = None
        self.scores: Floats = np.empty(0)
        self.loss = 0.0
        self.progress = 0
        """Rises whenever something comes that it needed."""

    @property
    def is_idle(self) -> bool:
        """Whether its part in the round is over."""
        return self._retry is None

    def report(self) -> Report:
        """Its counts and its weights."""
        return Report(self._link.tally, self.brief.shares)

    def hear(self, data: bytes) -> list[Outgoing]:
        """React to a packet."""
        packet = Packet.decode(data)
        if packet and packet.tag == self.brief.tag and packet.sender != self.brief.number:
            with np.errstate(all="ignore"):  # the run reports training that diverges
                self._hear(packet)
        return self._flush()

    def time_out(self) -> list[Outgoing]:
        """React to a while without progress."""
        if self._retry:
            self._retry()
        return self._flush()

    def _hear(self, packet: Packet) -> None:
        is_current = packet.round == self._link.round
        if packet.kind == START and len(packet.body) == _ORDER.size:
            if packet.round == (self._link.round + 1) % _ROUNDS:
                self._begin(Order(*_ORDER.unpack(packet.body)))
            elif is_current and self.is_idle:
                self._link.signal(DONE, to=self.brief.sink)
        elif (is_current or packet.kind == REQUEST) and self._link.hear(packet):
            self._advance()

    def _begin(self, order: Order) -> None:
        self._link.begin((self._link.round + 1) % _ROUNDS)
        self._work = self._round(order)
        self._advance()

    def _advance(self) -> None:
        self.progress += 1
        self._retry = next(self._work, None) if self._work else None

    def _flush(self) -> list[Outgoing]:
        outgoing, self._link.outbox = self._link.outbox, []
        return outgoing

    def _round(self, order: Order) -> Generator[_Retry, None, None]:
        yield from self._perform(order)
        self._link.signal(DONE, to=self.brief.sink)

    def _perform(self, order: Order) -> Generator[_Retry, None, None]:
        if order.task == Task.DISCOVER:
            self._link.request()
            while not self._link.directory.is_complete:
                yield self._link.request
            return
        inputs = self._gathered.get(order.example)
        if inputs is None:
            sensed = np.zeros(len(self.brief.senses))
            sensed[self.brief.senses] = self.brief.readings[order.example]
            inputs = yield from self._exchange(1, sensed)
        if order.task == Task.GATHER:
            self._gathered[order.example] = inputs
            return
        sums, values = yield from self._forward(inputs)
        self.scores = values[-1]
        if order.task == Task.TRAIN:
            errors: Floats = np.zeros(len(self.scores))
            if (targets := self.brief.targets) is not None:
                self.loss, errors = loss_and_gradient(
                    self.scores, targets[order.example], self.brief.are_logits
                )
            yield from self._backward(sums, values, errors, order.rate)

    def _forward(
        self, inputs: Floats
    ) -> Generator[_Retry, None, tuple[list[Floats], list[Floats]]]:
        sums, values = [], [inputs]
        for level, share in enumerate(self.brief.shares, start=1):
            own = share.bias.copy()
            own[share.rows] += share.weights @ values[-1][share.columns]
            sums.append((yield from self._exchange(2 * level, own)))
            finished = np.where(share.adds, share.activation(sums[-1]), 0)
            values.append((yield from self._exchange(2 * level + 1, finished)))
        return sums, values

    def _backward(
        self, sums: list[Floats], values: list[Floats], errors: Floats, rate: float
    ) -> Generator[_Retry, None, None]:
        for depth, share in reversed(list(enumerate(self.brief.shares))):
            stage = 2 * (len(values) + depth)
            errors = yield from self._exchange(stage + 1, errors)
            own = np.where(share.adds, errors * share.activation.slope(sums[depth]), 0)
            deltas = yield from self._exchange(stage, own)
            errors = np.zeros(len(values[depth]))
            errors[share.columns] = deltas[share.rows] @ share.weights
            gradient = np.outer(deltas[share.rows], values[depth][share.columns])
            share.weights[:] -= rate * gradient * share.holds
            share.bias[:] -= rate * deltas * share.keeps_bias

    def _exchange(self, stage: int, own: Floats) -> Generator[_Retry, None, Floats]:
        """Send its own values, and add its peers' to them."""
        self._link.send(stage, own)
        while self._link.awaits(stage):
            yield partial(self._link.ask_again, stage)
        return own + self._link.heard(stage)


class Sink(Mote):
    """The base station."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self.unfinished: set[int] = set()
        """The motes that have not said that they are done."""
        self.overheard: set[tuple[int, int, int]] = set()
        """The packets of this round so far, which show that the motes are getting on."""

    def start(self, order: Order) -> list[Outgoing]:
        """Begin a round."""
        self.unfinished, self.overheard = set(range(self.brief.sink)), set()
        self._begin(order)
        return self._flush()

    def _hear(self, packet: Packet) -> None:
        if packet.round != self._link.round:
            return
        self.overheard.add((packet.kind, packet.sender, packet.part))
        if packet.kind != DONE:
            super()._hear(packet)
        elif packet.sender in self.unfinished:
            self.unfinished.remove(packet.sender)
            self._advance()

    def _round(self, order: Order) -> Generator[_Retry, None, None]:
        announce = partial(self._link.signal, START, body=_ORDER.pack(*order))
        announce()
        for retry in self._perform(order):
            yield partial(_both, announce, retry)
        while self.unfinished:
            yield announce


def _both(first: _Retry, second: _Retry) -> None:
    first()
    second()
