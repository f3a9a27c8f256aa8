"""A quiet process from which all workers are forked, the first and the replacements alike.

A fork shares the imported libraries and takes milliseconds, but is only safe from a process that
has started no threads and no GPU. The server soon has both. The nursery never does.

The workers die with the nursery, and it outlives a killed server just long enough to stop them in
good order.
"""

import importlib
import os
import pickle
import signal
import socket
import struct
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import psutil

from umbel.errors import RunError, UmbelError
from umbel.flower.app.loading import load_client_app
from umbel.flower.app.seeding import seed_everything
from umbel.flower.codec.spill import SpillFile
from umbel.runtime.fork_safety import obstacle_to_fork
from umbel.runtime.processes import (
    die_with,
    finish_importing,
    fork,
    kill_each,
    raise_descriptor_limit,
    start_python,
)
from umbel.simulation.pool.gpu.binding import VISIBLE_DEVICES, bind_to_gpu
from umbel.simulation.pool.worker.channel import ServerEnd, WorkerEnd
from umbel.simulation.pool.worker.main import WorkerSetup, serve

_NUMBER = struct.Struct("i")
_REQUEST = struct.Struct("i96s")  # with NVML's room for a UUID
_ORPHANS_SECONDS = 1.0
_LOAD_APP, _NEW_WORKER = -1, 0  # any other request is the pid of a worker to reap


class WorkerProcess(NamedTuple):
    """A worker process."""

    pid: int
    channel: ServerEnd
    spill: SpillFile


class WorkerLauncher:
    """The server's end. With `inherit`, the nursery is forked from this process, app and all.

    Otherwise it is a fresh interpreter, started with `options` as by `subprocess`, and each worker
    imports the app for itself.
    """

    def __init__(self, setup: WorkerSetup, *, inherit: bool, **options: Any) -> None:
        self._setup = setup
        self._options = options
        self.visible_devices: str | None = None
        """`CUDA_VISIBLE_DEVICES` as the app's import left it, after `with_app`."""
        self._start(inherit=inherit)

    @classmethod
    def with_app(cls, setup: WorkerSetup, **options: Any) -> Self:
        """A fresh interpreter that has imported the app, if it can still fork after that."""
        nursery = cls(setup, inherit=False, **options)
        try:
            nursery._control.sendall(_REQUEST.pack(_LOAD_APP, b""))
            verdict, nursery.visible_devices = _receive(nursery._control)
        except (OSError, struct.error):
            verdict = RunError("importing the app ended its process")
        if verdict is not None:
            nursery.close()
            if isinstance(verdict, UmbelError):
                raise verdict
            nursery._start(inherit=False)
        return nursery

    def new_worker(self, spill: SpillFile, gpu: str | None) -> WorkerProcess:
        """Start a worker that sees only the GPU with this UUID.

        If the nursery was killed, start another first.
        """
        channel, fds = ServerEnd.open()
        fds.append(os.dup(spill.fd))
        if (pid := self._ask(_NEW_WORKER, fds, gpu)) is None:
            self.close()
            self._start(inherit=False)
            pid = self._ask(_NEW_WORKER, fds, gpu)
        for fd in fds:
            os.close(fd)
        if pid is None:
            raise RunError("cannot start a worker: the system is out of memory or of processes")
        self._children.add(pid)
        return WorkerProcess(pid, channel, spill)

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
                self._interpreter = start_python(__name__, [theirs.fileno()], **self._options)
                self._pid = self._interpreter.pid
                _send(self._control, self._setup)

    def _run_forked(self, control: socket.socket) -> None:
        self._control.close()
        _run(self._setup, control)

    def _ask(self, request: int, fds: list[int], gpu: str | None = None) -> int | None:
        try:
            socket.send_fds(self._control, [_REQUEST.pack(request, (gpu or "").encode())], fds)
            return _receive_number(self._control)
        except (OSError, struct.error):
            return None


def main(control_fd: int) -> None:
    """The start of a nursery in a fresh interpreter."""
    control = socket.socket(fileno=control_fd)
    _run(_receive(control), control)


def _run(setup: WorkerSetup, control: socket.socket) -> None:
    raise_descriptor_limit()
    for module in setup.preload:
        with suppress(Exception):  # it is only a head start; a client that needs it will tell
            importlib.import_module(module)
    finish_importing()
    os.setpgid(0, 0)  # until now it had no workers, and could die with the server's group
    lifelines: dict[int, int] = {}
    with suppress(OSError):
        while (received := socket.recv_fds(control, _REQUEST.size, 4))[0]:
            pid, gpu = _REQUEST.unpack(received[0])
            if pid == _LOAD_APP:
                _send(control, (_load_app(setup), os.environ.get(VISIBLE_DEVICES)))
                continue
            if pid == _NEW_WORKER:
                uuid = gpu.rstrip(b"\0").decode()
                answer = _fork_worker(setup, control, received[1], uuid, lifelines)
            else:
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                os.close(lifelines.pop(pid))
            control.sendall(_NUMBER.pack(answer))
    _stop_orphans()


def _load_app(setup: WorkerSetup) -> str | UmbelError | None:
    """Import the app, and say what keeps this process from being its workers' nursery."""
    seed_everything(setup.seed, "import")
    try:
        obstacle = obstacle_to_fork(
            partial(load_client_app, setup.project), setup.project.directory
        )
    except UmbelError as error:
        return error
    finish_importing()
    return obstacle


def _fork_worker(
    setup: WorkerSetup, control: socket.socket, fds: list[int], gpu: str, lifelines: dict[int, int]
) -> int:
    theirs, ours = os.pipe()

    def become_worker() -> None:
        control.close()
        for fd in (ours, *lifelines.values()):
            os.close(fd)
        os.setpgid(0, 0)  # a group of its own, so that what a client starts is stopped with it
        die_with(theirs)
        if gpu:
            bind_to_gpu(gpu)
        *ends, spill = fds
        serve(setup, WorkerEnd(*ends), spill)

    pid = fork(become_worker)
    with suppress(OSError):  # both sides do this, so it holds whichever runs first
        os.setpgid(pid, pid)
    for fd in (theirs, *fds):
        os.close(fd)
    lifelines[pid] = ours
    return pid


def _stop_orphans() -> None:
    workers, family = psutil.Process().children(), psutil.Process().children(recursive=True)
    for worker in workers:
        worker.send_signal(signal.SIGINT)
    psutil.wait_procs(workers, _ORPHANS_SECONDS)
    kill_each(family)


def _send(connection: socket.socket, item: object) -> None:
    data = pickle.dumps(item)
    connection.sendall(_NUMBER.pack(len(data)) + data)


def _receive(connection: socket.socket) -> Any:
    return pickle.loads(connection.recv(_receive_number(connection), socket.MSG_WAITALL))


def _receive_number(connection: socket.socket) -> int:
    return int(_NUMBER.unpack(connection.recv(_NUMBER.size, socket.MSG_WAITALL))[0])
