"""Keeps running calls within their time and within the memory budget."""

import time
from collections.abc import Iterator

from umbel.flower.calls import Fault
from umbel.profiling.estimates import SOME_VRAM, Estimates
from umbel.simulation.pool.worker.handle import Attempt, WorkerHandle
from umbel.simulation.pool.worker.manager import WorkerManager
from umbel.units import format_bytes, format_seconds

CHECK_SECONDS = 0.1
"""How often a running call is sampled."""

_SETTLED_SECONDS = 0.3
_PRELUDE_SECONDS = 10.0  # for which a client may load data before it first uses its GPU
_SHORTEST_PAUSE_SECONDS = 0.002
_FILL_BYTES_PER_SECOND = 8e9  # how fast one core can fill new memory


class Watchdog:
    """Checks the running calls. The less memory is left, the more often it does."""

    def __init__(self, manager: WorkerManager, estimates: Estimates, *, profiling: bool) -> None:
        self._manager = manager
        self._estimates = estimates
        self._profiling = profiling
        self.due = 0.0
        """When `check` should next be called, by `time.monotonic`."""

    def check(self) -> Iterator[tuple[WorkerHandle, Fault]]:
        """Yield each worker that must be stopped, with the reason, and sample the others."""
        manager = self._manager
        usage = manager.count()
        headroom = manager.limits.ceiling_bytes - usage.total_bytes
        while headroom < 0 and manager.idle:
            headroom += usage.of(manager.idle[0].pid)
            manager.stop(manager.idle[0])
        running = [(worker, worker.attempt) for worker in manager.busy if worker.attempt]
        if headroom < 0 and running:
            # Stop the call that is furthest above what was set aside for it.
            worker, attempt = max(
                running, key=lambda pair: usage.of(pair[0].pid) - pair[1].allocation.memory_bytes
            )
            yield worker, self._too_big(worker, attempt, usage.of(worker.pid))
            return
        if manager.limits.limits_server and usage.base_bytes > manager.limits.memory_bytes:
            raise manager.no_room()
        now = time.monotonic()
        pause = headroom / (_FILL_BYTES_PER_SECOND * manager.limits.cores)
        shortest = _SHORTEST_PAUSE_SECONDS if running else CHECK_SECONDS / 4
        self.due = now + min(max(pause, shortest), CHECK_SECONDS)
        for worker, attempt in running:
            if now >= attempt.deadline:
                yield worker, _too_slow(worker, attempt)
                continue
            self.due = min(self.due, attempt.deadline)
            if self._profiling and now - attempt.sampled_at >= 0.9 * CHECK_SECONDS:
                self._sample(worker, attempt, now)

    def _sample(self, worker: WorkerHandle, attempt: Attempt, now: float) -> None:
        """Measure a running call's CPU load, so that one that only waits frees its core."""
        activity = self._manager.process_tree.activity(worker.pid)
        cpu_seconds = max(attempt.cpu_seconds, activity.cpu_seconds - worker.cpu_seconds)
        load = (cpu_seconds - attempt.cpu_seconds) / (now - attempt.sampled_at)
        load = max(load, 1.0) if activity.runnable else load
        uses_gpu = max(attempt.allocation.vram_bytes, attempt.seen_vram_bytes) > SOME_VRAM
        attempt.cores = self._estimates.cores_at(max(load, 1.0) if uses_gpu else load)
        attempt.cpu_seconds, attempt.sampled_at = cpu_seconds, now
        may_use_gpu = attempt.allocation.vram_bytes == SOME_VRAM and not attempt.seen_vram_bytes
        if may_use_gpu and now - attempt.started < _PRELUDE_SECONDS:
            return
        if now - attempt.grew_at >= _SETTLED_SECONDS:
            sizes = attempt.seen_bytes, attempt.seen_vram_bytes
            self._estimates.learn_from_running(attempt.call.message_type, load, *sizes)

    def _too_big(self, worker: WorkerHandle, attempt: Attempt, held_bytes: int) -> Fault:
        client, held = attempt.call.client, format_bytes(held_bytes)
        if not attempt.call.alone:
            reason = f"client {client} was stopped at {held} to keep the budget"
            return Fault("memory", reason, blames_host=True)
        unfilled = self._manager.process_tree.unfilled_bytes(worker.pid)
        wanted = f"asked for {format_bytes(held_bytes + unfilled)} and " if unfilled else ""
        return Fault(
            "memory",
            f"client {client} needs more memory than there is: even alone, it had {wanted}"
            f"filled {held} when it was stopped; {self._manager.describe_room()}",
            blames_host=True,
        )


def _too_slow(worker: WorkerHandle, attempt: Attempt) -> Fault:
    call = attempt.call
    reason = (
        f"client {call.client} was stopped at its timeout of {format_seconds(call.limit_seconds)}"
    )
    if not worker.has_served(call.message_type):
        reason += " (in its worker's first call, which must also have time to load any data)"
    return Fault("timeout", reason)
