"""What this process is allowed to use: CPU affinity, cgroup limits and free memory."""

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

DEFAULT_SHARE_OF_MEMORY = 0.9
"""Of what is free, for a run that is given no budget."""

_SELF = Path("/proc/self")
_VMSTAT = Path("/proc/vmstat")


class OomKills:
    """Follows the kernel's count of the processes that it has killed for lack of memory."""

    def __init__(self) -> None:
        self._count = _oom_kill_count()
        self._rose_at = -math.inf

    def any_since(self, moment: float) -> bool | None:
        """Whether there may have been one since a `time.monotonic()`. None if it does not tell.

        A kill is dated to the first call of this method that sees it.
        """
        if (count := _oom_kill_count()) is None:
            return None
        if count != self._count:
            self._count, self._rose_at = count, time.monotonic()
        return self._rose_at >= moment


def usable_cores(proc: Path = _SELF) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups("cpu", proc):
        quota_and_period = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        match quota_and_period:
            case [quota, period] if quota.isdigit():  # no limit is "max" or "-1"
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def usable_memory_bytes(proc: Path = _SELF) -> int:
    """The memory that can still be taken, without swapping or breaking a cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups("memory", proc):
        stat = _words(group / "memory.stat")
        counters = dict(zip(stat[::2], stat[1::2], strict=False))
        droppable = sum(
            int(counters.get(f"total_{name}", counters.get(name, 0)))
            for name in ("active_file", "inactive_file")
        )
        for limit_file, use_file in (
            ("memory.max", "memory.current"),
            ("memory.high", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            match _words(group / limit_file) + _words(group / use_file):
                case [limit, use] if limit.isdigit():
                    limits.append(int(limit) - max(0, int(use) - droppable))
    return max(0, min(limits))


def _oom_kill_count() -> str | None:
    words = _words(_VMSTAT)
    return dict(zip(words[::2], words[1::2], strict=False)).get("oom_kill")


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """This process's cgroup and all above it, in v1 and v2: a limit on any of them binds."""
    memberships = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in _lines(proc / "cgroup"))
        for name in names.split(",")
    }
    for line in _lines(proc / "mountinfo"):
        fields = line.split(" ")
        root, mount_point = _unescape(fields[3]), _unescape(fields[4])
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem == "cgroup2":
            own = memberships.get("")
        elif filesystem == "cgroup" and controller in options:
            own = memberships.get(controller)
        else:
            continue
        inside = own.relative_to(root) if own and own.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, level) for level in (inside, *inside.parents))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
