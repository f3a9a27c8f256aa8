"""Keeps a process from outliving its owner.

A lifeline is a pipe that nothing is ever written to. The owner holds the write end, which closes
however the owner ends, `kill -9` included. That kills the process group which holds the read end.
"""

import fcntl
import os
import select
import signal

from umbel.runtime.processes import kill_own_group


def die_with(lifeline: int) -> None:
    """Have this process's group killed when the write end of this pipe closes."""
    os.set_inheritable(lifeline, False)
    if not hasattr(fcntl, "F_SETSIG"):
        signal.signal(signal.SIGIO, lambda *_: kill_own_group())
    tie(lifeline, os.getpgrp())
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):  # it closed before the signal was set up
        kill_own_group()


def tie(lifeline: int, group: int) -> None:
    """Have a group that holds the read end of a pipe signalled when the write end closes.

    On Linux the signal is SIGKILL, so it also ends a process that is stuck in native code.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
