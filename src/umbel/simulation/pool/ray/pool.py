"""The pool on Ray: a thread that sends calls to machines as the cluster scheduler decides."""

import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from umbel.errors import RunError, UmbelError
from umbel.flower.calls import Call, Fault, PackedReply
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.cards import visible_cards
from umbel.profiling.estimates import Estimates
from umbel.rounds.client_states import ClientStates, HeldState
from umbel.runtime.spilling import ReplyStore, spill_reply
from umbel.simulation.pool.gpu.server_vram import ServerVram
from umbel.simulation.pool.interface import AttemptPlace, AttemptResult, MachineStatus, PoolListener
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.ray.agent import AgentReport, AgentSetup, RemoteCall, RemoteResult
from umbel.simulation.pool.ray.autoscaling import AutoscalerRequest
from umbel.simulation.pool.ray.broadcast import BlobRef, BroadcastSender
from umbel.simulation.pool.ray.cluster_scheduler import MAX_MACHINE_LOSSES, ClusterScheduler
from umbel.simulation.pool.ray.kept_replies import extents_on
from umbel.simulation.pool.ray.machines import Machine, MachineMonitor, explain
from umbel.simulation.pool.ray.missing_dependencies import blame_missing_parts
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import format_count, format_seconds

_NO_MACHINE_SECONDS = 300.0  # without any machine; a cloud takes minutes to bring a new one
_OTHER_MACHINES_SECONDS = 20.0  # for the other machines, once the first is ready
_CLOSING_SECONDS = 40.0
_TICK_SECONDS = 0.1
_SUM_IN_REPLIES = 2  # a sum is as large as this many replies
_SUMS_AT_ONCE = 4


class _SubmittedCall(NamedTuple):
    call: Call
    refs: list[BlobRef]
    queued: QueuedCall


class RayPool:
    """Runs calls on all machines. Clients' state is kept here, so it survives a machine's loss."""

    def __init__(
        self,
        agent_setup: AgentSetup,
        replies: ReplyStore,
        estimates: Estimates,
        client_states: ClientStates,
        listener: PoolListener,
        *,
        may_grow: bool,
    ) -> None:
        self.workers = self.peak_workers = 0
        self._replies = replies
        self._spill = replies.new_file()
        self._estimates = estimates
        self._client_states = client_states
        self._listener = listener
        self._scheduler = ClusterScheduler[Machine](estimates)
        self._broadcast = BroadcastSender()
        self._request = AutoscalerRequest(estimates) if may_grow else None
        self._server = ServerVram(visible_cards())
        self._machines: set[Machine] = set()
        self._open: dict[int, _SubmittedCall] = {}
        self._provisional: dict[Machine, dict[int, HeldState]] = {}
        """The open calls that a machine has added to its sum, with their clients' former states."""
        self._unanswered_in_fold: set[int] = set()
        self._sum: tuple[int | None, PartialSum] = None, PartialSum()
        self._worker_numbers: dict[tuple[Machine, int], int] = {}
        self._numbers = itertools.count()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ready: Future[list[Limits]] = Future()
        self._refusal: UmbelError | None = None
        self._awaits_successor = False  # a machine has died, so wait even if all others refuse
        self._changed_at = time.monotonic()
        self._closing = False
        self._monitor = MachineMonitor(
            agent_setup,
            joined=lambda machine, status: self._inbox.put(partial(self._join, machine, status)),
            refused=lambda name, error: self._inbox.put(partial(self._refuse, name, error)),
        )
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    def wait_for_machines(self) -> list[Limits]:
        """Wait for the machines that the cluster has now, and return the limits on each."""
        return self._ready.result()

    def submit(self, calls: Sequence[Call]) -> None:
        """Queue calls that were sent together. Safe from any thread."""
        self._inbox.put(partial(self._accept, calls))

    def take_sum(self, number: int) -> PartialSum:
        """Return what the machines have added up for a fold, whose calls have all ended."""
        (found, total), self._sum = self._sum, (None, PartialSum())
        return total if found == number else PartialSum()

    def close(self) -> None:
        """Stop what still runs, and end all agents."""
        self._inbox.put(partial(setattr, self, "_closing", True))
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._step()
            raise RunError("the run has ended")
        except BaseException as error:
            if not self._ready.done():
                self._ready.set_exception(error)
            self._listener.aborted(error)
        finally:
            self._shut_down()

    def _step(self) -> None:
        is_opening = self._monitor.is_opening  # read first: a start's result comes by the inbox
        with suppress(queue.Empty):
            self._inbox.get(timeout=_TICK_SECONDS)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if self._provisional and not self._unanswered_in_fold:
            self._collect_sums()
        for machine in self._scheduler.assign():
            if machine.is_asked and not machine.is_woken:
                machine.is_woken = True
                machine.actor.wake.remote()
        for machine in self._machines:
            if not machine.is_asked:
                self._ask(machine)
        if not self._open:
            self._server.sample()
        self._check_machines(is_opening=is_opening)
        if self._request and (self._ready.done() or not is_opening):
            self._request.review((item.call for item in self._open.values()), self._machines)

    def _check_machines(self, *, is_opening: bool) -> None:
        seconds = time.monotonic() - self._changed_at
        if self._machines:
            if not self._ready.done() and (not is_opening or seconds > _OTHER_MACHINES_SECONDS):
                self._ready.set_result([machine.limits for machine in self._machines])
        elif self._refusal and not (is_opening or self._awaits_successor):
            raise self._refusal
        elif seconds > _NO_MACHINE_SECONDS:
            raise RunError(f"Ray has had no machine with a free CPU for {format_seconds(seconds)}")
        elif not is_opening:
            self._listener.noticed("Ray has no machine with a free CPU; waiting for one")

    def _accept(self, calls: Sequence[Call]) -> None:
        if not self._open:
            self._replies.begin_round()
            self._spill.rewind_if_unused()
        self._server.note_sent(call.message_type for call in calls)
        wave = next(self._numbers)
        is_worth_summing = len(calls) > _SUM_IN_REPLIES * len(self._machines)
        for call in calls:
            queued = QueuedCall(next(self._numbers), call.client, call.message_type, wave)
            self._open[queued.number] = _SubmittedCall(
                call if is_worth_summing else call._replace(fold=None),
                self._broadcast.put(call.content.blobs),
                queued,
            )
            self._enqueue(queued.number)
        self._broadcast.sweep()

    def _enqueue(self, number: int) -> None:
        call, _, queued = self._open[number]
        self._scheduler.add(queued)
        if call.fold:
            self._unanswered_in_fold.add(number)

    def _close_call(self, number: int) -> Call:
        call, refs, _ = self._open.pop(number)
        self._unanswered_in_fold.discard(number)
        self._broadcast.release(refs)
        if not self._open:
            self._make_room_for_server()
        return call

    def _ask(self, machine: Machine) -> None:
        remote_calls = []
        for queued in self._scheduler.collect(machine):
            call, refs, _ = self._open[queued.number]
            history = self._estimates.history(queued.client, queued.message_type)
            state = self._client_states.get(queued.client)
            remote_calls.append(
                RemoteCall(queued.number, call.with_blobs(()), refs, state, history)
            )
        update = self._broadcast.update_for(
            [remote.refs for remote in remote_calls], machine.objects
        )
        machine.is_asked, machine.is_woken = True, False
        unused = [machine.unused_replies.popleft() for _ in range(len(machine.unused_replies))]
        report = machine.actor.exchange.remote(remote_calls, update, unused).future()
        report.add_done_callback(
            lambda done: self._inbox.put(partial(self._receive, machine, done))
        )

    def _join(self, machine: Machine, status: MachineStatus) -> None:
        """Add a machine. The scheduler is told at once, or its calls could go to a smaller one."""
        if not self._machines:
            self._changed_at = time.monotonic()
        self._machines.add(machine)
        self._refusal = None
        self._scheduler.update(machine, status.free, status.whole, status.slots)
        if self._ready.done():
            cores = format_count(machine.limits.cores, "core")
            self._listener.noticed(f"{machine.name} has joined, with {cores}", is_warning=False)

    def _refuse(self, name: str, error: UmbelError) -> None:
        self._refusal = type(error)(f"on {name}: {error}")
        if self._machines or self._monitor.is_opening or self._awaits_successor:
            self._listener.noticed(f"{name} cannot take part: {error}")

    def _receive(self, machine: Machine, answer: Future[AgentReport]) -> None:
        try:
            report = answer.result()
        except RayError as error:
            self._lose(machine, error)
            return
        machine.is_asked = False
        _print(report.output)
        for text in report.notices:
            self._listener.noticed(text)
        status, lag = report.status, time.monotonic() - report.at
        self.workers += status.workers - machine.workers
        self.peak_workers, machine.workers = max(self.peak_workers, self.workers), status.workers
        self._estimates.group_sizes |= status.group_sizes
        for number in report.returned:
            self._scheduler.take_back(machine, number)
        self._scheduler.update(machine, status.free, status.whole, status.slots)
        for result in report.results:
            self._end(machine, result._replace(started=result.started + lag))

    def _end(self, machine: Machine, result: RemoteResult) -> None:
        number, outcome, retried, place, started, profile, kept = result
        call = self._open[number].call
        if isinstance(outcome, Fault):
            outcome = blame_missing_parts(outcome, machine.name)
        cause = outcome.cause if isinstance(outcome, Fault) else None
        if profile:
            self._estimates.learn(
                call.client, call.message_type, profile, place.gpu_kind, has_failed=bool(cause)
            )
        if isinstance(outcome, PackedReply):
            former_state = self._client_states.held(call.client)
            self._client_states.put(call.client, outcome.state)
            lightened = spill_reply(outcome, self._spill.fd, self._replies.spill_from_bytes)
            outcome = self._replies.take_in(*lightened, self._spill)
            if kept:
                outcome = outcome._replace(spilled=extents_on(machine, number, kept))
                self._provisional.setdefault(machine, {})[number] = former_state
                self._unanswered_in_fold.discard(number)
        retried = retried or not self._scheduler.finish(machine, number, cause)
        if not (retried or kept):
            self._close_call(number)
        worker = self._worker_numbers.setdefault(
            (machine, place.worker), len(self._worker_numbers) + 1
        )
        place = place._replace(worker=worker, machine=machine.name)
        self._listener.ended(
            AttemptResult(call, outcome, retried, place, started, profile, bool(kept))
        )

    def _collect_sums(self) -> None:
        """Fetch each machine's sum, a few at a time. Only then do its calls' results stand."""
        fold = self._open[next(iter(next(iter(self._provisional.values()))))].call.fold
        assert fold is not None
        if self._sum[0] != fold.number:
            self._sum = fold.number, PartialSum()
        while machines := list(itertools.islice(self._provisional, _SUMS_AT_ONCE)):
            answers = [machine.actor.take_sum.remote(fold.number) for machine in machines]
            for machine, answer in zip(machines, answers, strict=True):
                try:
                    self._sum[1].merge(ray.get(answer))
                except RayError:  # its exchange will tell
                    self._undo_provisional(machine)
                else:
                    numbers = self._provisional.pop(machine)
                    self._listener.confirmed([self._close_call(number) for number in numbers])

    def _undo_provisional(self, machine: Machine) -> int:
        """Queue the calls again whose replies were only on a lost machine, and count them."""
        former_states = self._provisional.pop(machine, {})
        for number, state in former_states.items():
            self._client_states.put(self._open[number].call.client, state)
            self._enqueue(number)
        return len(former_states)

    def _make_room_for_server(self) -> None:
        self._server.note_answered()
        for machine in self._machines:
            if machine.shares_gpus_with_server:
                with suppress(RayError):  # its exchange will tell
                    ray.get(machine.actor.make_room_for.remote(self._server.need()))

    def _lose(self, machine: Machine, error: RayError) -> None:
        has_died = self._awaits_successor = not isinstance(error, RayTaskError)
        self._machines.remove(machine)
        self.workers -= machine.workers
        self._changed_at = time.monotonic()
        if has_died:
            self._monitor.stop(machine, may_return=True)
        else:
            machine.actor.close.remote()
            self._refuse(machine.name, explain(error))
        count, given_up = self._scheduler.lose(machine)
        count += self._undo_provisional(machine)
        if has_died:
            retried = count - len(given_up)
            again = f"; {format_count(retried, 'call')} will run again" if retried else ""
            self._listener.noticed(f"{machine.name} was lost{again}")
        for queued in given_up:
            call = self._close_call(queued.number)
            reason = (
                f"client {queued.client} lost its machine {MAX_MACHINE_LOSSES} times; "
                "Ray's logs say why"
            )
            fault = Fault("crashed", reason, blames_host=True)
            self._listener.ended(
                AttemptResult(call, fault, False, AttemptPlace(0), time.monotonic(), None)
            )

    def _shut_down(self) -> None:
        self._monitor.close()
        if self._request:
            self._request.withdraw()
        last_outputs = [machine.actor.close.remote() for machine in self._machines]
        deadline = time.monotonic() + _CLOSING_SECONDS
        for last_output in last_outputs:
            with suppress(RayError):
                _print(ray.get(last_output, timeout=max(0.1, deadline - time.monotonic())))
        for machine in self._machines:
            self._monitor.stop(machine, may_return=False)


def _print(output: bytes) -> None:
    if output:
        with suppress(OSError, ValueError):  # the app has closed the stream
            sys.stdout.write(output.decode(errors="replace"))
            sys.stdout.flush()
