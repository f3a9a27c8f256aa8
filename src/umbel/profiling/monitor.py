"""Profiles the calls of the process that it runs in, whatever framework they use."""

import os
import resource
import time
from contextlib import suppress

from umbel.profiling.gpu import GpuMonitor, GpuUse
from umbel.profiling.profile import Profile
from umbel.profiling.ram import Gauge, best_gauge, release_free_memory
from umbel.units import MB

# Freed heap that may stay with the process between calls. A call can reuse it unseen, so it counts
# toward the next peak. Handing it back after every call would cost small clients dearly.
_SLACK_BYTES = 8 * MB


class Monitor:
    """Measures one call at a time: `start`, the call, `stop`, `rest`, the reply, `tidy`."""

    def __init__(self, gauge: Gauge | None = None, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._gauge = gauge or best_gauge()
        self._gpu = GpuMonitor.detect() if enabled else None
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/self/schedstat", os.O_RDONLY)
        self._start = (0.0, 0.0, 0.0)
        self._is_untidy = False
        self.resting_bytes = self._gauge.read()[0]

    def start(self) -> None:
        """Begin to measure."""
        if not self._enabled:
            return
        self._gauge.reset_peak()
        if self._gpu:
            self._gpu.start()
        self._start = self._clocks()

    def stop(self) -> Profile | None:
        """What was used since `start`."""
        if not self._enabled:
            return None
        wall, cpu, queued = (b - a for a, b in zip(self._start, self._clocks(), strict=True))
        gpu = self._gpu.stop(wall) if self._gpu else GpuUse()
        # On a busy machine, time in the run queue would make a hard worker look like a sleeper.
        unhindered = max(wall - queued, min(cpu, wall), 1e-9)
        return Profile(
            wall_seconds=round(wall, 6),
            cpu_seconds=round(cpu, 6),
            cpu_load=round(cpu / unhindered, 3),
            peak_ram_bytes=max(0, self._gauge.read()[1] - self.resting_bytes),
            gpu_seconds=gpu.seconds,
            gpu_load=gpu.load,
            peak_vram_bytes=gpu.peak_vram_bytes,
        )

    def rest(self, leaving_bytes: int = 0) -> int:
        """Return by how much the process has grown for good, if `leaving_bytes` are yet to go."""
        before = self.resting_bytes
        self._is_untidy = abs(self._gauge.read()[0] - before) > _SLACK_BYTES
        if self._is_untidy:
            release_free_memory()
            self.resting_bytes = self._gauge.read()[0] - leaving_bytes
        return self.resting_bytes - before

    def tidy(self) -> None:
        """Give back what has been freed since `rest`."""
        if self._is_untidy:
            release_free_memory()

    def _clocks(self) -> tuple[float, float, float]:
        queued_ns = int(os.pread(self._schedstat, 128, 0).split()[1]) if self._schedstat else 0
        return time.perf_counter(), cpu_seconds(), queued_ns / 1e9


def cpu_seconds() -> float:
    """The CPU time of this process, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
