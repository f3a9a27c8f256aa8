"""Tells Ray's autoscaler what a run could use.

The autoscaler grows a cluster for tasks and actors that wait for room. It sees none of Umbel's,
since an agent is only ever put on a machine that is there already.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import ray
from ray._private.state import jobs
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from umbel.flower.calls import Call
from umbel.profiling.estimates import Estimates
from umbel.simulation.pool.ray.demand import Demand, demand_of
from umbel.simulation.pool.ray.machines import Machine

_REVIEW_SECONDS = 1.0


class AutoscalerRequest:
    """The run's request for resources. Ray keeps one, until it is replaced or withdrawn."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._busiest: dict[str, list[int]] = {}  # the most clients that were called at once
        self._first_seen: dict[str, float] = {}
        self._requested: Demand | None = None
        self._watcher: Any = None
        self._due = 0.0

    def review(self, calls: Iterable[Call], machines: Collection[Machine]) -> None:
        """Ask for what the open calls could use, if that is more than the machines give.

        The request is for a round at its fullest, or it would fall and rise with each round.
        """
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _REVIEW_SECONDS
        self._note(calls, now)
        gpu_bytes = max((machine.gpu_bytes for machine in machines), default=0)
        demands = [Demand(1)] + [
            demand_of(
                self._estimates,
                message_type,
                clients,
                unmeasured_seconds=now - self._first_seen[message_type] if machines else 0,
                gpu_bytes=gpu_bytes,
            )
            for message_type, clients in self._busiest.items()
        ]
        demand = Demand(max(d.cpus for d in demands), max(d.gpus for d in demands))
        lacks_cpus = demand.cpus > sum(machine.limits.cores for machine in machines)
        lacks_gpus = demand.gpus > sum(machine.limits.gpus for machine in machines)
        if demand != self._requested and (self._requested or lacks_cpus or lacks_gpus):
            with suppress(RayError):  # the head is slow to answer, so the next review asks again
                self._watcher = self._watcher or _start_watcher()
                request_resources(demand.cpus, [{"GPU": 1}] * demand.gpus)
                self._requested = demand

    def withdraw(self) -> None:
        """Let the cluster shrink again."""
        if self._watcher:
            with suppress(RayError):  # then it is left to the watcher
                request_resources(0)
                ray.kill(self._watcher)

    def _note(self, calls: Iterable[Call], now: float) -> None:
        called: dict[str, set[int]] = defaultdict(set)
        for call in calls:
            called[call.message_type].add(call.client)
        for message_type, clients in called.items():
            self._first_seen.setdefault(message_type, now)
            if len(clients) > len(self._busiest.get(message_type, ())):
                self._busiest[message_type] = sorted(clients)


class _DriverWatcher:
    """Withdraws the request of a run that is killed, which would keep idle machines paid for."""

    def __init__(self, job_id: str) -> None:
        # Not in a method, since Ray drops the calls of a driver that dies before they have begun.
        while any(job["JobID"] == job_id and not job["IsDead"] for job in jobs()):  # type: ignore[no-untyped-call]
            time.sleep(_REVIEW_SECONDS)
        request_resources(0)
        ray.kill(ray.get_runtime_context().current_actor)


def _start_watcher() -> Any:
    context = ray.get_runtime_context()
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    watcher: Any = ray.remote(_DriverWatcher)
    options = {"num_cpus": 0, "lifetime": "detached", "scheduling_strategy": here}
    return watcher.options(**options).remote(context.get_job_id())
