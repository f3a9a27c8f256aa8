"""A quiet process from which all workers are forked, the first and the replacements alike.

A fork shares the imported libraries and takes milliseconds, but is only safe from a process that
has started no threads and no GPU. The server soon has both. The nursery never does.
"""

import importlib
import os
import pickle
import signal
import socket
import struct
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from umbel.errors import RunError
from umbel.workers.channel import ServerEnd, WorkerEnd
from umbel.workers.processes import die_with, fork, raise_descriptor_limit, start_python
from umbel.workers.service import Setup, serve

_NUMBER = struct.Struct("i")
_DESCRIPTORS_FOR_A_WORKER = 5
_NEW_WORKER = 0  # any other request is the pid of a worker to reap


class Newborn(NamedTuple):
    """A worker process. It dies, with all that it started, when `lifeline` is closed."""

    pid: int
    channel: ServerEnd
    lifeline: int


class Nursery:
    """The server's end. With `inherit`, the nursery is forked from this process, app and all.

    Otherwise it is a fresh interpreter, and each worker imports the app for itself.
    """

    def __init__(self, setup: Setup, *, inherit: bool) -> None:
        self._setup = setup
        self._start(inherit=inherit)

    def new_worker(self) -> Newborn:
        """Start a worker. If the nursery was killed, start another first."""
        channel, channel_fds = ServerEnd.open()
        their_lifeline, lifeline = os.pipe()
        fds = [their_lifeline, *channel_fds]
        if (pid := self._ask(_NEW_WORKER, fds)) is None:
            self.close()
            self._start(inherit=False)
            pid = self._ask(_NEW_WORKER, fds)
        for fd in fds:
            os.close(fd)
        if pid is None:
            raise RunError("cannot start a worker: the system is out of memory or of processes")
        self._children.add(pid)
        return Newborn(pid, channel, lifeline)

    def reap(self, pid: int) -> int | None:
        """Wait until a dying worker is gone, and give its return code if that can be had."""
        if pid not in self._children:
            return None
        self._children.remove(pid)
        return self._ask(pid, [])

    def close(self) -> None:
        """End the nursery."""
        self._control.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            if self._interpreter:
                self._interpreter.wait()
            else:
                os.waitpid(self._pid, 0)

    def _start(self, *, inherit: bool) -> None:
        self._children: set[int] = set()
        self._control, theirs = socket.socketpair()
        with theirs:
            if inherit:
                self._interpreter = None
                self._pid = fork(partial(self._run_forked, theirs))
            else:
                self._interpreter = start_python(__name__, [theirs.fileno()])
                self._pid = self._interpreter.pid
                setup = pickle.dumps(self._setup)
                self._control.sendall(_NUMBER.pack(len(setup)) + setup)

    def _run_forked(self, control: socket.socket) -> None:
        self._control.close()
        _run(self._setup, control)

    def _ask(self, request: int, fds: list[int]) -> int | None:
        try:
            socket.send_fds(self._control, [_NUMBER.pack(request)], fds)
            return _receive_number(self._control)
        except (OSError, struct.error):
            return None


def most_possible_workers() -> int:
    """How many workers the limit on open files allows, with half of it left to the app."""
    return max(1, raise_descriptor_limit() // 2 // _DESCRIPTORS_FOR_A_WORKER)


def main(control_fd: int) -> None:
    """The start of a nursery in a fresh interpreter."""
    control = socket.socket(fileno=control_fd)
    _run(pickle.loads(control.recv(_receive_number(control), socket.MSG_WAITALL)), control)


def _run(setup: Setup, control: socket.socket) -> None:
    for module in setup.preload:
        with suppress(Exception):  # it is only a head start; a client that needs it will tell
            importlib.import_module(module)
    while True:
        request, fds, _, _ = socket.recv_fds(control, _NUMBER.size, 4)
        if not request:
            return
        (pid,) = _NUMBER.unpack(request)
        if pid == _NEW_WORKER:
            answer = fork(partial(_become_worker, setup, control, *fds))
            with suppress(OSError):  # both sides do this, so it holds whichever runs first
                os.setpgid(answer, answer)
            for fd in fds:
                os.close(fd)
        else:
            answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        control.sendall(_NUMBER.pack(answer))


def _become_worker(setup: Setup, control: socket.socket, lifeline: int, *channel: int) -> None:
    control.close()
    os.setpgid(0, 0)  # a group of its own, so that what a client starts is stopped with it
    die_with(lifeline)
    serve(setup, WorkerEnd(*channel))


def _receive_number(connection: socket.socket) -> int:
    return int(_NUMBER.unpack(connection.recv(_NUMBER.size, socket.MSG_WAITALL))[0])
