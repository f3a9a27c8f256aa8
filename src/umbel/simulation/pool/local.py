"""The pool of one machine: a thread that gives calls to workers as the scheduler decides."""

import itertools
import queue
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from umbel.errors import RunError
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.estimates import Estimates, UsageHistory
from umbel.profiling.groups import GroupSizes
from umbel.profiling.profile import Profile
from umbel.rounds.client_states import ClientStates
from umbel.runtime.ipc import ChannelClosedError
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.capacity import Capacity
from umbel.simulation.pool.diagnosis import FaultDiagnosis
from umbel.simulation.pool.gpu.server_vram import ServerNeed, ServerVram
from umbel.simulation.pool.interface import AttemptPlace, AttemptResult, MachineStatus, PoolListener
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.recovery import next_attempt
from umbel.simulation.pool.scheduler import QueuedCall, Scheduler
from umbel.simulation.pool.watchdog import CHECK_SECONDS, Watchdog
from umbel.simulation.pool.worker.handle import Allocation, Attempt, WorkerHandle
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerReport, has_broken_cuda
from umbel.simulation.pool.worker.manager import WorkerManager

_Result = TypeVar("_Result")
_TIMEOUT_GRACE_SECONDS = 0.25  # for the client's `finally` blocks
_STUCK_SECONDS = 0.5


class LocalPool:
    """Runs calls on as many workers as fit, and keeps each client's state between its calls.

    With `has_server`, the ServerApp runs in this very process, and may want a GPU too.
    """

    def __init__(
        self,
        launcher: WorkerLauncher,
        limits: Limits,
        replies: ReplyStore,
        estimates: Estimates,
        client_states: ClientStates,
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
        self._manager = WorkerManager(launcher, limits, replies, self._selector, listener.noticed)
        self._server = (
            ServerVram(self._manager.cards) if has_server and self._manager.cards else None
        )
        self._last_result: AttemptResult | None = None
        self._watchdog = Watchdog(self._manager, estimates, profiling=profiling)
        self._diagnosis = FaultDiagnosis(self._manager)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        self._calls: dict[int, Call] = {}
        self._client_states = client_states
        self._groups = GroupSizes(estimates.group_sizes)
        self._numbers = itertools.count()
        self._moved_at = time.monotonic()
        self._closing = False
        self._failure: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._manager.size

    @property
    def peak_workers(self) -> int:
        """The most workers that there have been at once."""
        return self._manager.peak_workers

    def wait_for_machines(self) -> list[Limits]:
        """The limits on this one machine."""
        return [replace(self._manager.limits, gpus=len(self._manager.gpus))]

    def submit(self, calls: Sequence[Call], histories: Sequence[UsageHistory | None] = ()) -> None:
        """Queue calls that were sent together. Safe from any thread.

        `histories` has, for each call, what other machines have measured of its client.
        """
        self._post(partial(self._accept, calls, histories))

    def status(self) -> MachineStatus:
        """Say what more the machine could take, and give back calls that have waited too long."""
        return self._ask(self._status)

    def make_room_for(self, server: ServerNeed) -> None:
        """Free the VRAM that a ServerApp in another process of this machine may use next."""
        self._ask(partial(self._manager.make_room_for, server))

    def take_sum(self, number: int) -> PartialSum:
        """Wait for what the workers have added up for a fold, whose calls have all ended."""
        return self._ask(partial(self._manager.take_sum, number))

    def close(self) -> None:
        """Stop what still runs, and end all processes."""
        self._post(partial(setattr, self, "_closing", True))
        self._thread.join()

    def _post(self, action: Callable[[], None]) -> None:
        """Have the pool's thread run a function. Safe from any thread."""
        self._inbox.put(action)
        with suppress(BlockingIOError):  # a wake-up is pending already
            self._wakeup_writer.send(b"!")

    def _ask(self, question: Callable[[], _Result]) -> _Result:
        """Wait for the pool's thread to run a function, or raise the error that has stopped it."""
        answer: Future[_Result] = Future()
        self._post(lambda: answer.set_result(question()))
        wait([answer, self._failure], return_when=FIRST_COMPLETED)
        return (self._failure if self._failure.done() else answer).result()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._step()
            raise RunError("the run has ended")
        except BaseException as error:
            self._failure.set_exception(error)
            self._listener.aborted(error)
        finally:
            self._manager.close()

    def _step(self) -> None:
        for key, _ in self._selector.select(max(0.0, self._watchdog.due - time.monotonic())):
            if key.data is None:
                self._wakeup.recv(4096)
            elif key.data in self._manager.busy or key.data in self._manager.idle:
                self._receive(key.data)
        while not self._closing and not self._inbox.empty():
            self._inbox.get()()
        if time.monotonic() >= self._watchdog.due:
            self._check_workers()
        if self._server and (result := self._last_result):
            self._last_result = None
            self._server.note_answered()
            self._manager.make_room_for(self._server.need())
            self._listener.ended(result)
        self._start_batches()

    def _accept(self, calls: Sequence[Call], histories: Sequence[UsageHistory | None]) -> None:
        if not self._calls:
            self._manager.replies.begin_round()
        if not self._scheduler.has_waiting:
            self._moved_at = time.monotonic()
        if self._server:
            self._server.note_sent(call.message_type for call in calls)
            self._manager.reserve_for(self._server.need())
        wave = next(self._numbers)
        for call, history in itertools.zip_longest(calls, histories):
            if history:
                self._estimates.adopt(call.client, call.message_type, history)
            queued = QueuedCall(
                next(self._numbers), call.client, call.message_type, wave, call.limit_seconds
            )
            self._calls[queued.number] = call
            self._scheduler.add(queued)

    def _status(self) -> MachineStatus:
        self._start_batches()
        is_stuck = time.monotonic() - self._moved_at > _STUCK_SECONDS
        returned = (
            [self._calls.pop(j.number) for j in self._scheduler.withdraw()] if is_stuck else []
        )
        manager, offer = self._manager, self._manager.offer()
        free = offer.free
        if self._scheduler.has_waiting or len(manager.busy) >= manager.limits.workers or returned:
            free = Capacity(0, 0)
        slots = manager.limits.workers - len(manager.busy)
        return MachineStatus(
            free, offer.whole, slots, manager.size, returned, dict(self._estimates.group_sizes)
        )

    def _start_batches(self) -> None:
        manager = self._manager
        while self._scheduler.has_waiting and len(manager.busy) < manager.limits.workers:
            if self._closing or not (batch := self._scheduler.admit(offer := manager.offer())):
                return
            (first, *rest), need, is_group = batch
            if need.memory_bytes > offer.free.memory_bytes:
                manager.require_room()
            allocation, gpu = Allocation(need.memory_bytes), offer.free.gpu_for(need)
            if gpu:
                load = self._estimates.gpu_load(first.client, first.message_type, gpu.kind)
                allocation = Allocation(need.memory_bytes, need.vram_bytes, load)
            attempt = Attempt(first, need.cores, allocation)
            spare_bytes = offer.free.memory_bytes - need.memory_bytes
            worker = manager.assign(attempt, gpu.index if gpu else None, spare_bytes=spare_bytes)
            worker.following, worker.is_group = deque(rest), is_group
            self._moved_at = time.monotonic()
            if worker.is_ready:
                self._send(worker, attempt)

    def _send(self, worker: WorkerHandle, attempt: Attempt) -> None:
        sizes = self._manager.replies.spill_from_bytes, self._manager.max_sum_bytes
        self._requeue(worker.send(attempt.call, self._load, *sizes))
        worker.sent_at = time.monotonic()
        attempt.begin(worker.sent_at)
        self._watchdog.due = min(self._watchdog.due, attempt.deadline)

    def _load(self, queued: QueuedCall) -> tuple[Call, ClientState | None]:
        return self._calls[queued.number], self._client_states.get(queued.client)

    def _receive(self, worker: WorkerHandle) -> None:
        """Handle what a worker has sent, or its death."""
        received: WorkerReport | list[WorkerReport] | None = None
        with suppress(ChannelClosedError):
            received = worker.channel.receive()
        self._read_spool(worker)
        if received is None:
            self._stop(worker, None)
        elif isinstance(received, list):
            self._handle_group_reports(worker, received)
            self._manager.release(worker)
        elif worker.is_ready:
            self._handle_report(worker, received)
            self._requeue(worker.take_back())
            self._manager.release(worker)
        elif worker.attempt:
            worker.is_ready = True
            self._manager.update_from(worker, received, None)
            self._send(worker, worker.attempt)

    def _read_spool(self, worker: WorkerHandle) -> None:
        """Read the results that a worker has written to its spool but not yet announced."""
        if worker.following and worker.is_ready and not worker.is_group:
            for report in worker.channel.spool.read_new():
                done = self._handle_report(worker, report)
                worker.attempt = Attempt(worker.following.popleft(), done.cores, done.allocation)
                worker.attempt.begin(report.at)

    def _handle_group_reports(self, worker: WorkerHandle, reports: list[WorkerReport]) -> None:
        attempt = worker.attempt
        assert attempt is not None
        members, message_type = [attempt.call, *worker.following], attempt.call.message_type
        worker.following.clear()
        steps = sum(report.steps for report in reports)
        if worker.has_served(message_type):  # its first call loads data
            self._groups.learn(message_type, len(members), steps, reports[-1].at - attempt.started)
        attempt.helper_bytes //= len(members)
        for queued, report in zip(members, reports, strict=True):
            attempt.call = (
                replace(queued, ungrouped=True) if isinstance(report.outcome, Fault) else queued
            )
            self._handle_report(worker, report, len(members))

    def _handle_report(self, worker: WorkerHandle, report: WorkerReport, group: int = 1) -> Attempt:
        attempt, outcome, profile = worker.attempt, report.outcome, report.profile
        assert attempt is not None
        assert outcome is not None
        self._manager.update_from(worker, report, attempt.call)
        if report.steps:
            self._groups.allow(attempt.call.message_type)
        if profile:
            attempt.started = report.at - profile.wall_seconds  # the worker's clock is finer
            profile = attempt.completed(profile, guesses_vram=self._manager.has_run_out_of_vram)
        if isinstance(outcome, PackedReply):
            outcome = self._manager.replies.take_in(outcome, report.receipt, worker.spill)
        elif self._chose_own_gpu(worker, outcome):
            self._scheduler.retry(attempt.call)
            return attempt
        else:
            worker.must_be_replaced |= has_broken_cuda(outcome)
            self._manager.has_run_out_of_vram |= outcome.cause == "vram"
            outcome = self._diagnosis.of_exception(worker, attempt, outcome)
        self._end(worker, attempt, outcome, profile, group=group)
        return attempt

    def _chose_own_gpu(self, worker: WorkerHandle, fault: Fault) -> bool:
        """Whether a call failed only because the app names a GPU that its worker cannot see."""
        if "invalid device ordinal" not in fault.reason:
            return False
        if len(self._manager.gpus) > 1:
            self._manager.unbind()
            self._listener.noticed(
                "the app names GPUs by number, so its clients see them all, and are not packed "
                'by VRAM; use plain "cuda" to have them packed'
            )
        return worker.must_be_replaced

    def _check_workers(self) -> None:
        if self._server and not self._calls:
            self._server.sample()
        for worker in self._manager.busy:
            self._read_spool(worker)
            if worker.is_ready and time.monotonic() - worker.sent_at > CHECK_SECONDS:
                self._requeue(worker.take_back())  # the batch is slower than it was planned
        for worker, fault in self._watchdog.check():
            self._stop(worker, fault)

    def _stop(self, worker: WorkerHandle, fault: Fault | None) -> None:
        """Kill a worker for this fault or, without one, clean up after a worker that has died."""
        attempt = worker.attempt
        is_timeout = fault and fault.cause == "timeout"
        code = self._manager.stop(worker, _TIMEOUT_GRACE_SECONDS if is_timeout else 0)
        if attempt and worker.is_group:  # nobody can tell whose fault it was
            members = [attempt.call, *worker.following]
            if fault and fault.cause == "memory":
                self._groups.failed(attempt.call.message_type, len(members))
            self._requeue([replace(queued, ungrouped=True) for queued in members])
            return
        self._requeue(worker.following)
        if attempt:
            fault = fault or self._diagnosis.of_death(worker, attempt, code)
            profile = attempt.outside_profile() if self._profiling else None
            self._end(worker, attempt, fault, profile, code)

    def _requeue(self, members: Sequence[QueuedCall]) -> None:
        for queued in members:
            self._scheduler.retry(queued)

    def _end(
        self,
        worker: WorkerHandle,
        attempt: Attempt,
        outcome: PackedReply | Fault,
        profile: Profile | None,
        exit_code: int | None = None,
        group: int = 1,
    ) -> None:
        """Learn from an attempt, queue the next if there is one, and tell the listener."""
        queued, call = attempt.call, self._calls[attempt.call.number]
        kind = "" if worker.gpu is None else self._manager.gpus[worker.gpu].card.kind
        if profile:
            has_failed = isinstance(outcome, Fault)
            self._estimates.learn(
                queued.client, queued.message_type, profile, kind, has_failed=has_failed
            )
        again = None
        if isinstance(outcome, Fault):
            had_bytes = max(
                attempt.allocation.vram_bytes // group, profile.own_vram_bytes if profile else 0
            )
            cause = outcome.cause
            if cause == "raised" and has_broken_cuda(outcome):
                cause = "crashed"  # CUDA reports late, so the error may be an earlier client's
            again = next_attempt(queued, cause, exit_code, had_bytes)
            if again and not worker.is_ready:
                again = replace(again, alone=True)  # the others may hold what its import needs
        else:
            self._client_states.put(queued.client, outcome.state)
        if again:
            self._scheduler.retry(again)
        else:
            del self._calls[queued.number]
            self._scheduler.finish(queued)
        place = AttemptPlace(worker.number, worker.gpu, kind, group)
        result = AttemptResult(call, outcome, bool(again), place, attempt.started, profile)
        if self._server and not self._calls:
            self._last_result = result  # this wakes the server, so first free VRAM for it
        else:
            self._listener.ended(result)
