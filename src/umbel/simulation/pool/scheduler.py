"""Decides which call starts next. Pure: it is told what is free, and answers with calls."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from umbel.profiling.estimates import SOME_VRAM, Estimates, Need
from umbel.simulation.pool.capacity import Capacity, suited
from umbel.units import MB

_BATCH_SECONDS = 0.05
_LARGEST_BATCH = 64
_SHARE_OF_TIMEOUT = 0.5  # for a group, whose clients all end together
_BULKY_SHARE = 0.45  # half, less something for the workers themselves
_SMALL_BYTES = 32 * MB  # differences below this do not matter to packing
ABOUT_AS_LARGE = 0.9
"""What is free wanders, so machines within this ratio count as one size."""


@dataclass(frozen=True, slots=True)
class QueuedCall:
    """What the scheduler knows of a call, without its message."""

    number: int
    client: int
    message_type: str
    wave: int = 0
    """Calls that were sent together share a wave. No call overtakes one of an earlier wave."""
    limit_seconds: float = math.inf
    alone: bool = False
    """Whether it gets the whole machine, because memory ran out in its last attempt."""
    ungrouped: bool = False
    """Whether it is kept out of groups, because one that it was in has failed."""
    crashes: int = 0
    min_memory_bytes: int = 0
    min_vram_bytes: int = 0
    """What a failed attempt has shown it to need, whatever the estimates say."""

    @property
    def is_retry(self) -> bool:
        """Whether an earlier attempt at it has failed."""
        return self.alone or self.ungrouped or bool(self.crashes or self.min_vram_bytes)


class ResourceOffer(NamedTuple):
    """The resources of a machine that asks for calls."""

    free: Capacity
    whole: Capacity
    """What it has for all its workers together, the busy ones included."""
    is_idle: bool
    others: Sequence[Capacity] = ()
    """The `whole` of every machine of the run, if there are several."""

    def fits(self, need: Need) -> bool:
        """Whether a call can start here now."""
        return self.free.holds(need) and not self._lacks_gpu(need)

    def takes(self, need: Need, *, alone: bool) -> bool:
        """Whether the call goes to this machine.

        An idle machine takes even a call that seems too large, unless another machine suits it
        better.
        """
        if not alone and self.fits(need):
            return True
        if not self.is_idle or self._lacks_gpu(need):
            return False
        own = self.whole.share_of(need)
        best = max((machine.share_of(need) for machine in suited(need, self.others)), default=own)
        return own >= best or (best < 1 and own >= ABOUT_AS_LARGE * best)

    def is_bulky(self, need: Need) -> bool:
        """Whether no two such calls fit at once. They start first, as one very long call would."""
        whole = self.whole
        has_much_vram = bool(whole.gpus) and need.vram_bytes >= _BULKY_SHARE * whole.vram_bytes
        return has_much_vram or need.memory_bytes >= _BULKY_SHARE * whole.memory_bytes

    def _lacks_gpu(self, need: Need) -> bool:
        is_wanting = bool(need.vram_bytes) and not self.whole.gpus
        return is_wanting and any(machine.gpus for machine in self.others)


class CallBatch(NamedTuple):
    """Calls for one worker, and what to set aside while it runs them."""

    calls: list[QueuedCall]
    need: Need
    is_group: bool = False
    """Whether they are trained together by `umbel.batched`, and not one after another."""


class _QueueEntry(NamedTuple):
    """Sorts longest first, so that no slow client is left to run alone at the end of a round."""

    wave: int
    negative_seconds: float
    number: int
    call: QueuedCall


class Scheduler:
    """Packs calls by cores, memory and GPUs, longest first.

    Waiting calls of about the same size share a queue, and only the head of each queue is tried. So
    a small call can pass a large one that does not fit, and a decision costs the same however many
    calls wait. If it is `cautious`, few unmeasured clients run at once until some have been
    measured.
    """

    def __init__(self, estimates: Estimates, cores: float, *, cautious: bool = True) -> None:
        self.cores = cores
        self._is_cautious = cautious
        self._estimates = estimates
        self._queues: dict[Hashable, list[_QueueEntry]] = defaultdict(list)
        self._backlogs: dict[
            int, deque[QueuedCall]
        ] = {}  # the later calls of each client that has one
        self._running: dict[int, bool] = {}  # whether each call's need is a guess
        self._is_reserved = False
        self._guesses: Counter[str] = Counter()

    @property
    def has_waiting(self) -> bool:
        """Whether any call waits only for room."""
        return bool(self._queues)

    @property
    def waiting(self) -> list[QueuedCall]:
        """The calls that wait only for room."""
        return [entry.call for queue in self._queues.values() for entry in queue]

    def add(self, call: QueuedCall) -> None:
        """Take a new call. One client's calls run one at a time, in order."""
        if call.client in self._backlogs:
            self._backlogs[call.client].append(call)
        else:
            self._backlogs[call.client] = deque()
            self._enqueue(call)

    def admit(self, offer: ResourceOffer) -> CallBatch | None:
        """Choose what a machine starts now."""
        if not self._queues or self._is_reserved:
            return None
        wave = min(queue[0].wave for queue in self._queues.values())
        heads = [
            (queue[0], self.need(queue[0].call), key)
            for key, queue in self._queues.items()
            if queue[0].wave == wave
        ]
        heads.sort(key=lambda head: (not offer.is_bulky(head[1]), head[0]))
        for entry, need, queue in heads:
            if offer.takes(need, alone=entry.call.alone) and self._may_start(entry.call):
                return self._fill(CallBatch([self._start(queue)], need), queue, offer)
        return None

    def finish(self, call: QueuedCall) -> None:
        """Record that a call has ended for good, so that its client's next one may run."""
        self._stop(call)
        self._advance(call.client)

    def retry(self, call: QueuedCall) -> None:
        """Queue a call again, still ahead of its client's later ones."""
        self._stop(call)
        self._enqueue(call)

    def withdraw(self) -> list[QueuedCall]:
        """Give up the waiting calls that have had no attempt, for another machine to run."""
        waiting = self.waiting
        self._queues.clear()
        for call in waiting:
            if call.is_retry:
                self._enqueue(call)
            else:
                self._advance(call.client)
        return [call for call in waiting if not call.is_retry]

    def need(self, call: QueuedCall) -> Need:
        """What to set aside for a call."""
        need = self._estimates.need(call.client, call.message_type)
        if not (call.min_memory_bytes or call.min_vram_bytes):
            return need
        # A mere guess that it wants a GPU must not keep it from the machine with enough memory.
        vram_bytes = need.vram_bytes if need.vram_bytes > SOME_VRAM else 0
        return need._replace(
            memory_bytes=max(need.memory_bytes, call.min_memory_bytes),
            vram_bytes=max(vram_bytes, call.min_vram_bytes),
        )

    def _advance(self, client: int) -> None:
        if backlog := self._backlogs[client]:
            self._enqueue(backlog.popleft())
        else:
            del self._backlogs[client]

    def _enqueue(self, call: QueuedCall) -> None:
        need = self.need(call)
        queue: Hashable
        if call.alone:
            queue = "alone"
        elif self._estimates.knows(call.client, call.message_type) or call.is_retry:
            sizes = (_size_class(need.memory_bytes), _size_class(need.vram_bytes))
            queue = (math.ceil(4 * need.cores), *sizes, bool(need.vram_bytes), call.ungrouped)
        else:
            queue = ("unknown", call.message_type)
        heapq.heappush(
            self._queues[queue], _QueueEntry(call.wave, -need.seconds, call.number, call)
        )

    def _fill(self, batch: CallBatch, queue: Hashable, offer: ResourceOffer) -> CallBatch:
        """Add further short calls to a short one.

        Batches shrink as the queue does, so that all workers finish at about the same time.
        """
        first, need = batch.calls[0], batch.need
        if first.alone:
            return batch
        if not first.ungrouped and first.message_type in self._estimates.group_sizes:
            return self._group(batch, queue, offer)
        if need.cores < 1 or not need.seconds:
            return batch
        max_size = min(_LARGEST_BATCH, len(self._backlogs) // (2 * self.cores))
        while len(batch.calls) < max_size and (call := self._next_beside(first, queue)):
            own = self.need(call)
            longer = need.then(own)
            if not (own.seconds and longer.seconds <= _BATCH_SECONDS and offer.free.holds(longer)):
                break
            batch.calls.append(self._start(queue))
            need = longer
        return batch._replace(need=need)

    def _group(self, batch: CallBatch, queue: Hashable, offer: ResourceOffer) -> CallBatch:
        """Add calls to be trained with the first, but leave some for every other core or GPU."""
        first, need = batch.calls[0], batch.need
        gpus = sum(len(machine.gpus) for machine in offer.others or [offer.whole])
        slots = gpus if gpus and need.vram_bytes > SOME_VRAM else self.cores
        best = self._estimates.group_sizes[first.message_type]
        max_size = min(best, math.ceil(len(self._backlogs) / slots))
        for source in dict.fromkeys([queue, *self._queues]):
            while len(batch.calls) < max_size and (call := self._next_beside(first, source)):
                larger = need.beside(self.need(call))
                is_alike = call.message_type == first.message_type and not (
                    call.ungrouped or call.alone
                )
                is_in_time = larger.seconds <= _SHARE_OF_TIMEOUT * first.limit_seconds
                if not (is_alike and is_in_time and offer.fits(larger)):
                    break
                batch.calls.append(self._start(source))
                need = larger
        return CallBatch(batch.calls, need, is_group=len(batch.calls) > 1)

    def _next_beside(self, first: QueuedCall, queue: Hashable) -> QueuedCall | None:
        if queue not in self._queues:
            return None
        call = self._queues[queue][0].call
        return call if call.wave == first.wave and self._may_start(call) else None

    def _may_start(self, call: QueuedCall) -> bool:
        if not self._is_cautious or self._estimates.knows(call.client, call.message_type):
            return True
        return self._guesses[call.message_type] < self._estimates.guesses_allowed(call.message_type)

    def _start(self, queue: Hashable) -> QueuedCall:
        call = heapq.heappop(self._queues[queue]).call
        if not self._queues[queue]:
            del self._queues[queue]
        is_guess = not self._estimates.knows(call.client, call.message_type)
        self._running[call.number] = is_guess
        self._guesses[call.message_type] += is_guess
        self._is_reserved = call.alone
        return call

    def _stop(self, call: QueuedCall) -> None:
        self._guesses[call.message_type] -= self._running.pop(call.number)
        self._is_reserved = False


def _size_class(size_bytes: int) -> int:
    return int(2 * math.log2(1 + size_bytes / _SMALL_BYTES))
