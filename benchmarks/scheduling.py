"""Runs the Ray backend's real schedulers against simulated workers and a simulated network."""

import heapq
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.runners import Workload, server_costs, umbel
from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.simulation.pool.capacity import Capacity
from umbel.simulation.pool.ray.cluster_scheduler import ClusterScheduler
from umbel.simulation.pool.scheduler import CallBatch, QueuedCall, ResourceOffer, Scheduler
from umbel.units import MB, format_seconds

CORES = [16] * 10 + [32] * 13 + [40] + [64] * 6
"""The cores of each machine. They add up to 1,000 workers."""

_BYTES_FOR_A_CORE = 2000 * MB
_ONE_WAY_SECONDS = 0.002
_LINGER_SECONDS = 0.04
_STUCK_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Outcome:
    """The measurements of one round."""

    seconds: float
    min_seconds: float
    """The clients' total time divided by the workers, or the longest client's if that is more."""
    busy: float
    """The share of the workers at work, up to the start of the last client."""
    deciding_seconds: float
    """The CPU time of the cluster scheduler and its estimates."""


class _Report(NamedTuple):
    results: list[QueuedCall]
    returned: list[QueuedCall]
    free: Capacity


class _MachineState:
    """A simulated Ray agent: one machine, with a real scheduler and simulated workers."""

    def __init__(self, world: "World", cores: int) -> None:
        self.world = world
        self.whole = self.free = Capacity(cores, cores * _BYTES_FOR_A_CORE)
        self.estimates = Estimates()
        self.scheduler = Scheduler(self.estimates, cores)
        self.open = self.starts = 0
        self.returned: list[QueuedCall] = []
        self.results: list[QueuedCall] = []
        self.is_asked = False

    def exchange(self, calls: list[QueuedCall]) -> None:
        for call in calls:
            if history := self.world.estimates.history(call.client, "train"):
                self.estimates.adopt(call.client, "train", history)
            self.scheduler.add(call)
        self.open += len(calls)
        self.is_asked = True
        self._start()
        self._report_soon()
        if self.scheduler.has_waiting:
            self.world.after(_STUCK_SECONDS, partial(self._hand_back, self.starts))

    def _hand_back(self, starts: int) -> None:
        if starts == self.starts and (calls := self.scheduler.withdraw()):
            self.open -= len(calls)
            self.returned += calls
            self.report()

    def report(self) -> None:
        if self.is_asked:
            results, self.results, self.is_asked = self.results, [], False
            free = Capacity(0, 0) if self.scheduler.has_waiting else self.free
            report, self.returned = _Report(results, self.returned, free), []
            self.world.after(_ONE_WAY_SECONDS, partial(self.world.update_from, self, report))

    def _report_soon(self) -> None:
        if self.results or self.returned:
            self.world.after(_LINGER_SECONDS * (self.open >= self.whole.cores), self.report)

    def _start(self) -> None:
        while batch := self.scheduler.admit(
            ResourceOffer(self.free, self.whole, self.free == self.whole)
        ):
            self.starts += 1
            self.free = self.free.without(batch.need, None, 0)
            self.world.after(self.world.begin(batch.calls), partial(self._end, batch))

    def _end(self, batch: CallBatch) -> None:
        cores, memory_bytes = self.free.cores, self.free.memory_bytes
        self.free = Capacity(cores + batch.need.cores, memory_bytes + batch.need.memory_bytes)
        for call in batch.calls:
            self.estimates.learn(call.client, "train", self.world.profiles[call.client])
            self.scheduler.finish(call)
        self.open -= len(batch.calls)
        self.results += batch.calls
        self._start()
        self._report_soon()


class World:
    """A discrete-event simulation of a Ray cluster.

    The clients' times are lognormal, and the server takes `reply_seconds` to handle each reply.
    """

    def __init__(
        self, clients: int, median_seconds: float, reply_seconds: float, cores: list[int] = CORES
    ) -> None:
        source = random.Random(0)
        times = [median_seconds * source.lognormvariate(0, 0.5) for _ in range(clients)]
        self.profiles = [Profile(s, s, 1.0, source.randint(100, 1500) * MB) for s in times]
        self.estimates = Estimates()
        self._scheduler = ClusterScheduler[_MachineState](self.estimates)
        self._reply_seconds = reply_seconds
        self._workers = sum(cores)
        self._machines = [_MachineState(self, count) for count in cores]
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._now = self._server_free_at = self._deciding = 0.0
        self._spans: list[tuple[float, float]] = []
        for machine in self._machines:
            self._scheduler.update(machine, machine.free, machine.whole, int(machine.whole.cores))
            machine.exchange([])

    def play_round(self) -> Outcome:
        """Run every client once."""
        began, self._spans, self._deciding = self._now, [], -time.process_time()
        wave = next(self._numbers)
        for client in range(len(self.profiles)):
            self._scheduler.add(QueuedCall(next(self._numbers), client, "train", wave))
        self._deal()
        self._deciding += time.process_time()
        while self._events:
            self._now, _, action = heapq.heappop(self._events)
            action()
        times = [profile.wall_seconds for profile in self.profiles]
        last_start = max(start for start, _ in self._spans)
        worked = sum(min(end, last_start) - start for start, end in self._spans)
        return Outcome(
            self._now - began,
            max(sum(times) / self._workers, *times),
            worked / (self._workers * (last_start - began)),
            self._deciding,
        )

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedule an action to run after this many simulated seconds."""
        heapq.heappush(self._events, (self._now + seconds, next(self._numbers), action))

    def begin(self, calls: list[QueuedCall]) -> float:
        """Record that a worker starts these calls now, and return how long they take."""
        seconds = sum(self.profiles[call.client].wall_seconds for call in calls)
        self._spans.append((self._now, self._now + seconds))
        return seconds

    def update_from(self, machine: _MachineState, report: _Report) -> None:
        """Deliver a machine's report to the server, which handles one report at a time."""
        start = max(self._now, self._server_free_at)
        self._server_free_at = start + len(report.results) * self._reply_seconds
        self.after(self._server_free_at - self._now, partial(self._take_in, machine, report))

    def _take_in(self, machine: _MachineState, report: _Report) -> None:
        self._deciding -= time.process_time()
        for call in report.returned:
            self._scheduler.take_back(machine, call.number)
        self._scheduler.update(machine, report.free, machine.whole, int(report.free.cores))
        for call in report.results:
            self.estimates.learn(call.client, "train", self.profiles[call.client])
            self._scheduler.finish(machine, call.number)
        self._deal()
        self.after(_ONE_WAY_SECONDS, partial(machine.exchange, self._scheduler.collect(machine)))
        self._deciding += time.process_time()

    def _deal(self) -> None:
        for machine in self._scheduler.assign():
            self.after(_ONE_WAY_SECONDS, machine.report)


def scheduling(data: Path) -> Iterator[list[str]]:
    """Measure what a folded reply costs the server on Ray, and simulate clusters with that cost.

    Each worker has ten clients a round. The figures are of the second round.
    """
    workload = Workload("idle", 2000, 2000, data, rounds=4)
    costs = server_costs(umbel("--backend", "ray"), workload)
    serial_seconds = costs.serial_seconds / workload.per_round
    reply_seconds = costs.cpu_seconds / workload.per_round - serial_seconds
    print(f"a reply: {reply_seconds:.6f} s, and {serial_seconds:.6f} s serial", file=sys.stderr)
    yield ["Workers", "Median client", "Busy", "Busy, whole round", "Round, s", "Least possible, s"]
    for cores, median in itertools.product((CORES, 10 * CORES), (100.0, 10.0, 1.0, 0.1)):
        clients = 10 * sum(cores)
        world = World(clients, median, reply_seconds, cores)
        _, result = world.play_round(), world.play_round()
        seconds = result.seconds + clients * serial_seconds
        worked = sum(profile.wall_seconds for profile in world.profiles)
        yield [
            *(f"{sum(cores):,}", format_seconds(median), f"{result.busy:.1%}"),
            *(f"{worked / (sum(cores) * seconds):.1%}", f"{seconds:.1f}"),
            f"{result.min_seconds:.1f}",
        ]
