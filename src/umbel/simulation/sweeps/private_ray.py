"""Keeps one private Ray cluster for all runs of a sweep, in a process of its own."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from umbel.errors import RunError, UmbelError
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import keep_from_children, kill_group, start_python
from umbel.simulation.pool.ray.connection import connected, variables_to_join

_SHUTDOWN_SECONDS = 60.0


@contextmanager
def private_ray(cores: int) -> Iterator[dict[str, str]]:
    """Start the cluster. Yields the environment variables with which an engine joins it."""
    ours, theirs = Pipe()
    with theirs:
        environment = app_environment(os.environ, 1)
        process = start_python(__name__, [theirs.fileno()], env=environment, start_new_session=True)
    try:
        try:
            ours.send(cores)
            answer = ours.recv()
        except (EOFError, OSError):
            answer = RunError("cannot start Ray: its process has ended")
        if isinstance(answer, UmbelError):
            raise answer
        yield answer
    finally:
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SHUTDOWN_SECONDS)
        kill_group(process.pid)
        process.wait()


def main(fd: int) -> None:
    """Hold the cluster until the sweep's end of the pipe closes, however the sweep ends."""
    keep_from_children(fd)
    sweep = Connection(fd)
    with suppress(EOFError, OSError):
        try:
            with connected(None, sweep.recv()):
                sweep.send(variables_to_join())
                sweep.recv()
        except UmbelError as error:
            sweep.send(error)
