"""What this process is allowed to use: CPU affinity, cgroup limits and free memory."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from umbel.cgroups import SELF, core_quotas, unused_bytes

DEFAULT_SHARE_OF_MEMORY = 0.9
"""The share of the free memory that a run takes if it is given no budget."""

_VMSTAT = Path("/proc/vmstat")


class OomKills:
    """Follows the kernel's count of the processes that it has killed for lack of memory."""

    def __init__(self) -> None:
        self._count = _oom_kill_count()
        self._rose_at = -math.inf

    def any_since(self, moment: float) -> bool | None:
        """Whether there may have been a kill since this `time.monotonic()`, or None if unknown.

        A kill is dated to the first call of this method that sees it.
        """
        if (count := _oom_kill_count()) is None:
            return None
        if count != self._count:
            self._count, self._rose_at = count, time.monotonic()
        return self._rose_at >= moment


def usable_cores(proc: Path = SELF) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *core_quotas(proc)])


def usable_memory_bytes(proc: Path = SELF) -> int:
    """The memory that can still be taken, without swapping or breaking a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *unused_bytes(proc)]))


def _oom_kill_count() -> str | None:
    with suppress(OSError):
        return dict(line.split() for line in _VMSTAT.read_text().splitlines()).get("oom_kill")
    return None
