"""Reads the CPU and memory limits that Linux cgroups put on this process, as in a container."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

SELF = Path("/proc/self")


def core_quotas(proc: Path = SELF) -> Iterator[int]:
    """The number of cores that each CPU quota allows, rounded up."""
    for group in _cgroups("cpu", proc):
        quota_and_period = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        match quota_and_period:
            case [quota, period] if quota.isdigit():  # no limit is "max" or "-1"
                yield math.ceil(int(quota) / int(period))


def unused_bytes(proc: Path = SELF) -> Iterator[int]:
    """How much memory is left under each limit. The page cache counts as free."""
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
                    yield int(limit) - max(0, int(use) - droppable)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """This process's cgroup folder and its ancestors, in v1 and v2. All their limits apply."""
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
    """`mountinfo` writes a space in a path as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
