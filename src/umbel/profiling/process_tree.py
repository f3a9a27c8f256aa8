"""Watches the run's whole process tree from outside: its memory, and its CPU use."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from umbel.profiling.ram import held_bytes
from umbel.units import MB

# Mapped files count up to this much, which covers the code of large libraries. Beyond it they are
# data sets, which the kernel drops when memory is short.
_CODE_BYTES = 256 * MB
_DUTY = 0.005  # the share of one core that finding children may take, and measuring PSS too
_ROLLUP = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)
# A worker that waits for the disk is no reason to start another, which would wait for it too.
_AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Activity(NamedTuple):
    """What a worker and its children are doing."""

    cpu_seconds: float
    runnable: bool


@dataclass(slots=True)
class MemoryUsage:
    """The memory of the tree at one moment, with every page counted once."""

    base_bytes: int = 0
    """What the server holds, with the pages that the workers share with it."""
    workers: Counter[int] = field(default_factory=Counter)
    """What each worker holds itself, by pid."""
    helpers: Counter[int] = field(default_factory=Counter)
    """What the processes that a worker started hold, by the worker's pid."""

    def of(self, pid: int) -> int:
        """What stopping this worker would free."""
        return self.workers[pid] + self.helpers[pid]

    @property
    def total_bytes(self) -> int:
        """The memory of the whole tree."""
        return self.base_bytes + self.workers.total() + self.helpers.total()


@dataclass(slots=True)
class _TrackedProcess:
    process: psutil.Process
    worker: int | None
    """The pid of the worker that it is or descends from."""
    shared_bytes: int = 0


class ProcessTree:
    """Measures resident sizes often, and corrects them for shared pages now and then.

    Reading a resident size (RSS) takes microseconds, but counts a page that forked workers share
    once for each of them. The proportional size (PSS) is right, but takes milliseconds for each
    process. So the shared part is measured seldom, and subtracted from the RSS in between.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._root = psutil.Process()
        self._members = {self._root.pid: _TrackedProcess(self._root, None)}
        self._common_bytes = 0
        self._is_stale = False
        self.find_children()
        self._measure_sharing()
        self._next_search = self._next_measure = 0.0

    def add_worker(self, pid: int) -> None:
        """Start to count a worker that was just forked, and so shares all its memory."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            self._members[pid] = _TrackedProcess(process, pid, held_bytes(process))

    def remove_worker(self, pid: int) -> list[psutil.Process]:
        """Forget a worker, and return its process with those that it was seen to start."""
        family = [key for key, member in self._members.items() if member.worker == pid]
        self._is_stale |= len(family) > 1  # what they shared was counted as common
        return [self._members.pop(key).process for key in family]

    def find_children(self) -> None:
        """Look for new processes in the tree."""
        for process in self._root.children(recursive=True):  # parents come before their children
            if process.pid not in self._members:
                with suppress(psutil.Error, KeyError):
                    member = _TrackedProcess(process, self._members[process.ppid()].worker)
                    _measure(member)
                    self._members[process.pid] = member

    def private_bytes(self, pid: int, held: int) -> int:
        """The part of a worker's reported memory that it shares with no other process."""
        member = self._members.get(pid)
        return max(0, held - member.shared_bytes) if member else 0

    def usage(self) -> MemoryUsage:
        """Measure the tree's memory now."""
        if (began := time.monotonic()) >= self._next_search:
            self.find_children()
            self._next_search = _next_due(began, at_least=0.1)
        usage, upper_bound = self._count()
        is_tight = upper_bound > self._budget_bytes / 2
        if ((began := time.monotonic()) >= self._next_measure and is_tight) or self._is_stale:
            self._measure_sharing()
            self._next_measure = _next_due(began, at_least=0.5)
            usage, _ = self._count()
        return usage

    def activity(self, pid: int) -> Activity:
        """The CPU time so far of a worker and its children, and whether any of them is running."""
        seconds, runnable = 0.0, False
        for member in self._members.values():
            if member.worker == pid:
                with suppress(psutil.Error), member.process.oneshot():
                    seconds += sum(member.process.cpu_times()[:4])
                    runnable |= member.process.status() in _AT_WORK
        return Activity(seconds, runnable)

    def unfilled_bytes(self, pid: int) -> int:
        """The memory that a worker has allocated and not yet touched, where the system tells."""
        with suppress(psutil.Error, KeyError, AttributeError):
            process = self._members[pid].process
            return max(0, int(process.memory_info().data) - held_bytes(process))
        return 0

    def _count(self) -> tuple[MemoryUsage, int]:
        usage, upper_bound = MemoryUsage(self._common_bytes), self._common_bytes
        for pid, member in list(self._members.items()):
            try:
                held = held_bytes(member.process)
            except psutil.Error:
                del self._members[pid]
                continue
            upper_bound += held
            own = max(0, held - member.shared_bytes)
            if member.worker is None:
                usage.base_bytes += own
            else:
                (usage.workers if member.worker == pid else usage.helpers)[member.worker] += own
        return usage, upper_bound

    def _measure_sharing(self) -> None:
        common = files = 0
        for member in self._members.values():
            with suppress(psutil.Error):
                sizes = _measure(member)
                common += max(0, sizes["Pss"] - sizes["Pss_File"] - sizes["Private_Dirty"])
                files += sizes["Pss_File"]
        self._common_bytes = common + min(files, _CODE_BYTES)
        self._is_stale = False


def _measure(member: _TrackedProcess) -> Counter[str]:
    """Record how much of a process's memory is shared, and return its `smaps_rollup`."""
    before = held_bytes(member.process)
    if sizes := _rollup(member.process.pid):
        # Take the lower of two readings, or memory that it frees meanwhile would look shared.
        held = min(before, held_bytes(member.process))
        member.shared_bytes = max(0, held - sizes["Private_Dirty"])
    return sizes


def _next_due(began: float, *, at_least: float) -> float:
    now = time.monotonic()
    return now + max(at_least, (now - began) / _DUTY)


def _rollup(pid: int) -> Counter[str]:
    """The sizes in `smaps_rollup`, or none where the system has no such file."""
    with suppress(OSError):
        text = os.fsdecode(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        return Counter({name: int(kib) * 1024 for name, kib in _ROLLUP.findall(text)})
    return Counter()
