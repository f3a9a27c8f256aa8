"""The thread that runs calls on a Ray cluster: the shell around the dealer."""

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
from umbel.profiling.cards import visible_cards
from umbel.profiling.estimates import Estimates
from umbel.rounds.client_states import ClientStates
from umbel.runtime.spilling import ReplyStore, spill_reply
from umbel.simulation.pool.gpu.server_vram import ServerVram
from umbel.simulation.pool.interface import AttemptResult, Place, PoolListener, Vacancy
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.ray.agent import AgentReport, AgentSetup, RemoteCall, RemoteResult
from umbel.simulation.pool.ray.autoscaling import AutoscalerRequest
from umbel.simulation.pool.ray.broadcast import BroadcastSender, Label
from umbel.simulation.pool.ray.cluster_scheduler import LOSSES, ClusterScheduler
from umbel.simulation.pool.ray.machines import Machine, Recruiter, explain
from umbel.simulation.pool.ray.missing_dependencies import blame_missing_parts
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import format_count, format_seconds

_PATIENCE_SECONDS = 300.0  # without any machine; a cloud takes minutes to bring a new one
_MUSTER_SECONDS = 20.0  # for the other machines, once the first is ready
_CLOSING_SECONDS = 40.0
_TICK_SECONDS = 0.1


class _Open(NamedTuple):
    call: Call
    labels: list[Label]


class RayPool:
    """Runs calls on all machines that have room. Clients' state stays here, so none dies there."""

    def __init__(
        self,
        commission: AgentSetup,
        replies: ReplyStore,
        estimates: Estimates,
        nodes: ClientStates,
        listener: PoolListener,
        *,
        may_grow: bool,
    ) -> None:
        self.workers = self.peak_workers = 0
        self._replies = replies
        self._spill = replies.new_file()
        self._estimates = estimates
        self._nodes = nodes
        self._listener = listener
        self._dealer = ClusterScheduler[Machine](estimates)
        self._depot = BroadcastSender()
        self._request = AutoscalerRequest(estimates) if may_grow else None
        self._server = ServerVram(visible_cards())
        self._machines: set[Machine] = set()
        self._open: dict[int, _Open] = {}
        self._worker_numbers: dict[tuple[Machine, int], int] = {}
        self._numbers = itertools.count()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mustered: Future[list[Limits]] = Future()
        self._refusal: UmbelError | None = None
        self._awaits_successor = False  # to a machine that died, however unfit the others are
        self._changed_at = time.monotonic()
        self._closing = False
        self._recruiter = Recruiter(
            commission,
            joined=lambda machine, vacancy: self._inbox.put(partial(self._join, machine, vacancy)),
            refused=lambda name, error: self._inbox.put(partial(self._refuse, name, error)),
        )
        self._thread = threading.Thread(target=self._run, name="umbel-pool", daemon=True)
        self._thread.start()

    def muster(self) -> list[Limits]:
        """Wait for the machines that the cluster has now, and say what each gives."""
        return self._mustered.result()

    def submit(self, calls: Sequence[Call]) -> None:
        """Queue calls that were sent together. Safe from any thread."""
        self._inbox.put(partial(self._accept, calls))

    def close(self) -> None:
        """Stop what still runs, and end all outposts."""
        self._inbox.put(partial(setattr, self, "_closing", True))
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._step()
            raise RunError("the run has ended")
        except BaseException as error:
            if not self._mustered.done():
                self._mustered.set_exception(error)
            self._listener.aborted(error)
        finally:
            self._disband()

    def _step(self) -> None:
        is_opening = self._recruiter.is_opening  # before the inbox, which has an opener's last word
        with suppress(queue.Empty):
            self._inbox.get(timeout=_TICK_SECONDS)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        for machine in self._dealer.deal():
            if machine.is_asked and not machine.is_woken:
                machine.is_woken = True
                machine.actor.wake.remote()
        for machine in self._machines:
            if not machine.is_asked:
                self._ask(machine)
        if not self._open:
            self._server.sample()
        self._check_machines(is_opening=is_opening)
        if self._request and (self._mustered.done() or not is_opening):
            self._request.review((item.call for item in self._open.values()), self._machines)

    def _check_machines(self, *, is_opening: bool) -> None:
        seconds = time.monotonic() - self._changed_at
        if self._machines:
            if not self._mustered.done() and (not is_opening or seconds > _MUSTER_SECONDS):
                self._mustered.set_result([machine.limits for machine in self._machines])
        elif self._refusal and not (is_opening or self._awaits_successor):
            raise self._refusal
        elif seconds > _PATIENCE_SECONDS:
            raise RunError(f"Ray has had no machine with a free CPU for {format_seconds(seconds)}")
        elif not is_opening:
            self._listener.noticed("Ray has no machine with a free CPU; waiting for one")

    def _accept(self, calls: Sequence[Call]) -> None:
        if not self._open:
            self._replies.begin_round()
            self._spill.rewind_if_unused()
        self._server.note_sent(call.message_type for call in calls)
        wave = next(self._numbers)
        for call in calls:
            number = next(self._numbers)
            labels = self._depot.deposit(call.content.blobs)
            self._open[number] = _Open(call, labels)
            self._dealer.add(QueuedCall(number, call.client, call.message_type, wave))
        self._depot.sweep()

    def _ask(self, machine: Machine) -> None:
        errands = []
        for job in self._dealer.collect(machine):
            call, labels = self._open[job.number]
            history = self._estimates.history(job.client, job.message_type)
            state = self._nodes.get(job.client)
            errands.append(RemoteCall(job.number, call.with_blobs(()), labels, state, history))
        consignment = self._depot.consign([errand.labels for errand in errands], machine.parcels)
        machine.is_asked, machine.is_woken = True, False
        news = machine.actor.exchange.remote(errands, consignment).future()
        news.add_done_callback(lambda done: self._inbox.put(partial(self._hear, machine, done)))

    def _join(self, machine: Machine, vacancy: Vacancy) -> None:
        """The dealer learns of it at once, or calls that need it could go to a lesser machine."""
        if not self._machines:
            self._changed_at = time.monotonic()
        self._machines.add(machine)
        self._refusal = None
        self._dealer.update(machine, vacancy.free, vacancy.whole, vacancy.places)
        if self._mustered.done():
            cores = format_count(machine.limits.cores, "core")
            self._listener.noticed(f"{machine.name} has joined, with {cores}", is_warning=False)

    def _refuse(self, name: str, error: UmbelError) -> None:
        self._refusal = type(error)(f"on {name}: {error}")
        if self._machines or self._recruiter.is_opening or self._awaits_successor:
            self._listener.noticed(f"{name} cannot take part: {error}")

    def _hear(self, machine: Machine, answer: Future[AgentReport]) -> None:
        try:
            news = answer.result()
        except RayError as error:
            self._lose(machine, error)
            return
        machine.is_asked = False
        _print(news.output)
        for text in news.notices:
            self._listener.noticed(text)
        vacancy, lag = news.vacancy, time.monotonic() - news.at
        self.workers += vacancy.workers - machine.workers
        self.peak_workers, machine.workers = max(self.peak_workers, self.workers), vacancy.workers
        self._estimates.group_sizes |= vacancy.group_sizes
        for number in news.returned:
            self._dealer.take_back(machine, number)
        self._dealer.update(machine, vacancy.free, vacancy.whole, vacancy.places)
        for result in news.results:
            self._end(machine, result._replace(started=result.started + lag))

    def _end(self, machine: Machine, result: RemoteResult) -> None:
        number, outcome, retried, place, started, profile = result
        call = self._open[number].call
        if isinstance(outcome, Fault):
            outcome = blame_missing_parts(outcome, machine.name)
        cause = outcome.cause if isinstance(outcome, Fault) else None
        if profile:
            self._estimates.learn(
                call.client, call.message_type, profile, place.gpu_kind, has_failed=bool(cause)
            )
        if isinstance(outcome, PackedReply):
            self._nodes.put(call.client, outcome.node)
            lightened = spill_reply(outcome, self._spill.fd, self._replies.spill_from_bytes)
            outcome = self._replies.take_in(*lightened, self._spill)
        if not (retried := retried or not self._dealer.finish(machine, number, cause)):
            self._depot.release(self._open.pop(number).labels)
        worker = self._worker_numbers.setdefault(
            (machine, place.worker), len(self._worker_numbers) + 1
        )
        place = place._replace(worker=worker, machine=machine.name)
        if not self._open:
            self._make_room_for_server()
        self._listener.ended(AttemptResult(call, outcome, retried, place, started, profile))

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
            self._recruiter.dismiss(machine, may_return=True)
        else:
            machine.actor.close.remote()
            self._refuse(machine.name, explain(error))
        count, given_up = self._dealer.lose(machine)
        if has_died:
            again = f"; {format_count(count - len(given_up), 'call')} will run again"
            self._listener.noticed(f"{machine.name} was lost{again * (count > len(given_up))}")
        for job in given_up:
            call, labels = self._open.pop(job.number)
            self._depot.release(labels)
            reason = f"client {job.client} lost its machine {LOSSES} times; Ray's logs say why"
            fault = Fault("crashed", reason, blames_host=True)
            self._listener.ended(
                AttemptResult(call, fault, False, Place(0), time.monotonic(), None)
            )

    def _disband(self) -> None:
        self._recruiter.close()
        if self._request:
            self._request.withdraw()
        farewells = [machine.actor.close.remote() for machine in self._machines]
        deadline = time.monotonic() + _CLOSING_SECONDS
        for farewell in farewells:
            with suppress(RayError):
                _print(ray.get(farewell, timeout=max(0.1, deadline - time.monotonic())))
        for machine in self._machines:
            self._recruiter.dismiss(machine, may_return=False)


def _print(output: bytes) -> None:
    if output:
        with suppress(OSError, ValueError):  # the app has closed the stream
            sys.stdout.write(output.decode(errors="replace"))
            sys.stdout.flush()
