"""Estimates what a client will need, from its own earlier calls or else from other clients'."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.profiling.profile import Profile

MIN_CORES = 1 / 16
"""The cores that even a sleeping client is charged. This bounds the workers for each core."""

SOME_VRAM = 1
"""The VRAM need of a call that may want a GPU, since no call of its type has been seen yet."""

_ENOUGH_CALLS = 16  # after which a new machine need not start cautiously
_BUSY_LOAD = 0.5
_LOAD_MARGIN = 1.25
_MEMORY_MARGIN = 1.05
_VRAM_MARGIN = 1.1  # a cache fragments
_UNSEEN_GPU_LOAD = 0.25  # for calls that are shorter than the driver's samples


class Need(NamedTuple):
    """What to set aside for one call."""

    cores: float
    memory_bytes: int
    seconds: float
    vram_bytes: int = 0
    """Beyond its worker's CUDA context."""

    def then(self, other: "Need") -> "Need":
        """The need of this call and another, one after the other."""
        return Need(
            max(self.cores, other.cores),
            max(self.memory_bytes, other.memory_bytes),
            self.seconds + other.seconds,
            max(self.vram_bytes, other.vram_bytes),
        )

    def beside(self, other: "Need") -> "Need":
        """The need of this call and another, trained together in one worker."""
        return Need(
            max(self.cores, other.cores),
            self.memory_bytes + other.memory_bytes,
            self.seconds + other.seconds,
            self.vram_bytes + other.vram_bytes,
        )


class UsageHistory(NamedTuple):
    """What one client's calls of one type have used."""

    load: float
    memory_bytes: float
    seconds: float
    vram_bytes: float = 0
    gpu_load: float | None = None
    gpu_kind: str = ""
    """The kind of GPU on which that load was measured."""


@dataclass(slots=True)
class _TypeStatistics:
    """All calls with one message type."""

    calls: int = 0
    has_succeeded: bool = False
    running_calls: int = 0
    load: float = 0.0
    seconds: float = 0.0
    kept_bytes: float = 0.0
    transient_bytes: float = 0.0
    vram_bytes: float = 0.0
    gpu_loads: dict[str, float] = field(default_factory=dict)
    running_bytes: int = 0
    running_vram_bytes: int = 0
    running_load: float = 0.0

    def typical(self, threads: int) -> UsageHistory:
        """The history to assume for a client that has none."""
        vram_bytes = self.vram_bytes
        # The calls under way may not have reached their peak.
        if not self.has_succeeded:
            vram_bytes = max(vram_bytes, SOME_VRAM, 2 * self.running_vram_bytes)
        if not self.calls:
            load = self.running_load if self.running_calls else threads
            return UsageHistory(load, 2 * self.running_bytes, 0.0, vram_bytes)
        # The worst peak, since too little memory kills and too much only delays. What a call
        # keeps is averaged, or a data set that each worker loads once would be charged to all.
        memory_bytes = self.transient_bytes + self.kept_bytes
        return UsageHistory(self.load, memory_bytes, self.seconds, vram_bytes)


class Estimates:
    """Learns from profiles. Cores and bytes that the user has given override what is learnt."""

    def __init__(
        self,
        threads: int = 1,
        cores: float | None = None,
        memory_bytes: int | None = None,
        vram_bytes: int | None = None,
    ) -> None:
        self._threads = threads
        self._cores = cores
        self._memory_bytes = memory_bytes
        self._vram_bytes = vram_bytes
        self._histories: dict[tuple[str, int], UsageHistory] = {}
        self._by_type: dict[str, _TypeStatistics] = defaultdict(_TypeStatistics)
        self.group_sizes: dict[str, int] = {}
        """How many clients are best trained together, for each message type that allows it."""

    def blank(self) -> "Estimates":
        """Estimates with the same figures from the user, that have learnt nothing."""
        return Estimates(self._threads, self._cores, self._memory_bytes, self._vram_bytes)

    def learn(
        self,
        client: int,
        message_type: str,
        profile: Profile,
        gpu_kind: str = "",
        *,
        has_failed: bool = False,
    ) -> None:
        """Learn from a call that has ended. One that failed may not have got as far as the GPU."""
        vram_bytes = profile.own_vram_bytes
        min_vram_bytes = self._estimate(client, message_type).vram_bytes if has_failed else 0
        # A client that waits for its GPU is not idle: more of them would only fight over VRAM.
        load = max(profile.cpu_load, 1.0) if vram_bytes else profile.cpu_load
        seen = UsageHistory(
            load,
            profile.peak_ram_bytes,
            profile.wall_seconds,
            max(vram_bytes, min_vram_bytes),
            profile.gpu_load,
            gpu_kind,
        )
        past = self._histories.get((message_type, client))
        self._histories[message_type, client] = _blend(past, seen) if past else seen
        stats = self._by_type[message_type]
        stats.calls += 1
        weight = 1 / min(stats.calls, 64)  # a plain mean at first, then a moving one
        stats.load += weight * (seen.load - stats.load)
        stats.seconds += weight * (seen.seconds - stats.seconds)
        stats.kept_bytes += weight * (profile.kept_ram_bytes - stats.kept_bytes)
        stats.transient_bytes = max(
            stats.transient_bytes, seen.memory_bytes - profile.kept_ram_bytes
        )
        stats.vram_bytes = max(stats.vram_bytes, vram_bytes)
        stats.has_succeeded |= not has_failed
        if profile.gpu_load is not None:
            mean = stats.gpu_loads.get(gpu_kind, profile.gpu_load)
            stats.gpu_loads[gpu_kind] = mean + weight * (profile.gpu_load - mean)

    def learn_from_running(
        self, message_type: str, load: float, memory_bytes: int, vram_bytes: int = 0
    ) -> None:
        """Learn from a running call that has stopped growing, so others need not wait for it."""
        stats = self._by_type[message_type]
        stats.running_calls += 1
        stats.running_load += (load - stats.running_load) / stats.running_calls
        stats.running_bytes = max(stats.running_bytes, memory_bytes)
        stats.running_vram_bytes = max(stats.running_vram_bytes, vram_bytes)

    def history(self, client: int, message_type: str) -> UsageHistory | None:
        """A client's history, or the typical one if enough calls are known, for `adopt`."""
        if self._by_type[message_type].calls >= _ENOUGH_CALLS:
            return self._estimate(client, message_type)
        return self._histories.get((message_type, client))

    def adopt(self, client: int, message_type: str, history: UsageHistory) -> None:
        """Take over a history that was learnt on another machine."""
        self._histories[message_type, client] = history

    def knows(self, client: int, message_type: str) -> bool:
        """Whether this client's memory is more than a guess from the others'."""
        return self._memory_bytes is not None or (message_type, client) in self._histories

    def guesses_allowed(self, message_type: str) -> int:
        """How many unmeasured clients may run at once: one at first, and more with each call."""
        stats = self._by_type[message_type]
        return 1 + stats.calls + stats.running_calls

    def need(self, client: int, message_type: str) -> Need:
        """What to set aside for this client's next call."""
        history = self._estimate(client, message_type)
        memory_bytes = int(history.memory_bytes * _MEMORY_MARGIN)
        vram_bytes = int(history.vram_bytes * _VRAM_MARGIN)
        return Need(
            cores=self.cores_at(history.load),
            memory_bytes=memory_bytes if self._memory_bytes is None else self._memory_bytes,
            seconds=history.seconds,
            vram_bytes=vram_bytes if self._vram_bytes is None else self._vram_bytes,
        )

    def gpu_load(self, client: int, message_type: str, gpu_kind: str) -> float:
        """The share of a GPU of this kind that a client keeps busy."""
        history, means = self._estimate(client, message_type), self._by_type[message_type].gpu_loads
        if history.vram_bytes <= SOME_VRAM:
            return 0.0
        if history.gpu_load is None:
            return means.get(gpu_kind, max(means.values(), default=_UNSEEN_GPU_LOAD))
        here, there = means.get(gpu_kind), means.get(history.gpu_kind)
        return min(1.0, history.gpu_load * (here / there if here and there else 1))

    def cores_at(self, load: float) -> float:
        """Whole cores for a client that computes, and a fraction for one that mostly waits."""
        if self._cores is not None:
            return self._cores
        if load >= _BUSY_LOAD:
            return max(self._threads, round(load))
        return max(MIN_CORES, load * _LOAD_MARGIN)

    def _estimate(self, client: int, message_type: str) -> UsageHistory:
        own = self._histories.get((message_type, client))
        return own or self._by_type[message_type].typical(self._threads)


def _blend(past: UsageHistory, seen: UsageHistory) -> UsageHistory:
    """Add a call to a history. Memory rises to a new peak at once, and falls halfway."""
    on_gpu = past if seen.gpu_load is None else seen
    return UsageHistory(
        (past.load + seen.load) / 2,
        max(seen.memory_bytes, (past.memory_bytes + seen.memory_bytes) / 2),
        (past.seconds + seen.seconds) / 2,
        max(seen.vram_bytes, (past.vram_bytes + seen.vram_bytes) / 2),
        on_gpu.gpu_load,
        on_gpu.gpu_kind,
    )
