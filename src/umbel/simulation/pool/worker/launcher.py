"""Starts a pool's worker processes, the first ones and their replacements, from a fork server."""

import importlib
import os
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from umbel.errors import RunError
from umbel.flower.codec.spill import SpillFile
from umbel.runtime.fork_safety import import_and_check
from umbel.runtime.fork_server import ForkServer, Preloaded
from umbel.runtime.processes import ProcessDiedError, raise_descriptor_limit
from umbel.simulation.pool.gpu.binding import VISIBLE_DEVICES, bind_to_gpu
from umbel.simulation.pool.worker.channel import PoolEnd, WorkerEnd
from umbel.simulation.pool.worker.main import WorkerSetup, serve


class WorkerProcess(NamedTuple):
    """A worker that has just been started."""

    pid: int
    channel: PoolEnd
    spill: SpillFile


class WorkerLauncher:
    """Owns the fork server of a pool, and replaces it if it dies.

    A fork server that has not imported the app leaves that to each worker. `options` are those of
    `subprocess.Popen`, for a fork server in a fresh interpreter.
    """

    def __init__(self, setup: WorkerSetup, server: ForkServer | None, **options: Any) -> None:
        self.visible_devices: str | None = None
        """`CUDA_VISIBLE_DEVICES` as the app's import left it, after `importing_app`."""
        self._spawn = partial(ForkServer.spawn, f"{__name__}:preload", setup, **options)
        self._server = server or self._spawn()

    @classmethod
    def from_this_process(cls, setup: WorkerSetup, *, is_fork_safe: bool) -> Self:
        """Let the workers inherit the app that this process has imported, if that is safe."""
        return cls(setup, ForkServer.fork(partial(preload, setup)) if is_fork_safe else None)

    @classmethod
    def importing_app(cls, setup: WorkerSetup, **options: Any) -> Self:
        """Import the app in a fresh interpreter, and let the workers inherit it if that is safe."""
        server = ForkServer.spawn(f"{__name__}:preload_with_app", setup, **options)
        try:
            obstacle, visible_devices = server.wait_until_ready()
        except BaseException:
            server.close()
            raise
        if obstacle:
            server.close()
        launcher = cls(setup, None if obstacle else server, **options)
        launcher.visible_devices = visible_devices
        return launcher

    def new_worker(self, spill: SpillFile, gpu: str | None) -> WorkerProcess:
        """Start a worker that sees only the GPU with this UUID."""
        channel, fds = PoolEnd.open()
        try:
            return WorkerProcess(self._fork(gpu, [spill.fd, *fds]), channel, spill)
        except ProcessDiedError:
            raise RunError(
                "cannot start a worker: the system is out of memory or of processes"
            ) from None
        finally:
            for fd in fds:
                os.close(fd)

    def reap(self, pid: int) -> int | None:
        """Wait until a dying worker is gone. Returns its exit code, if that can be had."""
        with suppress(ProcessDiedError):
            return self._server.reap(pid)
        return None

    def close(self) -> None:
        """Kill the fork server, and with it any worker that is left."""
        self._server.close()

    def _fork(self, gpu: str | None, fds: list[int]) -> int:
        with suppress(ProcessDiedError):
            return self._server.start_child(gpu, fds)
        self._server.close()
        self._server = self._spawn()
        return self._server.start_child(gpu, fds)


def preload(setup: WorkerSetup) -> Preloaded:
    """In the fork server, import the slow libraries that every worker needs."""
    raise_descriptor_limit()
    for module in setup.preload:
        with suppress(Exception):  # a client that needs the module will report the error
            importlib.import_module(module)
    return Preloaded(partial(_worker_main, setup))


def preload_with_app(setup: WorkerSetup) -> Preloaded:
    """In the fork server, import those libraries and then the app."""
    worker_main = preload(setup).child_main
    load = partial(setup.pickled.prepare, setup.project) if setup.pickled else None
    obstacle = import_and_check(setup.project, setup.seed, load)
    return Preloaded(worker_main, (obstacle, os.environ.get(VISIBLE_DEVICES)))


def _worker_main(setup: WorkerSetup, gpu: str | None, spill_fd: int, *channel_fds: int) -> None:
    if gpu:
        bind_to_gpu(gpu)
    serve(setup, WorkerEnd(*channel_fds), spill_fd)
