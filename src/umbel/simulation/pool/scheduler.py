"""Decides which call starts next. Pure: it is told what is free, and answers with a job."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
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
    """One call, as far as scheduling goes."""

    number: int
    client: int
    message_type: str
    wave: int = 0
    """Jobs that were sent together share a wave. No job overtakes one of an earlier wave."""
    limit_seconds: float = math.inf
    alone: bool = False
    """It gets the whole machine, because memory ran out when it last ran."""
    solo: bool = False
    """It joins no group, because one that it was in has failed."""
    deaths: int = 0
    min_memory_bytes: int = 0
    min_vram_bytes: int = 0
    """What a failed try has shown it to need, whatever the estimates say."""

    @property
    def is_retry(self) -> bool:
        """Whether something went wrong when it last ran."""
        return self.alone or self.solo or bool(self.deaths or self.min_vram_bytes)


class ResourceOffer(NamedTuple):
    """A machine that asks for work."""

    free: Capacity
    whole: Capacity
    """What it has for all its workers together."""
    is_idle: bool
    others: Sequence[Capacity] = ()
    """The whole of each machine of the run, if there are several."""

    def fits(self, need: Need) -> bool:
        """Whether a job can start here now."""
        return self.free.holds(need) and not self._lacks_gpu(need)

    def takes(self, need: Need, *, alone: bool) -> bool:
        """An idle machine takes even a job that seems too large, unless another suits it better."""
        if not alone and self.fits(need):
            return True
        if not self.is_idle or self._lacks_gpu(need):
            return False
        own = self.whole.share_of(need)
        best = max((machine.share_of(need) for machine in suited(need, self.others)), default=own)
        return own >= best or (best < 1 and own >= ABOUT_AS_LARGE * best)

    def is_bulky(self, need: Need) -> bool:
        """Bulky jobs cannot run beside each other, so in effect they are one very long job."""
        whole = self.whole
        has_much_vram = bool(whole.gpus) and need.vram_bytes >= _BULKY_SHARE * whole.vram_bytes
        return has_much_vram or need.memory_bytes >= _BULKY_SHARE * whole.memory_bytes

    def _lacks_gpu(self, need: Need) -> bool:
        is_wanting = bool(need.vram_bytes) and not self.whole.gpus
        return is_wanting and any(machine.gpus for machine in self.others)


class CallBatch(NamedTuple):
    """Jobs for one worker, and what to set aside while it runs them."""

    jobs: list[QueuedCall]
    need: Need
    is_group: bool = False
    """Whether they are trained together, and not in a row."""


class _Entry(NamedTuple):
    """Sorts longest first, so that no slow client is left to run alone at the end of a round."""

    wave: int
    negative_seconds: float
    number: int
    job: QueuedCall


class Scheduler:
    """Packs jobs by cores, memory and GPUs, longest first.

    Waiting jobs of about the same size share a lane, and only the head of each lane is tried. So a
    small job can pass a large one that does not fit, and a decision costs the same however many
    jobs wait. If it is `cautious`, few unknown clients run until some have been measured.
    """

    def __init__(self, estimates: Estimates, cores: float, *, cautious: bool = True) -> None:
        self.cores = cores
        self._is_cautious = cautious
        self._estimates = estimates
        self._lanes: dict[Hashable, list[_Entry]] = defaultdict(list)
        self._backlogs: dict[int, deque[QueuedCall]] = {}  # for each client that has a job in play
        self._running: dict[int, bool] = {}  # whether each job's need is a guess
        self._is_reserved = False
        self._guesses: Counter[str] = Counter()

    @property
    def has_waiting(self) -> bool:
        """Whether any job waits only for room."""
        return bool(self._lanes)

    @property
    def waiting(self) -> list[QueuedCall]:
        """Those jobs."""
        return [entry.job for lane in self._lanes.values() for entry in lane]

    def add(self, job: QueuedCall) -> None:
        """Take a new job. One client's jobs run one at a time, in order."""
        if job.client in self._backlogs:
            self._backlogs[job.client].append(job)
        else:
            self._backlogs[job.client] = deque()
            self._enqueue(job)

    def admit(self, offer: ResourceOffer) -> CallBatch | None:
        """Choose what a machine starts now."""
        if not self._lanes or self._is_reserved:
            return None
        wave = min(lane[0].wave for lane in self._lanes.values())
        heads = [
            (lane[0], self.need(lane[0].job), key)
            for key, lane in self._lanes.items()
            if lane[0].wave == wave
        ]
        heads.sort(key=lambda head: (not offer.is_bulky(head[1]), head[0]))
        for entry, need, lane in heads:
            if offer.takes(need, alone=entry.job.alone) and self._may_start(entry.job):
                return self._fill(CallBatch([self._start(lane)], need), lane, offer)
        return None

    def finish(self, job: QueuedCall) -> None:
        """A job has ended for good, so its client's next one may run."""
        self._stop(job)
        self._advance(job.client)

    def retry(self, job: QueuedCall) -> None:
        """Queue a job again, still ahead of its client's later ones."""
        self._stop(job)
        self._enqueue(job)

    def withdraw(self) -> list[QueuedCall]:
        """Give up the waiting jobs that have not been tried, for another machine to run."""
        waiting = self.waiting
        self._lanes.clear()
        for job in waiting:
            if job.is_retry:
                self._enqueue(job)
            else:
                self._advance(job.client)
        return [job for job in waiting if not job.is_retry]

    def need(self, job: QueuedCall) -> Need:
        """What to set aside for a job."""
        need = self._estimates.need(job.client, job.message_type)
        if not (job.min_memory_bytes or job.min_vram_bytes):
            return need
        # A mere guess that it wants a GPU must not keep it from the machine with enough memory.
        vram_bytes = need.vram_bytes if need.vram_bytes > SOME_VRAM else 0
        return replace(
            need,
            memory_bytes=max(need.memory_bytes, job.min_memory_bytes),
            vram_bytes=max(vram_bytes, job.min_vram_bytes),
        )

    def _advance(self, client: int) -> None:
        if backlog := self._backlogs[client]:
            self._enqueue(backlog.popleft())
        else:
            del self._backlogs[client]

    def _enqueue(self, job: QueuedCall) -> None:
        need = self.need(job)
        lane: Hashable
        if job.alone:
            lane = "alone"
        elif self._estimates.knows(job.client, job.message_type) or job.is_retry:
            sizes = (_size_class(need.memory_bytes), _size_class(need.vram_bytes))
            lane = (math.ceil(4 * need.cores), *sizes, bool(need.vram_bytes), job.solo)
        else:
            lane = ("unknown", job.message_type)
        heapq.heappush(self._lanes[lane], _Entry(job.wave, -need.seconds, job.number, job))

    def _fill(self, batch: CallBatch, lane: Hashable, offer: ResourceOffer) -> CallBatch:
        """Add short jobs to a short one. Batches shrink as the queue does, to end together."""
        first, need = batch.jobs[0], batch.need
        if first.alone:
            return batch
        if not first.solo and first.message_type in self._estimates.group_sizes:
            return self._group(batch, lane, offer)
        if need.cores < 1 or not need.seconds:
            return batch
        most = min(_LARGEST_BATCH, len(self._backlogs) // (2 * self.cores))
        while len(batch.jobs) < most and (job := self._next_beside(first, lane)):
            own = self.need(job)
            longer = need.then(own)
            if not (own.seconds and longer.seconds <= _BATCH_SECONDS and offer.free.holds(longer)):
                break
            batch.jobs.append(self._start(lane))
            need = longer
        return batch._replace(need=need)

    def _group(self, batch: CallBatch, lane: Hashable, offer: ResourceOffer) -> CallBatch:
        """Add jobs to be trained with one, but leave some for each other core or GPU."""
        first, need = batch.jobs[0], batch.need
        gpus = sum(len(machine.gpus) for machine in offer.others or [offer.whole])
        places = gpus if gpus and need.vram_bytes > SOME_VRAM else self.cores
        best = self._estimates.group_sizes[first.message_type]
        most = min(best, math.ceil(len(self._backlogs) / places))
        for source in dict.fromkeys([lane, *self._lanes]):
            while len(batch.jobs) < most and (job := self._next_beside(first, source)):
                larger = need.beside(self.need(job))
                is_alike = job.message_type == first.message_type and not (job.solo or job.alone)
                is_in_time = larger.seconds <= _SHARE_OF_TIMEOUT * first.limit_seconds
                if not (is_alike and is_in_time and offer.fits(larger)):
                    break
                batch.jobs.append(self._start(source))
                need = larger
        return CallBatch(batch.jobs, need, is_group=len(batch.jobs) > 1)

    def _next_beside(self, first: QueuedCall, lane: Hashable) -> QueuedCall | None:
        if lane not in self._lanes:
            return None
        job = self._lanes[lane][0].job
        return job if job.wave == first.wave and self._may_start(job) else None

    def _may_start(self, job: QueuedCall) -> bool:
        if not self._is_cautious or self._estimates.knows(job.client, job.message_type):
            return True
        return self._guesses[job.message_type] < self._estimates.guesses_allowed(job.message_type)

    def _start(self, lane: Hashable) -> QueuedCall:
        job = heapq.heappop(self._lanes[lane]).job
        if not self._lanes[lane]:
            del self._lanes[lane]
        is_guess = not self._estimates.knows(job.client, job.message_type)
        self._running[job.number] = is_guess
        self._guesses[job.message_type] += is_guess
        self._is_reserved = job.alone
        return job

    def _stop(self, job: QueuedCall) -> None:
        self._guesses[job.message_type] -= self._running.pop(job.number)
        self._is_reserved = False


def _size_class(size_bytes: int) -> int:
    return int(2 * math.log2(1 + size_bytes / _SMALL_BYTES))
