"""This process's own memory: how much it holds now, and the most that it held."""

import ctypes
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

from umbel.units import MB

_HELD = re.compile(rb"\nRss(?:Anon|Shmem):\s*(\d+)")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)


def release_free_memory() -> None:
    """Hand the freed parts of the C heap back to the system, where the C library can."""
    if _malloc_trim:
        _malloc_trim(0)


def keep_free_memory(max_bytes: int = 1 << 30) -> None:
    """From now on, have the C library keep up to this much of freed blocks, for reuse."""
    if _malloc_trim and _mallopt:
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        _mallopt(_M_TRIM_THRESHOLD, max_bytes)


class RamGauge(Protocol):
    """Reads this process's memory."""

    def reset_peak(self) -> None:
        """Forget the peak so far."""

    def read(self) -> tuple[int, int]:
        """The bytes held now, and at the peak since the reset."""


class KernelGauge:
    """Reads Linux's high-water mark, less the mapped files, which the kernel can drop at will.

    The mark misses no peak, however short. But it includes the mapped files as they were at that
    moment, which nothing records. So a thread watches their size, and resets the mark whenever it
    changes.
    """

    _FIELDS = re.compile(rb"VmHWM:\s*(\d+).*?VmRSS:\s*(\d+).*?RssFile:\s*(\d+)", re.DOTALL)
    _NOTABLE_BYTES = 4 * MB
    _FAST_SECONDS = 0.002  # in the first call, and in a process that has been seen to unmap files
    _SLOW_SECONDS = 0.025

    def __init__(self) -> None:
        self._clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._lock = threading.Lock()
        self._peak = self._max_files = self._calls = 0
        self._is_measuring = self._has_watcher = self._unmaps_files = False
        self._files = self._sizes()[2]
        self._restart_mark()

    def reset_peak(self) -> None:
        """Forget the peak so far, and watch the files until the next reading."""
        with self._lock:
            self._peak, self._max_files, self._is_measuring = 0, self._files, True
            self._calls += 1
            self._restart_mark()
            if not self._has_watcher:  # one lasts through many short calls
                threading.Thread(target=self._watch, name="umbel-ram", daemon=True).start()
                self._has_watcher = True

    def read(self) -> tuple[int, int]:
        """The bytes held now and at the peak, without mapped files."""
        with self._lock:
            self._is_measuring = False
            return self._sample(), self._peak

    def _watch(self) -> None:
        while True:
            is_fast = self._unmaps_files or self._calls == 1
            time.sleep(self._FAST_SECONDS if is_fast else self._SLOW_SECONDS)
            with self._lock:
                if not self._is_measuring:
                    self._has_watcher = False
                    return
                self._sample()

    def _sample(self) -> int:
        mark, resident, files = self._sizes()
        self._files, self._max_files = files, max(self._max_files, files)
        growth = files - self._files_at_restart
        if growth < -self._NOTABLE_BYTES:  # the mark holds an unknown amount of what is gone
            self._unmaps_files, peak = True, 0
        else:
            peak = mark - (self._max_files if growth > self._NOTABLE_BYTES else files)
        self._peak = max(self._peak, peak, resident - files)
        if abs(growth) > self._NOTABLE_BYTES:
            self._restart_mark()
        return resident - files

    def _restart_mark(self) -> None:
        os.write(self._clear_refs, b"5")  # see proc_pid_clear_refs(5)
        self._files_at_restart = self._files

    def _sizes(self) -> list[int]:
        """The mark, the resident size, and the mapped files' part of that."""
        match = self._FIELDS.search(os.pread(self._status, 8192, 0))
        if match is None:
            raise OSError("/proc/self/status has no high-water mark")
        return [int(kib) * 1024 for kib in match.groups()]


class SamplingGauge:
    """Samples from a thread, as Protea does, on systems with no mark that can be reset."""

    _INTERVAL_SECONDS = 0.004

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._peak = 0
        self._resting = threading.Event()
        self._sampler: threading.Thread | None = None

    def reset_peak(self) -> None:
        """Forget the peak so far, and sample until the next reading."""
        self.read()
        self._peak = 0
        self._resting.clear()
        self._sampler = threading.Thread(target=self._watch, name="umbel-ram", daemon=True)
        self._sampler.start()

    def read(self) -> tuple[int, int]:
        """The bytes held now, and at the highest sample."""
        self._resting.set()
        if self._sampler:
            self._sampler.join()
        return self._sample(), self._peak

    def _watch(self) -> None:
        while not self._resting.wait(self._INTERVAL_SECONDS):
            self._sample()

    def _sample(self) -> int:
        now = held_bytes(self._process)
        self._peak = max(self._peak, now)
        return now


def held_bytes(process: psutil.Process) -> int:
    """A process's resident memory, without mapped files where the system tells them apart."""
    with suppress(OSError):
        if sizes := _HELD.findall(Path(f"/proc/{process.pid}/status").read_bytes()):
            return 1024 * sum(map(int, sizes))
    return int(process.memory_info().rss)


def best_gauge() -> RamGauge:
    """The kernel's gauge if this system has one."""
    try:
        return KernelGauge()
    except OSError:
        return SamplingGauge()
