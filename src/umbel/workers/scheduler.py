"""Decides which call starts next. Pure: it is told what is free, and answers with a job."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from umbel.profiling.estimates import Estimates, Need
from umbel.units import MB


@dataclass(frozen=True, slots=True)
class Job:
    """One call, as far as scheduling goes."""

    number: int
    client: int
    message_type: str
    wave: int = 0
    """Jobs that were sent together share a wave. No job overtakes one of an earlier wave."""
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
        return need.cores <= self.cores + 1e-9 and need.memory_bytes <= self.memory_bytes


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

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._lanes: dict[Hashable, list[_Entry]] = defaultdict(list)
        self._backlogs: dict[int, deque[Job]] = {}  # for each client that has a job in play
        self._running: dict[int, Job] = {}
        self._guessed: set[int] = set()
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

    def admit(self, free: Capacity) -> tuple[Job, Need] | None:
        """Choose a job to start now. An idle machine takes even one that seems too large."""
        if not self._lanes or any(job.alone for job in self._running.values()):
            return None
        heads = sorted((lane[0], key) for key, lane in self._lanes.items())
        for entry, key in heads:
            if entry.wave > heads[0][0].wave:
                break
            job = entry.job
            need = self._estimates.need(job.client, job.message_type)
            is_guess = not self._estimates.knows(job.client, job.message_type)
            if self._running and (job.alone or not free.holds(need)):
                continue
            allowed = self._estimates.guesses_allowed(job.message_type)
            if is_guess and self._guesses[job.message_type] >= allowed:
                continue
            self._start(key, job, is_guess)
            return job, need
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
        need = self._estimates.need(job.client, job.message_type)
        lane: Hashable
        if job.alone:
            lane = "alone"
        elif self._estimates.knows(job.client, job.message_type):
            lane = (math.ceil(4 * need.cores), int(2 * math.log2(1 + need.memory_bytes / MB)))
        else:
            lane = ("unknown", job.message_type)
        heapq.heappush(self._lanes[lane], _Entry(job.wave, -need.seconds, job.number, job))

    def _start(self, lane: Hashable, job: Job, is_guess: bool) -> None:
        heapq.heappop(self._lanes[lane])
        if not self._lanes[lane]:
            del self._lanes[lane]
        self._running[job.number] = job
        if is_guess:
            self._guessed.add(job.number)
            self._guesses[job.message_type] += 1

    def _stop(self, job: Job) -> None:
        del self._running[job.number]
        if job.number in self._guessed:
            self._guessed.remove(job.number)
            self._guesses[job.message_type] -= 1
