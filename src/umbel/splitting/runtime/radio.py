"""The radio that carries the motes' packets, and its implementation in a single process.

udp_radio.py has the other implementation, with real sockets.
"""

import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from umbel.errors import RunError
from umbel.splitting.runtime.mote import Mote, Sink
from umbel.splitting.runtime.mote_config import (
    AnyMoteConfig,
    MoteReport,
    OutgoingPacket,
    RoundCommand,
)
from umbel.units import format_some

_MAX_RETRIES = 60


class MoteRadio(ABC):
    """Connects a set of motes with their sink, and runs rounds on them."""

    def __init__(self, configs: Sequence[AnyMoteConfig], names: Sequence[str]) -> None:
        self.sink, self._names = Sink(configs[-1]), names

    def run_round(self, command: RoundCommand) -> None:
        """Run one round to its end. If it gets stuck, raise a `RunError` that names the motes."""
        self._deliver(self.sink.start(command))
        retries = 0
        while not self.sink.is_idle:
            signs = self.sink.progress, len(self.sink.overheard)
            self._deliver(self._time_out())
            retries = retries + 1 if signs == (self.sink.progress, len(self.sink.overheard)) else 0
            if retries == _MAX_RETRIES:
                late = format_some([self._names[node] for node in sorted(self.sink.unfinished)])
                raise RunError(
                    f"after {_MAX_RETRIES} tries, packets from {late or 'the motes'} are still "
                    "missing, so there is no answer; too many are lost"
                )

    @abstractmethod
    def reports(self) -> list[MoteReport]:
        """Return the report of each mote, and then that of the sink."""

    @abstractmethod
    def close(self) -> None:
        """Stop the motes, and release any processes and sockets."""

    @abstractmethod
    def _deliver(self, outgoing: list[OutgoingPacket]) -> None:
        """Send the sink's packets, and deliver packets until the sink is done or stuck."""

    @abstractmethod
    def _time_out(self) -> list[OutgoingPacket]:
        """Let the motes retry. Returns the packets that must then be delivered."""


class MemoryRadio(MoteRadio):
    """Runs all motes in this process, with a queue as the radio.

    Each mote misses a packet with probability `loss`, and receives a late duplicate of it with
    probability `echo`.
    """

    def __init__(
        self,
        configs: Sequence[AnyMoteConfig],
        names: Sequence[str],
        loss: float,
        seed: int,
        echo: float = 0,
    ) -> None:
        super().__init__(configs, names)
        self._motes = [*map(Mote, configs[:-1]), self.sink]
        self._loss, self._echo, self._random = loss, echo, random.Random(seed)
        self._queue: deque[OutgoingPacket] = deque()
        self._echoes: list[OutgoingPacket] = []

    def reports(self) -> list[MoteReport]:
        """Return the report of each mote, and then that of the sink."""
        return [mote.report() for mote in self._motes]

    def close(self) -> None:
        """Do nothing, since there are no processes or sockets."""

    def _deliver(self, outgoing: list[OutgoingPacket]) -> None:
        self._queue += outgoing
        while self._queue:
            data, to = self._queue.popleft()
            for mote in self._motes if to is None else [self._motes[to]]:
                if self._random.random() >= self._loss:
                    self._queue += mote.receive(data)
                if self._random.random() < self._echo:
                    self._echoes.append(OutgoingPacket(data, mote.config.number))
            if self._echoes and self._random.random() < 0.5:
                self._queue.append(self._echoes.pop(self._random.randrange(len(self._echoes))))

    def _time_out(self) -> list[OutgoingPacket]:
        return [packet for mote in self._motes for packet in mote.time_out()]
