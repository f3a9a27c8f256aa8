"""What carries the motes' packets: here a queue in memory, and in udp.py real sockets."""

import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from umbel.errors import RunError
from umbel.splitting.runtime.mote import Mote, RoundCommand, Sink
from umbel.splitting.runtime.mote_config import MoteConfig, MoteReport, OutgoingPacket
from umbel.units import format_some

_PATIENCE = 60


class Radio(ABC):
    """Motes, and a sink that gives them orders."""

    def __init__(self, configs: Sequence[MoteConfig], names: Sequence[str]) -> None:
        self.sink, self._names = Sink(configs[-1]), names

    def perform(self, command: RoundCommand) -> None:
        """Go through one round, or say who is missing."""
        self._carry(self.sink.start(command))
        retries = 0
        while not self.sink.is_idle:
            signs = self.sink.progress, len(self.sink.overheard)
            self._carry(self._time_out())
            retries = retries + 1 if signs == (self.sink.progress, len(self.sink.overheard)) else 0
            if retries == _PATIENCE:
                late = format_some([self._names[node] for node in sorted(self.sink.unfinished)])
                raise RunError(
                    f"after {_PATIENCE} tries, packets from {late or 'the motes'} are still "
                    "missing, so there is no answer; too many are lost"
                )

    @abstractmethod
    def reports(self) -> list[MoteReport]:
        """Read out each mote, and then the sink."""

    @abstractmethod
    def close(self) -> None:
        """Release what it holds."""

    @abstractmethod
    def _carry(self, outgoing: list[OutgoingPacket]) -> None:
        """Send the sink's packets, and go on until the sink is done or gets no further."""

    @abstractmethod
    def _time_out(self) -> list[OutgoingPacket]:
        """Let the motes retry. Returns what the sink sends."""


class MemoryRadio(Radio):
    """Each listener misses a packet with chance `loss`, and hears it again later with `echo`."""

    def __init__(
        self,
        configs: Sequence[MoteConfig],
        names: Sequence[str],
        loss: float,
        seed: int,
        echo: float = 0,
    ) -> None:
        super().__init__(configs, names)
        self._motes = [*map(Mote, configs[:-1]), self.sink]
        self._loss, self._echo, self._random = loss, echo, random.Random(seed)
        self._air: deque[OutgoingPacket] = deque()
        self._echoes: list[OutgoingPacket] = []

    def reports(self) -> list[MoteReport]:
        """Read out each mote, and then the sink."""
        return [mote.report() for mote in self._motes]

    def close(self) -> None:
        """It holds nothing."""

    def _carry(self, outgoing: list[OutgoingPacket]) -> None:
        self._air += outgoing
        while self._air:
            data, to = self._air.popleft()
            for mote in self._motes if to is None else [self._motes[to]]:
                if self._random.random() >= self._loss:
                    self._air += mote.hear(data)
                if self._random.random() < self._echo:
                    self._echoes.append(OutgoingPacket(data, mote.config.number))
            if self._echoes and self._random.random() < 0.5:
                self._air.append(self._echoes.pop(self._random.randrange(len(self._echoes))))

    def _time_out(self) -> list[OutgoingPacket]:
        return [packet for mote in self._motes for packet in mote.time_out()]
