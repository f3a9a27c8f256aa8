"""Keeps running calls within their time and within the memory budget."""

import time
from collections.abc import Iterator

from umbel.flower.calls import Fault
from umbel.profiling.estimates import SOME_VRAM, Estimates
from umbel.simulation.pool.worker.handle import Attempt, WorkerHandle
from umbel.simulation.pool.worker.manager import WorkerManager
from umbel.units import format_bytes, format_seconds

LOOK_SECONDS = 0.1
"""How often a running call is looked at."""

_SETTLED_SECONDS = 0.3
_PRELUDE_SECONDS = 10.0  # in which a client may still turn from loading its data to its GPU
_SHORTEST_PAUSE_SECONDS = 0.002
_FILL_BYTES_PER_SECOND = 8e9  # how fast one core can fill new memory


class Watchdog:
    """Makes its rounds more often, the less memory is left."""

    def __init__(self, crew: WorkerManager, estimates: Estimates, *, profiling: bool) -> None:
        self._crew = crew
        self._estimates = estimates
        self._profiling = profiling
        self.due = 0.0

    def patrol(self) -> Iterator[tuple[WorkerHandle, Fault]]:
        """Name the workers that must be stopped, and see which of the other calls only wait."""
        crew = self._crew
        usage = crew.count()
        headroom = crew.limits.ceiling_bytes - usage.total_bytes
        while headroom < 0 and crew.idle:
            headroom += usage.of(crew.idle[0].pid)
            crew.dismiss(crew.idle[0])
        running = [(worker, worker.attempt) for worker in crew.busy if worker.attempt]
        if headroom < 0 and running:
            # The one that is furthest above what was planned for it.
            worker, attempt = max(
                running, key=lambda pair: usage.of(pair[0].pid) - pair[1].grant.memory_bytes
            )
            yield worker, self._too_big(worker, attempt, usage.of(worker.pid))
            return
        if crew.limits.binds_server and usage.base_bytes > crew.limits.memory_bytes:
            raise crew.no_room()
        now = time.monotonic()
        pause = headroom / (_FILL_BYTES_PER_SECOND * crew.limits.cores)
        shortest = _SHORTEST_PAUSE_SECONDS if running else LOOK_SECONDS / 4
        self.due = now + min(max(pause, shortest), LOOK_SECONDS)
        for worker, attempt in running:
            if now >= attempt.deadline:
                yield worker, _too_slow(worker, attempt)
                continue
            self.due = min(self.due, attempt.deadline)
            if self._profiling and now - attempt.looked_at >= 0.9 * LOOK_SECONDS:
                self._look_at(worker, attempt, now)

    def _look_at(self, worker: WorkerHandle, attempt: Attempt, now: float) -> None:
        activity = self._crew.census.activity(worker.pid)
        cpu_seconds = max(attempt.cpu_seconds, activity.cpu_seconds - worker.cpu_seconds)
        load = (cpu_seconds - attempt.cpu_seconds) / (now - attempt.looked_at)
        load = max(load, 1.0) if activity.runnable else load
        uses_gpu = max(attempt.grant.vram_bytes, attempt.seen_vram_bytes) > SOME_VRAM
        attempt.cores = self._estimates.cores_at(max(load, 1.0) if uses_gpu else load)
        attempt.cpu_seconds, attempt.looked_at = cpu_seconds, now
        may_use_gpu = attempt.grant.vram_bytes == SOME_VRAM and not attempt.seen_vram_bytes
        if may_use_gpu and now - attempt.started < _PRELUDE_SECONDS:
            return
        if now - attempt.grew_at >= _SETTLED_SECONDS:
            sizes = attempt.seen_bytes, attempt.seen_vram_bytes
            self._estimates.glimpse(attempt.job.message_type, load, *sizes)

    def _too_big(self, worker: WorkerHandle, attempt: Attempt, held_bytes: int) -> Fault:
        client, held = attempt.job.client, format_bytes(held_bytes)
        if not attempt.job.alone:
            reason = f"client {client} was stopped at {held} to keep the budget"
            return Fault("memory", reason, blames_host=True)
        unfilled = self._crew.census.unfilled_bytes(worker.pid)
        wanted = f"asked for {format_bytes(held_bytes + unfilled)} and " if unfilled else ""
        return Fault(
            "memory",
            f"client {client} needs more memory than there is: even alone, it had {wanted}"
            f"filled {held} when it was stopped; {self._crew.describe_room()}",
            blames_host=True,
        )


def _too_slow(worker: WorkerHandle, attempt: Attempt) -> Fault:
    job = attempt.job
    reason = (
        f"client {job.client} was stopped at its timeout of {format_seconds(job.limit_seconds)}"
    )
    if not worker.has_served(job.message_type):
        reason += " (in its worker's first call, which must also have time to load any data)"
    return Fault("timeout", reason)
