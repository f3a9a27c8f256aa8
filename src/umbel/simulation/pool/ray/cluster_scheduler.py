"""The cluster scheduler, which decides which machine gets which call. Pure."""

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

MAX_MACHINE_LOSSES = 5
"""How many machines may die while they run one call, before the run gives up."""

_Name = TypeVar("_Name", bound=Hashable)
_AHEAD_SECONDS = 0.15  # longer than a report takes to come, and new calls to go back


@dataclass(slots=True)
class _MachineState:
    free: Capacity
    whole: Capacity
    slots: int
    calls: dict[int, tuple[QueuedCall, float]] = field(default_factory=dict)
    """The calls that it has been assigned, each with its expected seconds."""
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
        return bool(self.calls) and not (self.unknown or self.is_stuck) and self.seconds < ahead


class ClusterScheduler(Generic[_Name]):
    """Gives each machine what fits there now, and a little more if its calls are short.

    A machine packs its calls by its own account, which is exact, and gives back those that have
    waited too long. So an estimate that is wrong here costs only time.
    """

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._scheduler = Scheduler(estimates, 1, cautious=False)  # each machine is cautious itself
        self._machines: dict[_Name, _MachineState] = {}
        self._wholes: list[Capacity] = []
        self.add: Callable[[QueuedCall], None] = self._scheduler.add

    def update(self, name: _Name, free: Capacity, whole: Capacity, slots: int) -> None:
        """Record what a new or known machine has free, after the calls collected for it so far."""
        machine = self._machines.setdefault(name, _MachineState(free, whole, slots))
        machine.free, machine.whole, machine.slots = free, whole, slots
        for batch in machine.unsent:
            self._charge(machine, batch)
        self._resize()

    def assign(self) -> set[_Name]:
        """Assign calls, a batch to each machine in turn. Returns the machines that got some."""
        assigned: set[_Name] = set()
        for offer_of in (self._room, self._queue):
            takers = list(self._machines) if self._scheduler.has_waiting else []
            while takers:
                takers = [name for name in takers if self._give(self._machines[name], offer_of)]
                assigned.update(takers)
        return assigned

    def collect(self, name: _Name) -> list[QueuedCall]:
        """The calls to send to a machine."""
        machine = self._machines[name]
        batches, machine.unsent = machine.unsent, []
        return [call for batch in batches for call in batch.calls]

    def finish(self, name: _Name, number: int, cause: Cause | None = None) -> bool:
        """Record a call's end. False if the machine was too small, and a larger one is to try."""
        machine = self._machines[name]
        call, machine.is_stuck = self._take(machine, number), False
        if cause == "memory":
            min_size = int(machine.whole.memory_bytes / ABOUT_AS_LARGE) + 1
            again = replace(call, min_memory_bytes=max(min_size, call.min_memory_bytes + 1))
        elif cause == "vram":
            min_size = int(machine.whole.vram_bytes / ABOUT_AS_LARGE) + 1
            again = replace(call, min_vram_bytes=max(min_size, call.min_vram_bytes + 1))
        else:
            again = None
        if again and self._has_machine_for(again):
            self._scheduler.retry(again)
            return False
        self._scheduler.finish(call)
        return True

    def take_back(self, name: _Name, number: int) -> None:
        """Queue a call again that a machine has returned without starting it."""
        machine = self._machines[name]
        machine.is_stuck = True
        self._scheduler.retry(self._take(machine, number))

    def lose(self, name: _Name) -> tuple[int, list[QueuedCall]]:
        """Record a machine's death. Returns how many calls it had, and those that are given up."""
        if not (machine := self._machines.pop(name, None)):
            return 0, []
        self._resize()
        given_up = []
        for call, _ in machine.calls.values():
            if call.crashes + 1 < MAX_MACHINE_LOSSES:
                self._scheduler.retry(replace(call, crashes=call.crashes + 1))
            else:
                self._scheduler.finish(call)
                given_up.append(call)
        return len(machine.calls), given_up

    def _has_machine_for(self, call: QueuedCall) -> bool:
        return any(
            whole.memory_bytes >= call.min_memory_bytes
            and (not call.min_vram_bytes or whole.vram_bytes >= call.min_vram_bytes)
            for whole in suited(self._scheduler.need(call), self._wholes)
        )

    def _resize(self) -> None:
        self._wholes = [machine.whole for machine in self._machines.values()]
        self._scheduler.cores = max(1, sum(whole.cores for whole in self._wholes))

    def _room(self, machine: _MachineState) -> ResourceOffer | None:
        if machine.slots <= 0 or machine.free.cores <= 0:
            return None
        return ResourceOffer(machine.free, machine.whole, not machine.calls, self._wholes)

    def _queue(self, machine: _MachineState) -> ResourceOffer | None:
        return (
            ResourceOffer(machine.whole, machine.whole, False, self._wholes)
            if machine.runs_dry
            else None
        )

    def _give(
        self, machine: _MachineState, offer_of: Callable[[_MachineState], ResourceOffer | None]
    ) -> bool:
        if not (offer := offer_of(machine)) or not (batch := self._scheduler.admit(offer)):
            return False
        for call in batch.calls:
            seconds = batch.need.seconds / len(batch.calls)
            machine.calls[call.number] = call, seconds
            machine.unknown += not seconds
        machine.seconds += batch.need.seconds
        machine.batch_seconds = batch.need.seconds * batch.is_group
        machine.unsent.append(batch)
        self._charge(machine, batch)
        return True

    def _charge(self, machine: _MachineState, batch: CallBatch) -> None:
        first, need = batch.calls[0], batch.need
        gpu = machine.free.gpu_for(need)
        load = self._estimates.gpu_load(first.client, first.message_type, gpu.kind) if gpu else 0
        machine.free = machine.free.without(need, gpu, load)
        machine.slots -= 1

    def _take(self, machine: _MachineState, number: int) -> QueuedCall:
        call, seconds = machine.calls.pop(number)
        machine.seconds -= seconds
        machine.unknown -= not seconds
        return call
