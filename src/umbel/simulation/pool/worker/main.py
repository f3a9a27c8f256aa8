"""What runs inside a worker: it takes a call, runs and profiles it, and reports."""

import faulthandler
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from umbel.flower.app.client import ClientRunner
from umbel.flower.app.out_of_memory import out_of_memory
from umbel.flower.app.pickled_client import PickledClient
from umbel.flower.app.project import Project
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.flower.codec.spill import MIN_BYTES, SpillReceipt
from umbel.flower.patches.arrays import patch_array_conversions
from umbel.flower.patches.log_filter import patch_logging
from umbel.flower.patches.records import patch_record_methods
from umbel.profiling.gpu import VramHolding
from umbel.profiling.monitor import CallMonitor
from umbel.profiling.profile import Profile
from umbel.runtime.ipc import ChannelClosedError
from umbel.runtime.processes import flush_output, keep_from_children
from umbel.runtime.shutdown import drop_inherited_exit_handlers, shut_down
from umbel.runtime.spilling import spill_reply
from umbel.simulation.pool.worker.batch_rendezvous import BatchRendezvous
from umbel.simulation.pool.worker.channel import WorkerEnd
from umbel.simulation.pool.worker.line_counter import counting_lines
from umbel.simulation.pool.worker.summing import WorkerSum
from umbel.simulation.shared_files import log_opened_files
from umbel.units import MB

FREE_VRAM = "free VRAM"
"""Asks an idle worker to empty its VRAM cache. It answers with a `WorkerReport`."""

SEND_SUM = "send sum"
"""Asks an idle worker to move its sum to its spill file. It answers with the receipts."""

OUT_OF_MEMORY_STATUS = 204
"""The exit status of a worker that is refused memory outside the app's code, as for a reply."""

_LARGEST_SPOOLED_BYTES = 1 * MB


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    """What every worker of a run is told."""

    project: Project
    clients: int
    seed: int
    profiling: bool
    verbose: bool
    batching: bool = True
    preload: tuple[str, ...] = ()
    pickled: PickledClient | None = None
    """The ClientApp, if it is not the one that the project names."""


class WorkerCall(NamedTuple):
    """A call as it is sent to a worker, with its client's state."""

    call: Call
    state: ClientState | None
    same_blobs: bool
    """Whether the call's arrays are left out, since they are those of the call before."""
    spill_from_bytes: float
    """A reply of this size or more goes to the worker's spill file."""
    max_sum_bytes: int = 0
    """How much memory the worker's sum of the round's replies may take."""


class CallGroup(NamedTuple):
    """Calls whose training steps are taken together. They are answered by a list of reports."""

    requests: list[WorkerCall]


class WorkerReport(NamedTuple):
    """What a worker sends when it is ready, and after each call."""

    at: float
    resting_bytes: int
    cpu_seconds: float
    outcome: PackedReply | Fault | None = None
    profile: Profile | None = None
    receipt: SpillReceipt | OSError | None = None
    """Where the reply's arrays are, if they were to be spilled, or why that failed."""
    holding: VramHolding | None = None
    steps: int = 0
    """How many of the call's training steps could be taken together with other clients'."""
    sum_number: int | None = None
    """The fold for which it holds a sum of replies, if it holds one."""
    sum_bytes: int = 0
    """The part of `resting_bytes` that the sum takes."""


def serve(setup: WorkerSetup, channel: WorkerEnd, spill: int) -> None:
    """Run calls until the pool closes the channel. SIGINT ends the call that is running."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # Ray blocks it in its children
    keep_from_children(channel.fileno())
    faulthandler.enable(2)  # a segmentation fault then says where it was
    patch_logging(verbose=setup.verbose)
    patch_array_conversions()
    patch_record_methods()
    drop_inherited_exit_handlers()
    log_opened_files()
    try:
        with suppress(ChannelClosedError, KeyboardInterrupt):
            client = ClientRunner(setup.project, setup.clients, setup.seed, setup.pickled)
            monitor = CallMonitor(enabled=setup.profiling)
            worker = _Worker(
                client,
                monitor,
                BatchRendezvous(enabled=setup.batching),
                channel,
                spill,
                setup.project.directory,
            )
            worker.report_ready()
            while True:
                worker.run_batch()
    except Exception as error:
        if out_of_memory(error) == ("memory", True):
            os._exit(OUT_OF_MEMORY_STATUS)
        raise
    finally:
        shut_down()


class _Worker:
    def __init__(
        self,
        client: ClientRunner,
        monitor: CallMonitor,
        rendezvous: BatchRendezvous,
        channel: WorkerEnd,
        spill: int,
        app_directory: Path,
    ) -> None:
        self._app_directory = app_directory
        self._rendezvous = rendezvous
        self._spill = spill
        self._client = client
        self._monitor = monitor
        self._channel = channel
        self._blobs: tuple[bytes, ...] = ()
        self._sum = WorkerSum()

    def report_ready(self) -> None:
        self._channel.send(self._report(time.monotonic()))

    def run_batch(self) -> None:
        batch = self._channel.receive()
        if isinstance(batch, CallGroup):
            self._channel.send(self._run_group(batch.requests))
            self._monitor.release_memory()
            return
        if batch == FREE_VRAM:
            self._monitor.free_vram()
            self.report_ready()
            return
        if batch == SEND_SUM:
            with self._resizing_sum():
                self._channel.send(self._sum.spill(self._spill))
            return
        requests: deque[WorkerCall] = deque(batch)
        del batch
        goes_on = True
        while goes_on:
            goes_on = self._run_next(requests)
            self._monitor.release_memory()

    def _run_next(self, requests: deque[WorkerCall]) -> bool:
        """Run the next call of a batch, and say whether the batch goes on."""
        request = requests[0]._replace(state=None)  # so that the state is freed with the call
        answer = self._prepare(requests.popleft())
        self._monitor.start()
        outcome, steps = self._rendezvous.run_one(answer)
        del answer
        reply_bytes = self._own_bytes(outcome)
        resting_bytes = self._monitor.resting_bytes
        profile = self._monitor.stop(leaving_bytes=reply_bytes)
        self._clean_up([outcome])
        report = self._finish(request, outcome, profile, steps, time.monotonic())
        # The pool must learn at once of a worker that grows, and of a large reply.
        is_usual = report.resting_bytes <= resting_bytes and reply_bytes < _LARGEST_SPOOLED_BYTES
        if requests and is_usual and not has_broken_cuda(outcome) and self._channel.take_tickets(1):
            self._channel.spool.append(report)
            return True
        self._channel.send(report)
        return False

    def _run_group(self, requests: list[WorkerCall]) -> list[WorkerReport]:
        """Run calls together. Each is charged the share of the time that it has of the steps."""
        answers = [self._prepare(request) for request in requests]
        self._monitor.start(len(requests))
        at = time.monotonic()
        results = self._rendezvous.run(answers)
        seconds = time.monotonic() - at
        outcomes = [outcome for outcome, _ in results]
        whole = self._monitor.stop(leaving_bytes=sum(map(self._own_bytes, outcomes)))
        self._clean_up(outcomes)
        work, reports = sum(1 + steps for _, steps in results), []
        for request, (outcome, steps) in zip(requests, results, strict=True):
            share = (1 + steps) / work
            at += share * seconds
            profile = whole and whole.part(share, len(requests))
            reports.append(self._finish(request, outcome, profile, steps, at))
        return reports

    def _prepare(self, request: WorkerCall) -> Callable[[], PackedReply | Fault]:
        call, client_state, same_blobs, *_ = request
        if not same_blobs:
            self._blobs = call.content.blobs
        with self._resizing_sum():
            self._sum.begin(call)
        answer = partial(self._client.answer_repeatably, call.with_blobs(self._blobs), client_state)
        return counting_lines(answer, call, self._app_directory)

    def _clean_up(self, outcomes: list[PackedReply | Fault]) -> None:
        flush_output()
        if any(isinstance(outcome, Fault) and outcome.cause == "vram" for outcome in outcomes):
            self._monitor.free_vram()

    def _finish(
        self,
        request: WorkerCall,
        outcome: PackedReply | Fault,
        profile: Profile | None,
        steps: int,
        at: float,
    ) -> WorkerReport:
        """Add a reply to the sum, spill its arrays, and make the report.

        A reply that was added is always spilled: the server reads it only to take it out again.
        """
        receipt = None
        if isinstance(outcome, PackedReply):
            with self._resizing_sum():
                is_added = self._sum.add(request.call, outcome, request.max_sum_bytes)
            from_bytes = MIN_BYTES if is_added else request.spill_from_bytes
            outcome, receipt = spill_reply(outcome, self._spill, from_bytes)
        return self._report(at, outcome, profile, receipt, steps)

    @contextmanager
    def _resizing_sum(self) -> Iterator[None]:
        """The sum's memory is the worker's own, and must not be charged to a client."""
        before = self._sum.size_bytes
        yield
        self._monitor.resting_bytes += self._sum.size_bytes - before

    def _own_bytes(self, outcome: PackedReply | Fault) -> int:
        """The size of the arrays that go out with a reply, and are freed once it is sent."""
        sizes = {id(b): len(b) for b in outcome.blobs} if isinstance(outcome, PackedReply) else {}
        for blob in self._blobs:
            sizes.pop(id(blob), None)
        return sum(sizes.values())

    def _report(
        self,
        at: float,
        outcome: PackedReply | Fault | None = None,
        profile: Profile | None = None,
        receipt: SpillReceipt | OSError | None = None,
        steps: int = 0,
    ) -> WorkerReport:
        monitor = self._monitor
        return WorkerReport(
            at,
            monitor.resting_bytes,
            monitor.cpu_seconds,
            outcome,
            profile,
            receipt,
            monitor.holding,
            steps,
            self._sum.number,
            self._sum.size_bytes,
        )


def has_broken_cuda(outcome: PackedReply | Fault) -> bool:
    """Whether a worker must be replaced. After most CUDA errors, all later calls fail too."""
    return isinstance(outcome, Fault) and "CUDA error" in outcome.reason
