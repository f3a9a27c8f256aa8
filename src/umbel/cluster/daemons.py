"""Starts a program in the background, such that it cannot outlive the process that started it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from umbel.runtime.lifeline import tie


def start_daemon(
    command: Sequence[object], log: IO[Any], environment: Mapping[str, str] | None = None
) -> tuple["subprocess.Popen[bytes]", int]:
    """Run a command in a process group of its own, with its output in `log`.

    Returns the process and its lifeline: a descriptor whose closing kills the whole group.
    """
    theirs, lifeline = os.pipe()
    try:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[theirs],
            process_group=0,
        )
        tie(theirs, process.pid)
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(theirs)
    return process, lifeline
