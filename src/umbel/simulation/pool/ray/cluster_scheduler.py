"""Decides which machine gets which call. Pure: the one scheduler answers each machine in turn."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from umbel.profiling.estimates import Estimates
from umbel.runs.events import Cause
from umbel.simulation.pool.capacity import Capacity, suited
from umbel.simulation.pool.scheduler import (
    ABOUT_AS_LARGE,
    CallBatch,
    QueuedCall,
    ResourceOffer,
    Scheduler,
)

LOSSES = 5
"""How many machines may die under one call, before the run gives up."""

_Name = TypeVar("_Name", bound=Hashable)
_AHEAD_SECONDS = 0.15  # longer than news takes to come and new calls to go back


@dataclass(slots=True)
class _Machine:
    free: Capacity
    whole: Capacity
    places: int
    jobs: dict[int, tuple[QueuedCall, float]] = field(default_factory=dict)
    """All that it has been dealt, each with its expected seconds."""
    seconds: float = 0.0
    unknown: int = 0
    batch_seconds: float = 0.0
    unsent: list[CallBatch] = field(default_factory=list)
    is_stuck: bool = False

    @property
    def runs_dry(self) -> bool:
        """Whether all its work may end before more could reach it."""
        busy_cores = self.whole.cores - max(0, self.free.cores)  # a GPU may keep others idle
        ahead = max(_AHEAD_SECONDS, 2 * self.batch_seconds) * busy_cores
        return bool(self.jobs) and not (self.unknown or self.is_stuck) and self.seconds < ahead


class ClusterScheduler(Generic[_Name]):
    """Gives each machine what fits there now, and a little more if its calls are short.

    A machine packs what it is dealt by its own account, which is exact, and gives back what has
    waited too long. So an estimate that is wrong here costs only time.
    """

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._scheduler = Scheduler(estimates, 1, cautious=False)  # each machine is, for itself
        self._machines: dict[_Name, _Machine] = {}
        self._wholes: list[Capacity] = []
        self.add: Callable[[QueuedCall], None] = self._scheduler.add

    def update(self, name: _Name, free: Capacity, whole: Capacity, places: int) -> None:
        """Take in what a machine has left, after all that was collected for it. It may be new."""
        machine = self._machines.setdefault(name, _Machine(free, whole, places))
        machine.free, machine.whole, machine.places = free, whole, places
        for batch in machine.unsent:
            self._charge(machine, batch)
        self._resize()

    def deal(self) -> set[_Name]:
        """Hand out what can be, a batch to each in turn. Returns who has something to collect."""
        dealt: set[_Name] = set()
        for offer_of in (self._room, self._queue):
            takers = list(self._machines) if self._scheduler.has_waiting else []
            while takers:
                takers = [name for name in takers if self._give(self._machines[name], offer_of)]
                dealt.update(takers)
        return dealt

    def collect(self, name: _Name) -> list[QueuedCall]:
        """The jobs to send to a machine."""
        machine = self._machines[name]
        batches, machine.unsent = machine.unsent, []
        return [job for batch in batches for job in batch.jobs]

    def finish(self, name: _Name, number: int, cause: Cause | None = None) -> bool:
        """A machine is done with a job. False if it was too small, and a larger one is to try."""
        machine = self._machines[name]
        job, machine.is_stuck = self._take(machine, number), False
        if cause == "memory":
            least = int(machine.whole.memory_bytes / ABOUT_AS_LARGE) + 1
            again = replace(job, min_memory_bytes=max(least, job.min_memory_bytes + 1))
        elif cause == "vram":
            least = int(machine.whole.vram_bytes / ABOUT_AS_LARGE) + 1
            again = replace(job, min_vram_bytes=max(least, job.min_vram_bytes + 1))
        else:
            again = None
        if again and self._has_machine_for(again):
            self._scheduler.retry(again)
            return False
        self._scheduler.finish(job)
        return True

    def take_back(self, name: _Name, number: int) -> None:
        """A machine has returned a job unbegun."""
        machine = self._machines[name]
        machine.is_stuck = True
        self._scheduler.retry(self._take(machine, number))

    def lose(self, name: _Name) -> tuple[int, list[QueuedCall]]:
        """A machine is gone. Returns how many jobs it had, and those that get no other try."""
        if not (machine := self._machines.pop(name, None)):
            return 0, []
        self._resize()
        given_up = []
        for job, _ in machine.jobs.values():
            if job.deaths + 1 < LOSSES:
                self._scheduler.retry(replace(job, deaths=job.deaths + 1))
            else:
                self._scheduler.finish(job)
                given_up.append(job)
        return len(machine.jobs), given_up

    def _has_machine_for(self, job: QueuedCall) -> bool:
        return any(
            whole.memory_bytes >= job.min_memory_bytes
            and (not job.min_vram_bytes or whole.vram_bytes >= job.min_vram_bytes)
            for whole in suited(self._scheduler.need(job), self._wholes)
        )

    def _resize(self) -> None:
        self._wholes = [machine.whole for machine in self._machines.values()]
        self._scheduler.cores = max(1, sum(whole.cores for whole in self._wholes))

    def _room(self, machine: _Machine) -> ResourceOffer | None:
        if machine.places <= 0 or machine.free.cores <= 0:
            return None
        return ResourceOffer(machine.free, machine.whole, not machine.jobs, self._wholes)

    def _queue(self, machine: _Machine) -> ResourceOffer | None:
        return (
            ResourceOffer(machine.whole, machine.whole, False, self._wholes)
            if machine.runs_dry
            else None
        )

    def _give(
        self, machine: _Machine, offer_of: Callable[[_Machine], ResourceOffer | None]
    ) -> bool:
        if not (offer := offer_of(machine)) or not (batch := self._scheduler.admit(offer)):
            return False
        for job in batch.jobs:
            seconds = batch.need.seconds / len(batch.jobs)
            machine.jobs[job.number] = job, seconds
            machine.unknown += not seconds
        machine.seconds += batch.need.seconds
        machine.batch_seconds = batch.need.seconds * batch.is_group
        machine.unsent.append(batch)
        self._charge(machine, batch)
        return True

    def _charge(self, machine: _Machine, batch: CallBatch) -> None:
        first, need = batch.jobs[0], batch.need
        gpu = machine.free.gpu_for(need)
        load = self._estimates.gpu_load(first.client, first.message_type, gpu.kind) if gpu else 0
        machine.free = machine.free.without(need, gpu, load)
        machine.places -= 1

    def _take(self, machine: _Machine, number: int) -> QueuedCall:
        job, seconds = machine.jobs.pop(number)
        machine.seconds -= seconds
        machine.unknown -= not seconds
        return job
