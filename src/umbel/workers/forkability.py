"""Whether a process that has imported an app may still be forked."""

import fcntl
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

# Arrow's allocator starts this thread on import, and restarts it after a fork by itself.
_FORK_AWARE_THREADS = {"jemalloc_bg_thd"}


def open_descriptors() -> set[int]:
    """The descriptors that this process has open."""
    found = set()
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the one through which the folder was listed
            os.fstat(int(entry.name))
            found.add(int(entry.name))
    return found


def obstacle_to_fork(descriptors_before: set[int]) -> str | None:
    """What the app's import did that a forked worker could not safely inherit, if anything."""
    if sys.platform != "linux":
        return "this system's libraries are not safe across a fork"
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        return "importing the app starts CUDA"
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            name = (task / "comm").read_text(errors="replace").strip()
            if int(task.name) != os.getpid() and name not in _FORK_AWARE_THREADS:
                return "importing the app starts threads"
    # Workers would share one read position in a file, or one connection. A log does no harm.
    for fd in open_descriptors() - descriptors_before:
        is_log = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND and stat.S_ISREG(os.fstat(fd).st_mode)
        if not is_log:
            return f"importing the app leaves {Path(f'/proc/self/fd/{fd}').readlink()} open"
    return None
