"""Finds out whether runs that go at the same time pass data to each other through a file.

An app that keeps its clients' models in files, say, would read those of another run. So each
process of such a run logs the files that it writes, and those that it reads although they have
changed since the run began. That sees what Python opens, and not what a library's native code does.
"""

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

LOG_VARIABLE = "UMBEL_FILE_LOG"

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/null", "/dev/tty", "/dev/std", "/dev/urandom")
_LOG_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC


@cache
def log_opened_files() -> None:
    """From now on, log this process's files and its forks', if the environment names a log."""
    if not (log := os.environ.get(LOG_VARIABLE)):
        return
    began_ns, logged = Path(f"{log}.began").stat().st_mtime_ns, {(log, False)}

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        with suppress(OSError, ValueError, TypeError):
            path, flags = os.path.abspath(os.fsdecode(arguments[0])), arguments[2]  # noqa: PTH100
            reads = flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_CREAT)
            if path.startswith(_SYSTEM_FOLDERS) or "__pycache__" in path or (path, reads) in logged:
                return
            if reads and (os.stat(path).st_mtime_ns < began_ns or os.path.isdir(path)):  # noqa: PTH112, PTH116
                return
            logged.add((path, reads))
            fd = os.open(log, _LOG_FLAGS)
            os.write(fd, json.dumps([path, reads]).encode() + b"\n")
            os.close(fd)

    sys.addaudithook(on_event)


class FileLogs:
    """The logs of all runs that may have overlapped."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read_bytes: dict[int, int] = {}
        self._users: dict[str, set[int]] = defaultdict(set)
        self._readers: dict[str, set[int]] = defaultdict(set)

    def begin(self, run: int) -> dict[str, str]:
        """Make the log of a run that starts now, and return the variable that names it."""
        log = self._directory / str(run)
        log.touch()
        log.with_suffix(".began").touch()
        self._read_bytes[run] = 0
        return {LOG_VARIABLE: str(log)}

    def shared_file(self, ended: int | None = None) -> tuple[str, set[int]] | None:
        """A file that a run may have read from another, and all runs that may have read any."""
        for run, position in self._read_bytes.items():
            with (self._directory / str(run)).open("rb") as log:
                log.seek(position)
                lines = [line for line in log if line.endswith(b"\n")]
            self._read_bytes[run] += sum(map(len, lines))
            for path, reads in map(json.loads, lines):
                self._users[path].add(run)
                if reads:
                    self._readers[path].add(run)
        if ended is not None:
            del self._read_bytes[ended]
        shared = {path: runs for path, runs in self._readers.items() if len(self._users[path]) > 1}
        return (min(shared), set().union(*shared.values())) if shared else None
