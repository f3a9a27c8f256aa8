"""The VRAM that the ServerApp needs for itself, as for an `evaluate_fn` on the GPU."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from umbel.profiling.cards import Card
from umbel.profiling.gpu import allocator_figures

_SAMPLE_SECONDS = 0.02  # an app may send thousands of single messages a second


class ServerNeed(NamedTuple):
    """The VRAM that the workers must leave free while the ServerApp works."""

    is_known: bool
    """False until the server has been watched for a whole round. It may then need everything."""
    extra_bytes: dict[str, int]
    """For each GPU's UUID, how far the server's peak lies above what it holds now."""


class ServerVram:
    """Watches the VRAM of the process that it is in. A resumed run starts watching anew."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards
        self._peaks: Counter[str] = Counter()
        self._extra_bytes: Counter[str] = Counter()
        self._answered_types: set[str] = set()
        self._sent_types: set[str] = set()
        self._is_known = False
        self._sampled_at = -math.inf

    def note_sent(self, message_types: Iterable[str]) -> None:
        """Record a send. A type that has been answered before means that a round has passed."""
        types = set(message_types)
        self._is_known |= bool(types & self._answered_types)
        self._sent_types |= types

    def note_answered(self) -> None:
        """Record that the server is about to have all the replies that it waits for."""
        self._answered_types |= self._sent_types

    def sample(self) -> None:
        """Ask NVML, which sees any framework's memory, but only as it is at this moment."""
        if (now := time.monotonic()) - self._sampled_at < _SAMPLE_SECONDS:
            return
        self._sampled_at = now
        for card in self._cards:
            held = card.process_bytes().get(os.getpid(), 0)
            self._peaks[card.uuid] = max(self._peaks[card.uuid], held)
            self._extra_bytes[card.uuid] = self._peaks[card.uuid] - held

    def need(self) -> ServerNeed:
        """What the server may take beyond what it holds, which the workers see as taken already."""
        self.sample()
        figures = allocator_figures(self._cards).items()
        by_allocator = Counter({uuid: peak - held for uuid, (held, peak) in figures})
        return ServerNeed(self._is_known, dict(self._extra_bytes | by_allocator))
