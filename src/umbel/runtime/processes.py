"""Starts, forks and kills processes."""

import faulthandler
import gc
import io
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from umbel.errors import RunError

_MAX_DESCRIPTORS = 65_536
_TRACKER_SECONDS = 3.0  # resource trackers need milliseconds, unless the machine is overloaded
_POLL_SECONDS = 0.005
_USUAL_GC_THRESHOLD = 2000 if sys.version_info >= (3, 13) else 700

# The child must find Umbel, and the app's dependencies, wherever this process found them.
_BOOTSTRAP = """\
import gc; gc.set_threshold(1_000_000)
import importlib, json, sys
module, sys.path[:], fds = json.loads(sys.argv.pop())
importlib.import_module(module).main(*fds)
"""


class ProcessDiedError(RunError):
    """One of Umbel's own processes has ended unexpectedly. The message says how."""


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
    if not (pid := os.fork()):
        run_and_exit(body)
    return pid


def run_and_exit(body: Callable[[], None]) -> NoReturn:
    """Run `body`, and end the process without running exit handlers or waiting for threads."""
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
    """Flush stdout and stderr, even if the app has closed one of them."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def prepare_output() -> None:
    """Pass on each printed line at once, and print a traceback on a segmentation fault."""
    faulthandler.enable(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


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
    """Kill the processes that still run. psutil spares one whose pid has been reused.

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
    """Whether a process is still running. A zombie is not, unless it has live threads."""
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
