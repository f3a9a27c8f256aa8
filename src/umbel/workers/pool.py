"""The thread that runs calls on workers: the shell around the scheduler and the recovery rules."""

import itertools
import math
import queue
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from umbel.errors import InputError, RunError
from umbel.flower.client import Answer, Call, Fault, NodeState
from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.units import format_bytes, format_seconds
from umbel.workers.channel import ClosedError
from umbel.workers.crew import Crew, Limits
from umbel.workers.nursery import Nursery
from umbel.workers.processes import describe_exit
from umbel.workers.recovery import ATTEMPTS, second_chance
from umbel.workers.scheduler import Job, Scheduler
from umbel.workers.service import Report
from umbel.workers.worker import Attempt, Worker

_LOOK_SECONDS = 0.1  # how often a running call is looked at
_SHORTEST_PAUSE_SECONDS = 0.002
_FILL_BYTES_PER_SECOND = 8e9  # how fast one core can fill new memory


@dataclass(frozen=True, slots=True)
class Task:
    """A call, and how long it may run. Time in the queue does not count."""

    call: Call
    limit_seconds: float


@dataclass(frozen=True, slots=True)
class Ending:
    """How one try at a task ended."""

    task: Task
    outcome: Answer | Fault
    retried: bool
    worker: int
    started: float
    profile: Profile | None


class Listener(Protocol):
    """Hears from the pool, on the pool's thread."""

    def ended(self, ending: Ending) -> None:
        """A try has ended."""

    def aborted(self, error: BaseException) -> None:
        """The pool has stopped, and no more tasks will end."""


class Pool:
    """Runs tasks on as many workers as fit, and keeps each client's state between its calls."""

    def __init__(
        self,
        nursery: Nursery,
        limits: Limits,
        estimates: Estimates,
        listener: Listener,
        *,
        profiling: bool,
    ) -> None:
        self._estimates = estimates
        self._listener = listener
        self._profiling = profiling
        self._scheduler = Scheduler(estimates)
        self._selector = selectors.DefaultSelector()
        self._crew = Crew(nursery, limits, self._selector)
        self._inbox: queue.SimpleQueue[Sequence[Task] | None] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._tasks: dict[int, Task] = {}
        self._nodes: dict[int, NodeState] = {}
        self._numbers = itertools.count()
        self._next_watch = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return len(self._crew.busy) + len(self._crew.idle)

    @property
    def most_workers(self) -> int:
        """The most workers that there have been at once."""
        return self._crew.most_workers

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queue tasks that were sent together. Safe from any thread."""
        self._post(tasks)

    def close(self) -> None:
        """Stop what still runs, and end all processes."""
        self._post(None)
        self._thread.join()

    def _post(self, item: Sequence[Task] | None) -> None:
        self._inbox.put(item)
        with suppress(BlockingIOError):  # it is ringing already
            self._bell_push.send(b"!")

    def _run(self) -> None:
        try:
            while not self._closing:
                self._step()
            raise RunError("the run has ended")
        except BaseException as error:
            self._listener.aborted(error)
        finally:
            self._crew.disband()

    def _step(self) -> None:
        pause = max(0.0, self._next_watch - time.monotonic()) if self._crew.busy else None
        for key, _ in self._selector.select(pause):
            if key.data is None:
                self._read_inbox()
            else:
                self._hear(key.data)
        if time.monotonic() >= self._next_watch:
            self._watch()
        while not self._closing and self._start_one():
            pass

    def _read_inbox(self) -> None:
        self._bell.recv(4096)
        while not self._inbox.empty():
            if (tasks := self._inbox.get()) is None:
                self._closing = True
                return
            wave = next(self._numbers)
            for task in tasks:
                job = Job(next(self._numbers), task.call.client, task.call.message_type, wave)
                self._tasks[job.number] = task
                self._scheduler.add(job)

    def _start_one(self) -> bool:
        free = self._crew.free() if self._scheduler.has_waiting else None
        if not free or not (choice := self._scheduler.admit(free)):
            return False
        job, need = choice
        if not self._crew.busy and not free.holds(need):
            self._require_room()
        worker = self._crew.assign(
            spare_bytes=free.memory_bytes - need.memory_bytes, fresh=job.alone
        )
        worker.attempt = Attempt(job, need.cores, need.memory_bytes)
        if worker.is_ready:
            self._send(worker, worker.attempt)
        return True

    def _require_room(self) -> None:
        self._crew.count()
        if (room := self._crew.room_bytes) <= 0:
            budget = self._crew.limits.memory_bytes
            raise (RunError if self._crew.most_workers else InputError)(
                f"the memory budget is {format_bytes(budget)}, but the run needs "
                f"{format_bytes(budget - room)} without any client, for the app's imports and "
                "the replies that the server holds; raise --memory"
            )

    def _send(self, worker: Worker, attempt: Attempt) -> None:
        task = self._tasks[attempt.job.number]
        with suppress(ClosedError):  # its death is handled when the selector reports it
            worker.send(task.call, self._nodes.get(attempt.job.client))
        attempt.started = attempt.looked_at = time.monotonic()
        attempt.deadline = attempt.started + task.limit_seconds
        self._next_watch = min(self._next_watch, attempt.deadline)

    def _hear(self, worker: Worker) -> None:
        attempt = worker.attempt
        try:
            report: Report = worker.channel.receive()
        except ClosedError:
            self._mourn(worker)
            return
        assert attempt, "a worker speaks only when it has a call"
        if report.outcome is None:
            self._crew.hear(worker, report, None)
            worker.is_ready = True
            self._send(worker, attempt)
            return
        self._crew.hear(worker, report, attempt.job.message_type)
        self._crew.release(worker)
        profile = report.profile
        if profile and attempt.helper_bytes:
            profile = profile._replace(peak_ram_bytes=profile.peak_ram_bytes + attempt.helper_bytes)
        self._end(worker, attempt, self._with_room(report.outcome), profile)

    def _with_room(self, outcome: Answer | Fault) -> Answer | Fault:
        if isinstance(outcome, Fault) and outcome.cause == "memory":
            return outcome._replace(reason=f"{outcome.reason}; {self._what_there_is()}")
        return outcome

    def _mourn(self, worker: Worker) -> None:
        code = self._crew.dismiss(worker)
        if attempt := worker.attempt:
            job = attempt.job
            reason = (
                f"client {job.client} lost its worker, which {describe_exit(code)} "
                f"(try {job.deaths + 1} of {ATTEMPTS})"
            )
            self._end(worker, attempt, Fault("crashed", reason), self._outside(attempt), code)

    def _watch(self) -> None:
        """Enforce the timeouts and the budget, and see which calls only wait."""
        usage = self._crew.count()
        headroom = self._crew.limits.ceiling_bytes - usage.total_bytes
        while headroom < 0 and self._crew.idle:
            headroom += usage.of(self._crew.idle[0].pid)
            self._crew.dismiss(self._crew.idle[0])
        running = [(worker, worker.attempt) for worker in self._crew.busy if worker.attempt]
        if headroom < 0 and running:
            # The one that is furthest above what was planned for it.
            victim = max(running, key=lambda pair: usage.of(pair[0].pid) - pair[1].reserved_bytes)
            self._stop(*victim, self._too_big(*victim, usage.of(victim[0].pid)))
            return
        now = time.monotonic()
        pause = headroom / (_FILL_BYTES_PER_SECOND * self._crew.limits.cores)
        self._next_watch = now + min(max(pause, _SHORTEST_PAUSE_SECONDS), _LOOK_SECONDS / 2)
        for worker, attempt in running:
            if now >= attempt.deadline:
                limit = format_seconds(self._tasks[attempt.job.number].limit_seconds)
                reason = f"client {attempt.job.client} was stopped at its timeout of {limit}"
                self._stop(worker, attempt, Fault("timeout", reason))
            elif self._profiling and now - attempt.looked_at >= _LOOK_SECONDS:
                self._look_at(worker, attempt, now)

    def _look_at(self, worker: Worker, attempt: Attempt, now: float) -> None:
        activity = self._crew.census.activity(worker.pid)
        cpu_seconds = max(attempt.cpu_seconds, activity.cpu_seconds - worker.cpu_seconds)
        load = (cpu_seconds - attempt.cpu_seconds) / (now - attempt.looked_at)
        attempt.cores = self._estimates.cores_at(max(load, 1.0) if activity.runnable else load)
        attempt.cpu_seconds, attempt.looked_at = cpu_seconds, now
        self._estimates.glimpse(attempt.job.message_type, attempt.seen_bytes)

    def _too_big(self, worker: Worker, attempt: Attempt, held_bytes: int) -> Fault:
        client, held = attempt.job.client, format_bytes(held_bytes)
        if not attempt.job.alone:
            return Fault("memory", f"client {client} was stopped at {held} to keep the budget")
        unfilled = self._crew.census.unfilled_bytes(worker.pid)
        asked = f" and had asked for {format_bytes(held_bytes + unfilled)}" if unfilled else ""
        return Fault(
            "memory",
            f"client {client} does not fit in memory even alone: it had filled {held}{asked}; "
            f"{self._what_there_is()}",
        )

    def _what_there_is(self) -> str:
        return (
            f"the budget (--memory) is {format_bytes(self._crew.limits.memory_bytes)}, of which "
            f"{format_bytes(max(0, self._crew.room_bytes))} is left for clients"
        )

    def _stop(self, worker: Worker, attempt: Attempt, fault: Fault) -> None:
        profile = self._outside(attempt)
        self._crew.dismiss(worker)
        self._end(worker, attempt, fault, profile)

    def _outside(self, attempt: Attempt) -> Profile | None:
        has_begun = attempt.started < math.inf
        return attempt.outside_profile() if self._profiling and has_begun else None

    def _end(
        self,
        worker: Worker,
        attempt: Attempt,
        outcome: Answer | Fault,
        profile: Profile | None,
        exit_code: int | None = None,
    ) -> None:
        job, task = attempt.job, self._tasks[attempt.job.number]
        if profile:
            self._estimates.learn(job.client, job.message_type, profile)
        again = second_chance(job, outcome.cause, exit_code) if isinstance(outcome, Fault) else None
        if again:
            self._scheduler.retry(again)
        else:
            del self._tasks[job.number]
            self._scheduler.finish(job)
        if isinstance(outcome, Answer):
            if outcome.node:
                self._nodes[job.client] = outcome.node
            else:
                self._nodes.pop(job.client, None)
        self._listener.ended(
            Ending(task, outcome, bool(again), worker.number, attempt.started, profile)
        )
