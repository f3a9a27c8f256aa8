"""The thread that runs calls on workers: the shell around the scheduler and the recovery rules."""

import itertools
import queue
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from umbel.errors import RunError
from umbel.flower.client import Answer, Call, Fault, NodeState
from umbel.flower.codec import Packed
from umbel.flower.spill import Receipt
from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.workers.channel import ClosedError
from umbel.workers.crew import Crew, Limits
from umbel.workers.nursery import Nursery
from umbel.workers.processes import describe_exit
from umbel.workers.recovery import ATTEMPTS, second_chance
from umbel.workers.scheduler import Job, Scheduler
from umbel.workers.service import Report
from umbel.workers.states import NodeStates
from umbel.workers.watchdog import LOOK_SECONDS, Watchdog
from umbel.workers.worker import Attempt, Worker

_TIMEOUT_GRACE_SECONDS = 0.25  # for the client's `finally` blocks


class Task(NamedTuple):
    """A call, and how long it may run. Time in the queue does not count."""

    call: Call
    limit_seconds: float


class Ending(NamedTuple):
    """How one try at a call ended."""

    call: Call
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
        """The pool has stopped, and no more calls will end."""


class Pool:
    """Runs calls on as many workers as fit, and keeps each client's state between its calls."""

    def __init__(
        self,
        nursery: Nursery,
        limits: Limits,
        estimates: Estimates,
        nodes: NodeStates,
        listener: Listener,
        *,
        profiling: bool,
    ) -> None:
        self._estimates = estimates
        self._listener = listener
        self._profiling = profiling
        self._scheduler = Scheduler(estimates, limits.cores)
        self._selector = selectors.DefaultSelector()
        self._crew = Crew(nursery, limits, self._selector)
        self._watchdog = Watchdog(self._crew, estimates, profiling=profiling)
        self._inbox: queue.SimpleQueue[Sequence[Task] | None] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._calls: dict[int, Call] = {}
        self._nodes = nodes
        self._numbers = itertools.count()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._crew.size

    @property
    def most_workers(self) -> int:
        """The most workers that there have been at once."""
        return self._crew.most_workers

    @property
    def is_full_of_replies(self) -> bool:
        """Whether the server holds as many replies in memory as it should."""
        return self._crew.is_full_of_replies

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
        for key, _ in self._selector.select(max(0.0, self._watchdog.due - time.monotonic())):
            if key.data is None:
                self._read_inbox()
            else:
                self._hear(key.data)
        if time.monotonic() >= self._watchdog.due:
            self._patrol()
        while not self._closing and self._start_batch():
            pass

    def _read_inbox(self) -> None:
        self._bell.recv(4096)
        while not self._inbox.empty():
            if (tasks := self._inbox.get()) is None:
                self._closing = True
                return
            if not self._calls:
                self._crew.reply_bytes = 0
            wave = next(self._numbers)
            for call, limit_seconds in tasks:
                job = Job(next(self._numbers), call.client, call.message_type, wave, limit_seconds)
                self._calls[job.number] = call
                self._scheduler.add(job)

    def _start_batch(self) -> bool:
        free = self._crew.free() if self._scheduler.has_waiting else None
        if not free or not (batch := self._scheduler.admit(free, self._crew.room_bytes)):
            return False
        (first, *rest), need = batch
        if not free.holds(need):
            self._crew.require_room()
        spare_bytes = free.memory_bytes - need.memory_bytes
        worker = self._crew.assign(spare_bytes=spare_bytes, fresh=first.alone)
        worker.attempt = Attempt(first, need.cores, need.memory_bytes)
        worker.following.extend(rest)
        if worker.is_ready:
            self._send(worker, worker.attempt)
        return True

    def _send(self, worker: Worker, attempt: Attempt) -> None:
        self._requeue(worker.send(attempt.job, self._load, self._crew.spill_from_bytes))
        worker.sent_at = time.monotonic()
        attempt.begin(worker.sent_at)
        self._watchdog.due = min(self._watchdog.due, attempt.deadline)

    def _load(self, job: Job) -> tuple[Call, NodeState | None]:
        return self._calls[job.number], self._nodes.get(job.client)

    def _hear(self, worker: Worker) -> None:
        report: Report | None = None
        with suppress(ClosedError):
            report = worker.channel.receive()
        self._collect(worker)
        if report is None:
            self._stop(worker, None)
        elif worker.is_ready:
            self._conclude(worker, report)
            self._requeue(worker.take_back())
            self._crew.release(worker)
        elif worker.attempt:
            worker.is_ready = True
            self._crew.hear(worker, report, None)
            self._send(worker, worker.attempt)

    def _collect(self, worker: Worker) -> None:
        """Take in the calls of a batch that have ended without a word."""
        if worker.following and worker.is_ready:
            for report in worker.channel.spooled():
                done = self._conclude(worker, report)
                worker.attempt = Attempt(
                    worker.following.popleft(), done.cores, done.reserved_bytes
                )
                worker.attempt.begin(report.at)

    def _conclude(self, worker: Worker, report: Report) -> Attempt:
        attempt, outcome, profile = worker.attempt, report.outcome, report.profile
        assert attempt is not None
        assert outcome is not None
        self._crew.hear(worker, report, attempt.job)
        if profile:
            attempt.started = report.at - profile.wall_seconds  # by its own clock, which is finer
        if profile and attempt.helper_bytes:
            profile = profile._replace(peak_ram_bytes=profile.peak_ram_bytes + attempt.helper_bytes)
        if isinstance(outcome, Answer):
            outcome = self._take_in(worker, outcome, report.receipt)
        elif outcome.cause == "memory":
            outcome = outcome._replace(reason=f"{outcome.reason}; {self._crew.describe_room()}")
        self._end(worker, attempt, outcome, profile)
        return attempt

    def _take_in(self, worker: Worker, answer: Answer, receipt: Receipt | OSError | None) -> Answer:
        if isinstance(receipt, OSError):
            directory = self._crew.limits.spill_directory
            raise RunError(f"cannot keep a round's replies in {directory}: {receipt.strerror}")
        if isinstance(answer.body, Packed):
            self._crew.reply_bytes += answer.body.size
        return answer._replace(spilled=worker.spill.redeem(receipt)) if receipt else answer

    def _patrol(self) -> None:
        for worker in self._crew.busy:
            self._collect(worker)
            if worker.is_ready and time.monotonic() - worker.sent_at > LOOK_SECONDS:
                self._requeue(worker.take_back())  # the batch is slower than it was planned
        for worker, fault in self._watchdog.patrol():
            self._stop(worker, fault)

    def _stop(self, worker: Worker, fault: Fault | None) -> None:
        """End a worker for this fault, or with none, bury one that has died."""
        attempt = worker.attempt
        is_timeout = fault and fault.cause == "timeout"
        code = self._crew.dismiss(worker, _TIMEOUT_GRACE_SECONDS if is_timeout else 0)
        self._requeue(worker.following)
        if attempt:
            fault = fault or Fault(
                "crashed",
                f"client {attempt.job.client} lost its worker, which {describe_exit(code)} "
                f"(try {attempt.job.deaths + 1} of {ATTEMPTS})",
            )
            profile = attempt.outside_profile() if self._profiling else None
            self._end(worker, attempt, fault, profile, code)

    def _requeue(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._scheduler.retry(job)

    def _end(
        self,
        worker: Worker,
        attempt: Attempt,
        outcome: Answer | Fault,
        profile: Profile | None,
        exit_code: int | None = None,
    ) -> None:
        job, call = attempt.job, self._calls[attempt.job.number]
        if profile:
            self._estimates.learn(job.client, job.message_type, profile)
        again = None
        if isinstance(outcome, Fault):
            again = second_chance(job, outcome.cause, exit_code)
        else:
            self._nodes.put(job.client, outcome.node)
        if again:
            self._scheduler.retry(again)
        else:
            del self._calls[job.number]
            self._scheduler.finish(job)
        self._listener.ended(
            Ending(call, outcome, bool(again), worker.number, attempt.started, profile)
        )
