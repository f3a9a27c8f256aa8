"""What this process is allowed to use: CPU affinity, cgroup limits and free memory."""

import os
from pathlib import Path

import psutil

from umbel.cgroups import SELF, core_quotas, unused_bytes

DEFAULT_SHARE_OF_MEMORY = 0.9
"""Of what is free, for a run that is given no budget."""


def usable_cores(proc: Path = SELF) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *core_quotas(proc)])


def usable_memory_bytes(proc: Path = SELF) -> int:
    """The memory that can still be taken, without swapping or breaking a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *unused_bytes(proc)]))
