"""Imports the ClientApp, and finds out whether the process is still safe to fork after that."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from umbel.flower.app.loading import is_apps_own, load_client_app
from umbel.flower.app.project import Project
from umbel.flower.app.seeding import seed_everything

# Arrow's allocator starts this thread on import, and restarts it after a fork by itself.
_FORK_AWARE_THREADS = {"jemalloc_bg_thd"}


def import_and_check(
    project: Project, seed: int, load: Callable[[], object] | None = None
) -> str | None:
    """Import the ClientApp. Returns why a fork could not safely inherit it, or None if it can.

    `load` stands in for the import of the app that the project names.
    """
    seed_everything(seed, "import")
    before, register = open_descriptors(), atexit.register
    callers: list[str] = []

    def note_and_register(*args: Any, **kwargs: Any) -> Any:
        callers.append(sys._getframe(1).f_code.co_filename)
        return register(*args, **kwargs)

    atexit.register = note_and_register
    try:
        (load or partial(load_client_app, project))()
    finally:
        atexit.register = register
    if any(is_apps_own(caller, project.directory) for caller in callers):
        return "importing the app registers an exit handler"
    return fork_obstacle(open_descriptors() - before)


def open_descriptors() -> set[int]:
    """The numbers of this process's open files."""
    found = set()
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the one through which the folder was listed
            os.fstat(int(entry.name))
            found.add(int(entry.name))
    return found


def fork_obstacle(new_descriptors: set[int]) -> str | None:
    """Why this process cannot safely fork after imports that opened these files, if it cannot."""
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
    if shared := new_descriptors - _log_descriptors():
        return f"importing the app leaves {Path(f'/proc/self/fd/{shared.pop()}').readlink()} open"
    return None


def _log_descriptors() -> set[int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    return {h.stream.fileno() for h in handlers if isinstance(h, logging.FileHandler) and h.stream}
