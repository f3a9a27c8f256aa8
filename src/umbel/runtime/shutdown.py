"""Shuts down a forked process in good order, since it cannot simply let Python exit.

Python's own exit would also undo what the worker only inherited, such as a temporary folder that
the server and the other workers still use. So only the worker's own handlers are run.
"""

import atexit
import gc
import io
import logging
import signal
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def drop_inherited_exit_handlers() -> None:
    """Forget the exit handlers that came with the fork. The parent will run them."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def shut_down() -> None:
    """Stop pools, run exit handlers and flush files, as Python would."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    flush_files()  # first, since the rest may take longer than the worker is given
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        with suppress(Exception):
            handler()
    atexit._run_exitfuncs()
    if util := sys.modules.get("multiprocessing.util"):
        util._exit_function()
    logging.shutdown()
    flush_files()


def watch_frozen_files() -> Iterable[Any]:
    """Collect the open files that `gc.freeze` hides from `shut_down` from now on.

    Unfreezing would find them too, but would copy each page that the process shares.
    """
    files, freeze = weakref.WeakSet[Any](), gc.freeze

    def note_files_and_freeze() -> None:
        files.update(_open_files())
        freeze()

    vars(gc)["freeze"] = note_files_and_freeze
    return files


def flush_files(frozen: Iterable[Any] = ()) -> None:
    """Flush the files that the app has left open, and those from `watch_frozen_files`."""
    for file in (*_open_files(), *frozen):
        with suppress(OSError, ValueError):
            file.flush()


def _open_files() -> list[Any]:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [item for item in gc.get_objects() if type(item) in kinds]  # but not the frozen ones
