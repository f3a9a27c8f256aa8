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
from contextlib import suppress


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


def flush_files() -> None:
    """Flush the files that the app has left open."""
    for item in gc.get_objects():  # which leaves out what was frozen before the fork
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
