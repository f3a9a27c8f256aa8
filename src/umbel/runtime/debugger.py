"""What `--debug` must know of the process that it runs in. This imports nothing heavy."""

import os
import sys

_HASH_SEED = "PYTHONHASHSEED"


def has_ide_debugger() -> bool:
    """Whether the debugger of VS Code or of PyCharm is attached. A Jupyter kernel only loads it."""
    pydevd = sys.modules.get("pydevd")
    return bool(pydevd and getattr(pydevd, "get_global_debugger", lambda: None)())


def hashes_like_a_worker() -> bool:
    """Whether a set of strings has the order here that it would have in an engine or a worker."""
    return _HASH_SEED in os.environ


def restart_to_hash_like_a_worker() -> None:
    """Run this command again with the workers' seed for hashes, which Python reads as it starts.

    The process keeps its id and its terminal. A debugger would be lost, so under one, this returns.
    """
    is_debugged = sys.gettrace() or has_ide_debugger() or "bdb" in sys.modules
    is_command = sys.orig_argv[1 - len(sys.argv) :] == sys.argv[1:]  # and no call from a program
    if is_command and not (hashes_like_a_worker() or is_debugged or sys.platform == "win32"):
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_HASH_SEED: "0"}
        )
