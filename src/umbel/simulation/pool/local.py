"""The thread that runs calls on workers: the shell around the scheduler and the recovery rules."""

import itertools
import queue
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from umbel.errors import RunError
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.profiling.estimates import Estimates, UsageHistory
from umbel.profiling.groups import GroupSizes
from umbel.profiling.profile import Profile
from umbel.rounds.client_states import ClientStates
from umbel.runtime.ipc import ChannelClosedError
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.capacity import Capacity
from umbel.simulation.pool.diagnosis import FaultExplainer
from umbel.simulation.pool.gpu.server_vram import ServerNeed, ServerVram
from umbel.simulation.pool.interface import AttemptResult, Place, PoolListener, Vacancy
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.recovery import second_chance
from umbel.simulation.pool.scheduler import QueuedCall, Scheduler
from umbel.simulation.pool.watchdog import LOOK_SECONDS, Watchdog
from umbel.simulation.pool.worker.handle import Attempt, Grant, WorkerHandle
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerReport, is_spoilt
from umbel.simulation.pool.worker.manager import WorkerManager

_TIMEOUT_GRACE_SECONDS = 0.25  # for the client's `finally` blocks
_STUCK_SECONDS = 0.5


class LocalPool:
    """Runs calls on as many workers as fit, and keeps each client's state between its calls.

    With `has_server`, the ServerApp runs in this very process, and may want a GPU too.
    """

    def __init__(
        self,
        nursery: WorkerLauncher,
        limits: Limits,
        replies: ReplyStore,
        estimates: Estimates,
        nodes: ClientStates,
        listener: PoolListener,
        *,
        profiling: bool,
        has_server: bool = False,
    ) -> None:
        self._estimates = estimates
        self._listener = listener
        self._profiling = profiling
        self._scheduler = Scheduler(estimates, limits.cores)
        self._selector = selectors.DefaultSelector()
        self._crew = WorkerManager(nursery, limits, replies, self._selector, listener.noticed)
        self._server = ServerVram(self._crew.cards) if has_server and self._crew.cards else None
        self._last_ending: AttemptResult | None = None
        self._watchdog = Watchdog(self._crew, estimates, profiling=profiling)
        self._explainer = FaultExplainer(self._crew)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._calls: dict[int, Call] = {}
        self._nodes = nodes
        self._groups = GroupSizes(estimates.group_sizes)
        self._numbers = itertools.count()
        self._moved_at = time.monotonic()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._crew.size

    @property
    def peak_workers(self) -> int:
        """The most workers that there have been at once."""
        return self._crew.peak_workers

    def muster(self) -> list[Limits]:
        """What the one machine gives."""
        return [replace(self._crew.limits, gpus=len(self._crew.gpus))]

    def submit(self, calls: Sequence[Call], histories: Sequence[UsageHistory | None] = ()) -> None:
        """Queue calls that were sent together. Safe from any thread.

        `histories` has, for each call, what other machines have measured of its client.
        """
        self._post(partial(self._accept, calls, histories))

    def vacancy(self) -> Future[Vacancy]:
        """Say what more the machine could take, and hand back calls that wait in vain."""
        future: Future[Vacancy] = Future()
        self._post(lambda: future.set_result(self._vacancy()))
        return future

    def make_room_for(self, server: ServerNeed) -> Future[None]:
        """Free the VRAM that a ServerApp in another process of this machine may use next."""
        future: Future[None] = Future()
        self._post(partial(self._crew.make_room_for, server))
        self._post(partial(future.set_result, None))
        return future

    def close(self) -> None:
        """Stop what still runs, and end all processes."""
        self._post(partial(setattr, self, "_closing", True))
        self._thread.join()

    def _post(self, errand: Callable[[], None]) -> None:
        self._inbox.put(errand)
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
                self._bell.recv(4096)
            elif key.data in self._crew.busy or key.data in self._crew.idle:
                self._hear(key.data)
        while not self._closing and not self._inbox.empty():
            self._inbox.get()()
        if time.monotonic() >= self._watchdog.due:
            self._patrol()
        if self._server and (ending := self._last_ending):
            self._last_ending = None
            self._server.note_answered()
            self._crew.make_room_for(self._server.need())
            self._listener.ended(ending)
        self._start_batches()

    def _accept(self, calls: Sequence[Call], histories: Sequence[UsageHistory | None]) -> None:
        if not self._calls:
            self._crew.replies.begin_round()
        if not self._scheduler.has_waiting:
            self._moved_at = time.monotonic()
        if self._server:
            self._server.note_sent(call.message_type for call in calls)
            self._crew.reserve_for(self._server.need())
        wave = next(self._numbers)
        for call, history in itertools.zip_longest(calls, histories):
            if history:
                self._estimates.adopt(call.client, call.message_type, history)
            job = QueuedCall(
                next(self._numbers), call.client, call.message_type, wave, call.limit_seconds
            )
            self._calls[job.number] = call
            self._scheduler.add(job)

    def _vacancy(self) -> Vacancy:
        self._start_batches()
        is_stuck = time.monotonic() - self._moved_at > _STUCK_SECONDS
        returned = (
            [self._calls.pop(j.number) for j in self._scheduler.withdraw()] if is_stuck else []
        )
        crew, offer = self._crew, self._crew.offer()
        free = offer.free
        if self._scheduler.has_waiting or len(crew.busy) >= crew.limits.workers or returned:
            free = Capacity(0, 0)
        places = crew.limits.workers - len(crew.busy)
        return Vacancy(
            free, offer.whole, places, crew.size, returned, dict(self._estimates.group_sizes)
        )

    def _start_batches(self) -> None:
        crew = self._crew
        while self._scheduler.has_waiting and len(crew.busy) < crew.limits.workers:
            if self._closing or not (batch := self._scheduler.admit(offer := crew.offer())):
                return
            (first, *rest), need, is_group = batch
            if need.memory_bytes > offer.free.memory_bytes:
                crew.require_room()
            grant, gpu = Grant(need.memory_bytes), offer.free.gpu_for(need)
            if gpu:
                load = self._estimates.gpu_load(first.client, first.message_type, gpu.kind)
                grant = Grant(need.memory_bytes, need.vram_bytes, load)
            attempt = Attempt(first, need.cores, grant)
            spare_bytes = offer.free.memory_bytes - need.memory_bytes
            worker = crew.assign(attempt, gpu.index if gpu else None, spare_bytes=spare_bytes)
            worker.following, worker.is_group = deque(rest), is_group
            self._moved_at = time.monotonic()
            if worker.is_ready:
                self._send(worker, attempt)

    def _send(self, worker: WorkerHandle, attempt: Attempt) -> None:
        self._requeue(worker.send(attempt.job, self._load, self._crew.replies.spill_from_bytes))
        worker.sent_at = time.monotonic()
        attempt.begin(worker.sent_at)
        self._watchdog.due = min(self._watchdog.due, attempt.deadline)

    def _load(self, job: QueuedCall) -> tuple[Call, ClientState | None]:
        return self._calls[job.number], self._nodes.get(job.client)

    def _hear(self, worker: WorkerHandle) -> None:
        news: WorkerReport | list[WorkerReport] | None = None
        with suppress(ChannelClosedError):
            news = worker.channel.receive()
        self._collect(worker)
        if news is None:
            self._stop(worker, None)
        elif isinstance(news, list):
            self._conclude_group(worker, news)
            self._crew.release(worker)
        elif worker.is_ready:
            self._conclude(worker, news)
            self._requeue(worker.take_back())
            self._crew.release(worker)
        elif worker.attempt:
            worker.is_ready = True
            self._crew.hear(worker, news, None)
            self._send(worker, worker.attempt)

    def _collect(self, worker: WorkerHandle) -> None:
        """Take in the calls of a batch that have ended without a word."""
        if worker.following and worker.is_ready and not worker.is_group:
            for report in worker.channel.spool.read_new():
                done = self._conclude(worker, report)
                worker.attempt = Attempt(worker.following.popleft(), done.cores, done.grant)
                worker.attempt.begin(report.at)

    def _conclude_group(self, worker: WorkerHandle, reports: list[WorkerReport]) -> None:
        attempt = worker.attempt
        assert attempt is not None
        jobs, message_type = [attempt.job, *worker.following], attempt.job.message_type
        worker.following.clear()
        steps = sum(report.steps for report in reports)
        if worker.has_served(message_type):  # its first call loads data
            self._groups.learn(message_type, len(jobs), steps, reports[-1].at - attempt.started)
        attempt.helper_bytes //= len(jobs)
        for job, report in zip(jobs, reports, strict=True):
            attempt.job = replace(job, solo=True) if isinstance(report.outcome, Fault) else job
            self._conclude(worker, report, len(jobs))

    def _conclude(self, worker: WorkerHandle, report: WorkerReport, group: int = 1) -> Attempt:
        attempt, outcome, profile = worker.attempt, report.outcome, report.profile
        assert attempt is not None
        assert outcome is not None
        self._crew.hear(worker, report, attempt.job)
        if report.steps:
            self._groups.allow(attempt.job.message_type)
        if profile:
            attempt.started = report.at - profile.wall_seconds  # by its own clock, which is finer
            profile = attempt.completed(profile, guesses_vram=self._crew.has_run_out_of_vram)
        if isinstance(outcome, PackedReply):
            outcome = self._crew.replies.take_in(outcome, report.receipt, worker.spill)
        elif self._chose_own_gpu(worker, outcome):
            self._scheduler.retry(attempt.job)
            return attempt
        else:
            worker.is_spent |= is_spoilt(outcome)
            self._crew.has_run_out_of_vram |= outcome.cause == "vram"
            outcome = self._explainer.of_exception(worker, attempt, outcome)
        self._end(worker, attempt, outcome, profile, group=group)
        return attempt

    def _chose_own_gpu(self, worker: WorkerHandle, fault: Fault) -> bool:
        if "invalid device ordinal" not in fault.reason:
            return False
        if len(self._crew.gpus) > 1:
            self._crew.unbind()
            self._listener.noticed(
                "the app names GPUs by number, so its clients see them all, and are not packed "
                'by VRAM; use plain "cuda" to have them packed'
            )
        return worker.is_spent

    def _patrol(self) -> None:
        if self._server and not self._calls:
            self._server.sample()
        for worker in self._crew.busy:
            self._collect(worker)
            if worker.is_ready and time.monotonic() - worker.sent_at > LOOK_SECONDS:
                self._requeue(worker.take_back())  # the batch is slower than it was planned
        for worker, fault in self._watchdog.patrol():
            self._stop(worker, fault)

    def _stop(self, worker: WorkerHandle, fault: Fault | None) -> None:
        """End a worker for this fault, or with none, bury one that has died."""
        attempt = worker.attempt
        is_timeout = fault and fault.cause == "timeout"
        code = self._crew.dismiss(worker, _TIMEOUT_GRACE_SECONDS if is_timeout else 0)
        if attempt and worker.is_group:  # nobody can tell whose fault it was
            jobs = [attempt.job, *worker.following]
            if fault and fault.cause == "memory":
                self._groups.failed(attempt.job.message_type, len(jobs))
            self._requeue([replace(job, solo=True) for job in jobs])
            return
        self._requeue(worker.following)
        if attempt:
            fault = fault or self._explainer.of_death(worker, attempt, code)
            profile = attempt.outside_profile() if self._profiling else None
            self._end(worker, attempt, fault, profile, code)

    def _requeue(self, jobs: Sequence[QueuedCall]) -> None:
        for job in jobs:
            self._scheduler.retry(job)

    def _end(
        self,
        worker: WorkerHandle,
        attempt: Attempt,
        outcome: PackedReply | Fault,
        profile: Profile | None,
        exit_code: int | None = None,
        group: int = 1,
    ) -> None:
        job, call = attempt.job, self._calls[attempt.job.number]
        kind = "" if worker.gpu is None else self._crew.gpus[worker.gpu].card.kind
        if profile:
            has_failed = isinstance(outcome, Fault)
            self._estimates.learn(
                job.client, job.message_type, profile, kind, has_failed=has_failed
            )
        again = None
        if isinstance(outcome, Fault):
            had_bytes = max(
                attempt.grant.vram_bytes // group, profile.own_vram_bytes if profile else 0
            )
            cause = outcome.cause
            if cause == "raised" and is_spoilt(outcome):
                cause = "crashed"  # CUDA reports late, so the error may be an earlier client's
            again = second_chance(job, cause, exit_code, had_bytes)
            if again and not worker.is_ready:
                again = replace(again, alone=True)  # the others may hold what its import needs
        else:
            self._nodes.put(job.client, outcome.node)
        if again:
            self._scheduler.retry(again)
        else:
            del self._calls[job.number]
            self._scheduler.finish(job)
        place = Place(worker.number, worker.gpu, kind, group)
        ending = AttemptResult(call, outcome, bool(again), place, attempt.started, profile)
        if self._server and not self._calls:
            self._last_ending = ending  # it wakes the server, so the workers must make room first
        else:
            self._listener.ended(ending)
