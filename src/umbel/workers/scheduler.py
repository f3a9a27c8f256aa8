"""Decides which call starts next. Pure: it is told what is free, and answers with a job."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from umbel.profiling.estimates import Estimates, Need
from umbel.units import MB

_BATCH_SECONDS = 0.05
_LARGEST_BATCH = 64
_BULKY_SHARE = 0.45  # half, less something for the workers themselves
_SHARED_CORE = 0.4
_SMALL_BYTES = 32 * MB  # differences below this do not matter to packing


@dataclass(frozen=True, slots=True)
class Job:
    """One call, as far as scheduling goes."""

    number: int
    client: int
    message_type: str
    wave: int = 0
    """Jobs that were sent together share a wave. No job overtakes one of an earlier wave."""
    limit_seconds: float = math.inf
    alone: bool = False
    """It gets the whole machine, because memory ran out when it last ran."""
    deaths: int = 0


@dataclass(frozen=True, slots=True)
class Capacity:
    """Cores and memory."""

    cores: float
    memory_bytes: int

    def holds(self, need: Need) -> bool:
        """Whether a job with this need fits."""
        # Or one client that only waits would keep a whole core from a client that computes.
        slack = _SHARED_CORE if float(need.cores).is_integer() else 1e-9
        return need.cores <= self.cores + slack and need.memory_bytes <= self.memory_bytes


class Batch(NamedTuple):
    """Jobs for one worker to run in a row, and what to set aside while it does."""

    jobs: list[Job]
    need: Need


class _Entry(NamedTuple):
    """Sorts longest first, so that no slow client is left to run alone at the end of a round."""

    wave: int
    negative_seconds: float
    number: int
    job: Job


class Scheduler:
    """Packs jobs by cores and memory, longest first.

    Waiting jobs of about the same size share a lane, and only the head of each lane is tried. So a
    small job can pass a large one that does not fit, and a decision costs the same however many
    jobs wait.
    """

    def __init__(self, estimates: Estimates, cores: int) -> None:
        self._cores = cores
        self._estimates = estimates
        self._lanes: dict[Hashable, list[_Entry]] = defaultdict(list)
        self._backlogs: dict[int, deque[Job]] = {}  # for each client that has a job in play
        self._running: dict[int, bool] = {}  # whether each job's need is a guess
        self._is_reserved = False
        self._guesses: Counter[str] = Counter()

    @property
    def has_waiting(self) -> bool:
        """Whether any job waits only for room."""
        return bool(self._lanes)

    def add(self, job: Job) -> None:
        """Take a new job. One client's jobs run one at a time, in order."""
        if job.client in self._backlogs:
            self._backlogs[job.client].append(job)
        else:
            self._backlogs[job.client] = deque()
            self._enqueue(job)

    def admit(self, free: Capacity, whole_bytes: int) -> Batch | None:
        """Choose what to start now. An idle machine takes even a job that seems too large.

        `whole_bytes` is the memory of all workers together.
        """
        if not self._lanes or self._is_reserved:
            return None
        wave = min(lane[0].wave for lane in self._lanes.values())
        heads = [
            (lane[0], self._need(lane[0].job), key)
            for key, lane in self._lanes.items()
            if lane[0].wave == wave
        ]
        # Bulky jobs cannot run beside each other, so in effect they are one very long job.
        heads.sort(key=lambda head: (head[1].memory_bytes < _BULKY_SHARE * whole_bytes, head[0]))
        for entry, need, lane in heads:
            fits = not self._running or (not entry.job.alone and free.holds(need))
            if fits and self._may_start(entry.job):
                return self._fill(Batch([self._start(lane)], need), lane, free)
        return None

    def finish(self, job: Job) -> None:
        """A job has ended for good, so its client's next one may run."""
        self._stop(job)
        if backlog := self._backlogs[job.client]:
            self._enqueue(backlog.popleft())
        else:
            del self._backlogs[job.client]

    def retry(self, job: Job) -> None:
        """Queue a job again, still ahead of its client's later ones."""
        self._stop(job)
        self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        need = self._need(job)
        lane: Hashable
        if job.alone:
            lane = "alone"
        elif self._estimates.knows(job.client, job.message_type):
            lane = (
                math.ceil(4 * need.cores),
                int(2 * math.log2(1 + need.memory_bytes / _SMALL_BYTES)),
            )
        else:
            lane = ("unknown", job.message_type)
        heapq.heappush(self._lanes[lane], _Entry(job.wave, -need.seconds, job.number, job))

    def _fill(self, batch: Batch, lane: Hashable, free: Capacity) -> Batch:
        """Add short jobs to a short one. Batches shrink as the queue does, to end together."""
        jobs, need = batch
        first = jobs[0]
        if first.alone or need.cores < 1 or not need.seconds:
            return batch
        most = min(_LARGEST_BATCH, len(self._backlogs) // (2 * self._cores))
        while len(jobs) < most and lane in self._lanes:
            job = self._lanes[lane][0].job
            own = self._need(job)
            longer = need.then(own)
            is_short = own.seconds > 0 and longer.seconds <= _BATCH_SECONDS
            if not (is_short and job.wave == first.wave and free.holds(longer)):
                break
            if not self._may_start(job):
                break
            jobs.append(self._start(lane))
            need = longer
        return Batch(jobs, need)

    def _need(self, job: Job) -> Need:
        return self._estimates.need(job.client, job.message_type)

    def _may_start(self, job: Job) -> bool:
        allowed = self._estimates.guesses_allowed(job.message_type)
        is_known = self._estimates.knows(job.client, job.message_type)
        return is_known or self._guesses[job.message_type] < allowed

    def _start(self, lane: Hashable) -> Job:
        job = heapq.heappop(self._lanes[lane]).job
        if not self._lanes[lane]:
            del self._lanes[lane]
        is_guess = not self._estimates.knows(job.client, job.message_type)
        self._running[job.number] = is_guess
        self._guesses[job.message_type] += is_guess
        self._is_reserved = job.alone
        return job

    def _stop(self, job: Job) -> None:
        self._guesses[job.message_type] -= self._running.pop(job.number)
        self._is_reserved = False
