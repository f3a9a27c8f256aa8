"""The workers that exist, and the account of the cores and memory that they take."""

import math
import selectors
import time
from dataclasses import dataclass
from pathlib import Path

from umbel.errors import InputError, RunError, UmbelError
from umbel.flower.spill import LEAST_BYTES, SpillFile
from umbel.profiling.census import Census, Usage
from umbel.profiling.ram import release_free_memory
from umbel.runs.disk import writing
from umbel.units import MB, format_bytes
from umbel.workers.nursery import Nursery
from umbel.workers.processes import kill_each, kill_group, members_of_group
from umbel.workers.recovery import has_leaked
from umbel.workers.scheduler import Capacity, Job
from umbel.workers.service import Report
from umbel.workers.worker import Worker

# The process that shows progress and writes the log. It lies above this tree and is not counted.
_FRONT_BYTES = 32 * MB
# What a client can still allocate between two counts, and before a kill takes effect.
_OVERSHOOT_BYTES = 64 * MB
_MOST_HELD_BYTES = 64 * MB
_LARGE_REPLY_BYTES = 4 * MB  # from here on, a file is as quick as the socket
_GRACE_SECONDS = 1.0  # for a worker to clear up, while others wait
_LAST_SECONDS = 30.0  # and for an idle one at the end of the run


@dataclass(frozen=True, slots=True)
class Limits:
    """What a run may use."""

    cores: int
    memory_bytes: int
    workers: int
    binds_server: bool
    """Whether the user set the budget, so that the ServerApp may not pass it either."""
    spill_directory: Path
    can_spill: bool
    """False if that folder is itself in memory."""

    @property
    def ceiling_bytes(self) -> int:
        """The use above which a client is stopped, so that the budget itself holds."""
        return self.memory_bytes - _FRONT_BYTES - min(_OVERSHOOT_BYTES, self.memory_bytes // 16)


class Crew:
    """Hires workers when there is work and room for them, and dismisses them."""

    def __init__(self, nursery: Nursery, limits: Limits, selector: selectors.BaseSelector) -> None:
        self.limits = limits
        self.census = Census(limits.memory_bytes)
        self.busy: list[Worker] = []
        self.idle: list[Worker] = []
        self.most_workers = 0
        self.reply_bytes = 0
        """What the server holds in memory of the replies since it last had none to wait for."""
        self._nursery = nursery
        self._selector = selector
        self._hired = 0
        self._newcomer_bytes = 16 * MB
        self._base_bytes = self.census.usage().base_bytes

    @property
    def room_bytes(self) -> int:
        """What the server leaves of the budget for all workers together."""
        return self.limits.ceiling_bytes - self._base_bytes

    @property
    def size(self) -> int:
        """How many workers there are."""
        return len(self.busy) + len(self.idle)

    @property
    def is_full_of_replies(self) -> bool:
        """Whether the server holds as many replies in memory as it should."""
        return self.reply_bytes > min(_MOST_HELD_BYTES, self.limits.memory_bytes // 16)

    @property
    def spill_from_bytes(self) -> float:
        """The size from which a reply should now go to disk."""
        if not self.limits.can_spill:
            return math.inf
        return LEAST_BYTES if self.is_full_of_replies else _LARGE_REPLY_BYTES

    def describe_room(self) -> str:
        """Say what memory there is, for a client that needs more."""
        return (
            f"the budget (--memory) is {format_bytes(self.limits.memory_bytes)}, of which "
            f"{format_bytes(max(0, self.room_bytes))} is left for clients"
        )

    def require_room(self) -> None:
        """Raise if the server leaves no memory for any worker."""
        self.count()
        if self.room_bytes <= 0:
            raise self.no_room()

    def no_room(self) -> UmbelError:
        """The error of a run whose server takes too much of the budget."""
        budget = self.limits.memory_bytes
        replies = f", with {format_bytes(self.reply_bytes)} of replies" * (self.reply_bytes >= MB)
        left = f"the {format_bytes(self.room_bytes)} left is too little for a client; "
        return (RunError if self._hired else InputError)(
            f"the memory budget is {format_bytes(budget)}, but the run needs "
            f"{format_bytes(budget - self.room_bytes)} or more without any client, for the app's "
            f"imports and what the server holds{replies}; "
            f"{left * (self.room_bytes > 0)}raise --memory"
        )

    def free(self) -> Capacity | None:
        """What is left for one more call, or None if no worker may take it.

        Of the idle workers only the next one counts, since the others can be dismissed.
        """
        if len(self.busy) >= self.limits.workers:
            return None
        cores: float = self.limits.cores
        taken = self.idle[-1].resting_bytes if self.idle else self._newcomer_bytes
        for worker in self.busy:
            cores -= worker.attempt.cores if worker.attempt else 0
            taken += worker.claimed_bytes
        return Capacity(cores, self.room_bytes - taken)

    def assign(self, *, spare_bytes: int, fresh: bool) -> Worker:
        """A worker for a call. The other idle ones stay while they fit in `spare_bytes`."""
        while fresh and self.idle:
            self.dismiss(self.idle[0])
        worker = self.idle.pop() if self.idle else self._hire()
        self.busy.append(worker)
        while self.idle and sum(other.resting_bytes for other in self.idle) > spare_bytes:
            self.dismiss(self.idle[0])
        self.most_workers = max(self.most_workers, self.size)
        return worker

    def hear(self, worker: Worker, report: Report, job: Job | None) -> None:
        """Take in what a worker says of itself."""
        worker.cpu_seconds = report.cpu_seconds
        worker.resting_bytes = self.census.private_bytes(worker.pid, report.resting_bytes)
        worker.note_size(report.resting_bytes, job)
        self._newcomer_bytes = max(self._newcomer_bytes, worker.resting_bytes - worker.grown_bytes)

    def release(self, worker: Worker) -> None:
        """A worker has finished its call. It waits for the next, unless it leaks."""
        worker.attempt = None
        share_bytes = self.room_bytes // self.size
        warm_bytes = worker.resting_bytes - worker.grown_bytes
        if has_leaked(worker.grown_bytes, worker.regrown_bytes, warm_bytes, share_bytes):
            self.dismiss(worker)
        else:
            self.busy.remove(worker)
            self.idle.append(worker)

    def dismiss(self, worker: Worker, grace_seconds: float = _GRACE_SECONDS) -> int | None:
        """End a worker and wait until its memory is free. Returns its return code, if known."""
        (self.busy if worker in self.busy else self.idle).remove(worker)
        self._selector.unregister(worker.channel)
        if grace_seconds:
            worker.ask_to_leave()
            worker.channel.await_end(time.monotonic() + grace_seconds)
        # Some of what it started may have left its group, and some may be new to the census.
        kill_each({*self.census.strike(worker.pid), *members_of_group(worker.pid)})
        kill_group(worker.pid)
        worker.channel.close()
        return self._nursery.reap(worker.pid)

    def count(self) -> Usage:
        """Measure the tree, and note what each running call holds."""
        usage = self.census.usage()
        if usage.total_bytes > self.limits.ceiling_bytes:
            release_free_memory()  # the server's heap keeps the last round's replies
            usage = self.census.usage()
        self._base_bytes = usage.base_bytes
        for worker in self.busy:
            if attempt := worker.attempt:
                held = usage.of(worker.pid) - worker.resting_bytes
                attempt.see(held, usage.helpers[worker.pid])
        return usage

    def disband(self) -> None:
        """End all workers and the nursery."""
        self.census.find_children()
        workers, began = [*self.busy, *self.idle], time.monotonic()
        for worker in workers:
            worker.ask_to_leave()
        for worker in workers:
            worker.channel.await_end(began + (_GRACE_SECONDS if worker.attempt else _LAST_SECONDS))
            self.dismiss(worker, grace_seconds=0)
        self._nursery.close()

    def _hire(self) -> Worker:
        self._hired += 1
        with writing(self.limits.spill_directory):
            spill = SpillFile(self.limits.spill_directory)
        worker = Worker(self._hired, self._nursery.new_worker(spill))
        self.census.enrol(worker.pid)
        self._selector.register(worker.channel, selectors.EVENT_READ, worker)
        return worker
