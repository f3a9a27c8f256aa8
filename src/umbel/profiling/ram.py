"""This process's own memory: how much it holds now, and the most that it held."""

import ctypes
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

_HELD = re.compile(rb"\nRss(?:Anon|Shmem):\s*(\d+)")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)


def release_free_memory() -> None:
    """Hand the freed parts of the C heap back to the system, where the C library can."""
    if _malloc_trim:
        _malloc_trim(0)


def keep_free_memory() -> None:
    """From now on, have the C library reuse freed blocks, and hand them back only when told to."""
    if _malloc_trim and _mallopt:
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        _mallopt(_M_TRIM_THRESHOLD, 1 << 30)


class Gauge(Protocol):
    """Reads this process's memory."""

    def reset_peak(self) -> None:
        """Forget the peak so far."""

    def read(self) -> tuple[int, int]:
        """The bytes held now, and at the peak since the reset."""


class KernelGauge:
    """Linux's own high-water mark, which misses no peak however short."""

    _FIELDS = re.compile(rb"VmHWM:\s*(\d+).*?VmRSS:\s*(\d+).*?RssFile:\s*(\d+)", re.DOTALL)

    def __init__(self) -> None:
        self._clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self.reset_peak()
        self.read()

    def reset_peak(self) -> None:
        """Forget the peak so far."""
        os.write(self._clear_refs, b"5")  # see proc_pid_clear_refs(5)

    def read(self) -> tuple[int, int]:
        """The bytes held now and at the peak, without mapped files: workers share those."""
        match = self._FIELDS.search(os.pread(self._status, 8192, 0))
        if match is None:
            raise OSError("/proc/self/status has no high-water mark")
        peak, now, files = (int(kib) * 1024 for kib in match.groups())
        return now - files, peak - files


class SamplingGauge:
    """Protea's monitor thread, at a faster pace, for systems with no mark that can be reset."""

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


def best_gauge() -> Gauge:
    """The kernel's gauge if this system has one."""
    try:
        return KernelGauge()
    except OSError:
        return SamplingGauge()
