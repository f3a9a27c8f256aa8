"""What a client will need, judged from its own calls or else from the others'."""

from collections import defaultdict
from dataclasses import dataclass

from umbel.profiling.profile import Profile

LEAST_CORES = 1 / 16
"""What even a sleeping client is charged, which bounds the workers for each core."""

_BUSY_LOAD = 0.5
_LOAD_MARGIN = 1.25
_MEMORY_MARGIN = 1.05


@dataclass(frozen=True, slots=True)
class Need:
    """What to set aside for one call."""

    cores: float
    memory_bytes: int
    seconds: float

    def then(self, other: "Need") -> "Need":
        """The need of this call and another, one after the other."""
        return Need(
            max(self.cores, other.cores),
            max(self.memory_bytes, other.memory_bytes),
            self.seconds + other.seconds,
        )


@dataclass(frozen=True, slots=True)
class _History:
    load: float
    memory_bytes: float
    seconds: float


@dataclass(slots=True)
class _Crowd:
    """All calls with one message type."""

    calls: int = 0
    glimpses: int = 0
    load: float = 0.0
    seconds: float = 0.0
    kept_bytes: float = 0.0
    passing_bytes: float = 0.0
    glimpsed_bytes: int = 0
    glimpsed_load: float = 0.0

    def typical(self, threads: int) -> _History:
        if not self.calls:
            # The calls under way may not have reached their peak.
            load = self.glimpsed_load if self.glimpses else threads
            return _History(load, 2 * self.glimpsed_bytes, 0.0)
        # The worst peak, since too little memory kills and too much only delays. What a call
        # keeps is averaged, or a data set that each worker loads once would be charged to all.
        return _History(self.load, self.passing_bytes + self.kept_bytes, self.seconds)


class Estimates:
    """Learns from profiles. `cores` and `memory_bytes` are the user's figures, which win."""

    def __init__(
        self, threads: int = 1, cores: float | None = None, memory_bytes: int | None = None
    ) -> None:
        self._threads = threads
        self._cores = cores
        self._memory_bytes = memory_bytes
        self._histories: dict[tuple[str, int], _History] = {}
        self._crowds: dict[str, _Crowd] = defaultdict(_Crowd)

    def learn(self, client: int, message_type: str, profile: Profile) -> None:
        """Take in a call that has ended."""
        # A client that waits for its GPU is not idle: more of them would only fight over VRAM.
        load = max(profile.cpu_load, 1.0) if profile.peak_vram_bytes else profile.cpu_load
        seen = _History(load, profile.peak_ram_bytes, profile.wall_seconds)
        past = self._histories.get((message_type, client), seen)
        self._histories[message_type, client] = _History(
            load=(past.load + seen.load) / 2,
            memory_bytes=max(seen.memory_bytes, (past.memory_bytes + seen.memory_bytes) / 2),
            seconds=(past.seconds + seen.seconds) / 2,
        )
        crowd = self._crowds[message_type]
        crowd.calls += 1
        weight = 1 / min(crowd.calls, 64)  # a plain mean at first, then a moving one
        crowd.load += weight * (seen.load - crowd.load)
        crowd.seconds += weight * (seen.seconds - crowd.seconds)
        crowd.kept_bytes += weight * (profile.kept_ram_bytes - crowd.kept_bytes)
        crowd.passing_bytes = max(crowd.passing_bytes, seen.memory_bytes - profile.kept_ram_bytes)

    def glimpse(self, message_type: str, load: float, memory_bytes: int) -> None:
        """Take in a call that runs on but has stopped growing, so that it holds up no others."""
        crowd = self._crowds[message_type]
        crowd.glimpses += 1
        crowd.glimpsed_load += (load - crowd.glimpsed_load) / crowd.glimpses
        crowd.glimpsed_bytes = max(crowd.glimpsed_bytes, memory_bytes)

    def knows(self, client: int, message_type: str) -> bool:
        """Whether this client's memory is more than a guess from the others'."""
        return self._memory_bytes is not None or (message_type, client) in self._histories

    def guesses_allowed(self, message_type: str) -> int:
        """How many unknown clients may run at once: one at first, and more as evidence comes."""
        crowd = self._crowds[message_type]
        return 1 + crowd.calls + crowd.glimpses

    def need(self, client: int, message_type: str) -> Need:
        """What to set aside for this client's next call."""
        history = self._histories.get((message_type, client))
        history = history or self._crowds[message_type].typical(self._threads)
        measured_bytes = int(history.memory_bytes * _MEMORY_MARGIN)
        return Need(
            cores=self.cores_at(history.load),
            memory_bytes=measured_bytes if self._memory_bytes is None else self._memory_bytes,
            seconds=history.seconds,
        )

    def cores_at(self, load: float) -> float:
        """Whole cores for a client that computes, and a fraction for one that mostly waits."""
        if self._cores is not None:
            return self._cores
        if load >= _BUSY_LOAD:
            return max(self._threads, round(load))
        return max(LEAST_CORES, load * _LOAD_MARGIN)
