"""Profiles the calls of the process that it runs in, whatever framework they use."""

import gc
import os
import resource
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from umbel.profiling.gpu import GpuMonitor, VramHolding
from umbel.profiling.profile import Profile
from umbel.profiling.ram import RamGauge, best_gauge, keep_free_memory, release_free_memory
from umbel.units import MB

# Freed heap that may stay with the process between calls. A call can reuse it unseen, so it counts
# toward the next peak. Handing it back after every call would cost small clients dearly.
_SLACK_BYTES = 8 * MB
# A group of clients would spend a quarter of its time on filling fresh pages. So the next group of
# about its size may reuse much more, and a leak is seen only after several groups.
_GROUP_SLACK_BYTES = 400 * MB
_GROUPS_ON_ONE_HEAP = 16
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)  # not the gauge's sleeps


class _Clocks(NamedTuple):
    wall: float
    cpu: float
    """The CPU time of this process and all its children."""
    queued: float
    sleeps: int


class CallMonitor:
    """Measures one call at a time. Call `start`, `stop`, send the reply, and `release_memory`.

    If it is not `enabled`, it only follows the size of the process, so that a leak is still seen.
    """

    def __init__(self, gauge: RamGauge | None = None, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._gauge = gauge or best_gauge()
        self._gpu = GpuMonitor.detect() if enabled else None
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/self/schedstat", os.O_RDONLY)
        self._start = self._clocks()
        self._has_freed_memory = False
        self._members = 1
        self._groups_on_heap: list[
            int
        ] = []  # the sizes of the groups since memory was last given back
        self.resting_bytes = self._gauge.read()[0]
        """What the process holds between calls."""
        self.cpu_seconds = self._start.cpu
        """Its CPU time up to the end of the last call."""

    @property
    def holding(self) -> VramHolding | None:
        """The VRAM that it holds between calls, if it has used a GPU."""
        return self._gpu.holding if self._gpu else None

    def free_vram(self) -> None:
        """Give back the VRAM that is only a cache."""
        if self._gpu:
            self._gpu.free_cache()

    def start(self, members: int = 1) -> None:
        """Begin to measure a call, or a group of this many calls."""
        self._members = members
        if members > 1:
            keep_free_memory()
        if self._groups_on_heap and 2 * members <= max(self._groups_on_heap):
            self._groups_on_heap.clear()
            release_free_memory()  # or it would be charged the larger group's peak
        if self._enabled:
            self._gauge.reset_peak()
            if self._gpu:
                self._gpu.start()
            self._start = self._clocks()

    def stop(self, leaving_bytes: int = 0) -> Profile | None:
        """What was used since `start`. `leaving_bytes` are still held, but only for the reply."""
        if not self._enabled:
            self._settle(self._gauge.read()[0], leaving_bytes)
            return None
        now, before = self._clocks(), self._start
        self.cpu_seconds = now.cpu
        wall, cpu = now.wall - before.wall, max(0, now.cpu - before.cpu)
        gpu = self._gpu.stop(wall) if self._gpu else ()
        held_bytes, peak_bytes = self._gauge.read()
        peak_bytes = max(0, peak_bytes - self.resting_bytes)
        kept_bytes = min(max(0, self._settle(held_bytes, leaving_bytes)), peak_bytes)
        # On a busy machine, time in the run queue would make a busy client look idle, and so would
        # time that a hypervisor takes. If the thread never slept, all lost time is such time.
        has_slept = now.sleeps > before.sleeps or not now.sleeps  # some sandboxes count none
        unqueued = wall - (now.queued - before.queued) if has_slept else 0
        unhindered = max(unqueued, min(cpu, wall), 1e-9)
        return Profile(wall, cpu, cpu / unhindered, peak_bytes, kept_bytes, *gpu)

    def release_memory(self) -> None:
        """Hand back to the system what has been freed since `stop`."""
        if self._has_freed_memory or self._groups_on_heap:
            gc.collect(1)  # the call may have left its tensors in reference cycles
        if self._has_freed_memory:
            release_free_memory()

    def _settle(self, held_bytes: int, leaving_bytes: int) -> int:
        """Hand back freed memory if there is much, and return how much the process has grown."""
        before = self.resting_bytes
        is_kept = self._members > 1 and len(self._groups_on_heap) < _GROUPS_ON_ONE_HEAP
        slack_bytes = _GROUP_SLACK_BYTES if is_kept else _SLACK_BYTES
        self._has_freed_memory = abs(held_bytes - before) > slack_bytes
        self._groups_on_heap = (
            [*self._groups_on_heap, self._members] if is_kept and not self._has_freed_memory else []
        )
        if self._has_freed_memory:
            release_free_memory()
            self.resting_bytes = self._gauge.read()[0] - leaving_bytes
        return self.resting_bytes - before

    def _clocks(self) -> _Clocks:
        cpu = _childrens_cpu_seconds() + time.process_time()
        sleeps = resource.getrusage(_THIS_THREAD).ru_nvcsw
        # After the CPU clock, since reading that is where the kernel often takes the core away.
        queued_ns = int(os.pread(self._schedstat, 128, 0).split()[1]) if self._schedstat else 0
        return _Clocks(time.perf_counter(), cpu, queued_ns / 1e9, sleeps)


def _childrens_cpu_seconds() -> float:
    finished = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = finished.ru_utime + finished.ru_stime
    if _may_have_children():  # such as joblib's pool, which lives on between calls
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:4])
    return seconds


def _may_have_children() -> bool:
    """Check with one system call, since listing the children reads all of /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS, before Python 3.13
        pass
    return True
