"""What runs inside a worker: take a call, run and profile it, report."""

import faulthandler
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from umbel.flower.arrays import install_fast_arrays
from umbel.flower.client import Answer, Call, Client, Fault, NodeState
from umbel.flower.codec import Packed
from umbel.flower.loading import configure_logging
from umbel.flower.project import Project
from umbel.flower.spill import Receipt, append
from umbel.profiling.monitor import Monitor
from umbel.profiling.profile import Profile
from umbel.units import MB
from umbel.workers.channel import ClosedError, WorkerEnd
from umbel.workers.leaving import disown_inheritance, put_away
from umbel.workers.processes import flush_output, keep_from_children

_LARGEST_SPOOLED_BYTES = 1 * MB


@dataclass(frozen=True, slots=True)
class Setup:
    """What every worker of a run is told."""

    project: Project
    clients: int
    seed: int
    profiling: bool
    verbose: bool
    preload: tuple[str, ...] = ()


class Order(NamedTuple):
    """A call for a worker. With `same_blobs`, its arrays are left out: they are the last call's."""

    call: Call
    node: NodeState | None
    same_blobs: bool
    spill_from_bytes: float
    """A reply of this size or more goes to the worker's spill file."""


class Report(NamedTuple):
    """A worker's word when it is ready, and after each call."""

    at: float
    resting_bytes: int
    cpu_seconds: float
    outcome: Answer | Fault | None = None
    profile: Profile | None = None
    receipt: Receipt | OSError | None = None
    """For the reply's arrays, if they were to be spilled."""


def serve(setup: Setup, channel: WorkerEnd, spill: int) -> None:
    """Run calls until the server closes the channel. SIGINT ends the one that runs."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_from_children(channel.fileno())
    faulthandler.enable(2)  # a segmentation fault then says where it was
    configure_logging(verbose=setup.verbose)
    install_fast_arrays()
    disown_inheritance()
    try:
        with suppress(ClosedError, KeyboardInterrupt):
            client = Client(setup.project, setup.clients, setup.seed)
            service = _Service(client, Monitor(enabled=setup.profiling), channel, spill)
            service.report_ready()
            while True:
                service.run_batch()
    finally:
        put_away()


class _Service:
    def __init__(self, client: Client, monitor: Monitor, channel: WorkerEnd, spill: int) -> None:
        self._spill = spill
        self._client = client
        self._monitor = monitor
        self._channel = channel
        self._blobs: tuple[bytes, ...] = ()

    def report_ready(self) -> None:
        self._channel.send(self._report())

    def run_batch(self) -> None:
        orders: deque[Order] = deque(self._channel.receive())
        goes_on = True
        while goes_on:
            goes_on = self._run_next(orders)
            self._monitor.tidy()

    def _run_next(self, orders: deque[Order]) -> bool:
        self._monitor.start()
        spill_from_bytes = orders[0].spill_from_bytes
        outcome = self._answer(orders.popleft())
        reply_bytes = self._own_bytes(outcome)
        resting_bytes = self._monitor.resting_bytes
        profile = self._monitor.stop(leaving_bytes=reply_bytes)
        flush_output()
        report = self._lighten(self._report(outcome, profile), spill_from_bytes)
        # The server should hear at once of a worker that grows, and of a large reply.
        is_usual = report.resting_bytes <= resting_bytes and reply_bytes < _LARGEST_SPOOLED_BYTES
        if orders and is_usual and self._channel.take_tickets(1):
            self._channel.spool(report)
            return True
        self._channel.send(report)
        return False

    def _answer(self, order: Order) -> Answer | Fault:
        call, node, same_blobs, _ = order
        if not same_blobs:
            self._blobs = call.content.blobs
        return self._client.answer(call.with_blobs(self._blobs), node)

    def _lighten(self, report: Report, spill_from_bytes: float) -> Report:
        answer = report.outcome
        if not (isinstance(answer, Answer) and isinstance(body := answer.body, Packed)):
            return report
        if sum(map(len, body.blobs)) < spill_from_bytes:
            return report
        try:
            receipt: Receipt | OSError = append(self._spill, body.blobs)
        except OSError as error:
            receipt = error
        return report._replace(
            outcome=answer._replace(body=Packed(body.layout, ())), receipt=receipt
        )

    def _own_bytes(self, outcome: Answer | Fault) -> int:
        """The size of the arrays that go out with a reply, and are freed once it is sent."""
        sizes = {id(b): len(b) for b in outcome.blobs} if isinstance(outcome, Answer) else {}
        for blob in self._blobs:
            sizes.pop(id(blob), None)
        return sum(sizes.values())

    def _report(
        self, outcome: Answer | Fault | None = None, profile: Profile | None = None
    ) -> Report:
        monitor = self._monitor
        return Report(
            time.monotonic(), monitor.resting_bytes, monitor.cpu_seconds, outcome, profile
        )
