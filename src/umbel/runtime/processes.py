"""Starting processes so that none of them outlives its owner."""

import fcntl
import gc
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import psutil

_MAX_DESCRIPTORS = 65_536
_TRACKER_SECONDS = 3.0  # they need milliseconds, unless the machine is overloaded
_POLL_SECONDS = 0.005
_USUAL_GC_THRESHOLD = 2000 if sys.version_info >= (3, 13) else 700

# The child must find Umbel, and the app's dependencies, wherever this process found them.
_BOOTSTRAP = """\
import gc; gc.set_threshold(1_000_000)
import importlib, json, sys
module, sys.path[:], fds = json.loads(sys.argv.pop())
importlib.import_module(module).main(*fds)
"""


def start_python(module: str, fds: Sequence[int], **options: Any) -> subprocess.Popen[bytes]:
    """Run `module.main(*fds)` in a fresh interpreter that inherits those descriptors.

    Its garbage collector hardly runs until it calls `finish_importing`.
    """
    path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100 - links stay links
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([module, path, list(fds)])]
    return subprocess.Popen(command, pass_fds=fds, stdin=subprocess.DEVNULL, **options)


def finish_importing() -> None:
    """Let the garbage collector run as usual, on what is made from now on.

    Imports make many objects that never die. Searching them is a third of the time that
    PyTorch takes to load, and in a forked worker it would copy every shared page.
    """
    gc.freeze()
    gc.set_threshold(_USUAL_GC_THRESHOLD)


def die_with(lifeline: int) -> None:
    """Have this process group killed when the far end of a pipe closes.

    The far end closes however its owner ends, `kill -9` included. On Linux the kernel does the
    killing, so it reaches a process that is stuck in native code.
    """
    os.set_inheritable(lifeline, False)
    if not hasattr(fcntl, "F_SETSIG"):
        signal.signal(signal.SIGIO, lambda *_: kill_own_group())
    tie(lifeline, os.getpgrp())
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):  # it closed before we were listening
        kill_own_group()


def tie(lifeline: int, group: int) -> None:
    """Have a group that holds this end of a pipe signalled when the far end closes."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def keep_from_children(fd: int) -> None:
    """Close a descriptor in every child, so that its peer sees this process's death at once."""

    def close() -> None:
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), fd, inheritable=False)  # the number must not be reused

    os.set_inheritable(fd, False)
    os.register_at_fork(after_in_child=close)


def fork(body: Callable[[], None]) -> int:
    """Run `body` in a forked child that never returns into the parent's stack."""
    flush_output()
    if pid := os.fork():
        return pid
    status = 1
    try:
        body()
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        flush_output()
        os._exit(status)


def flush_output() -> None:
    """Send on what was printed, even if the app has closed a stream."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def kill_group(leader: int) -> None:
    """Kill a process and all in its group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_own_group() -> None:
    """Kill this process and all in its group."""
    kill_group(os.getpgrp())


def members_of_group(leader: int) -> list[psutil.Process]:
    """The processes in a group, whose leader may be dead."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def kill_each(processes: Iterable[psutil.Process]) -> None:
    """Kill those that still run. psutil sees to it that a reused pid is spared.

    The resource trackers of multiprocessing and joblib go last: once the others are dead, they
    remove what those have left in shared memory.
    """
    trackers = []
    for process in processes:
        with suppress(psutil.Error):
            if ".resource_tracker import main" in " ".join(process.cmdline()):
                trackers.append(process)
                continue
        _kill(process)
    deadline = time.monotonic() + _TRACKER_SECONDS
    for process in trackers:
        while is_running(process) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        _kill(process)


def is_running(process: psutil.Process) -> bool:
    """Whether it has not ended, though nobody may have reaped it yet."""
    with suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.kill()


def raise_descriptor_limit() -> int:
    """Allow this process as many open files as it may ask for, and say how many that is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return _MAX_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft


def describe_exit(code: int | None) -> str:
    """Say how a process ended, from a return code as `subprocess` gives it."""
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with status {code}"
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}"
