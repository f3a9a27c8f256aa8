"""Imports the ClientApp once, and forks the worker and the engine from that.

So they share its memory, and a new one is there in milliseconds: a node that takes the role has
no PyTorch to import first. The steps are the simulator's, so that the random sources end up alike.

Without a seed, each process must import the app for itself, or all would share the draws of a
generator that the import has made. They then share only its largest libraries.
"""

import faulthandler
import importlib
import io
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from umbel.cluster.app import worker
from umbel.cluster.app.engine import Engine
from umbel.cluster.app.ipc import AppSetup, Line, Ready
from umbel.errors import UmbelError
from umbel.flower.app.loading import load_client_app
from umbel.flower.app.seeding import (
    random_state,
    restore_random_state,
    seed_everything,
    use_system_entropy,
    uses_system_entropy,
)
from umbel.flower.app.strategies import watch_for_noise
from umbel.runtime.fork_safety import obstacle_to_fork
from umbel.runtime.processes import die_with, finish_importing, fork, keep_from_children
from umbel.runtime.shutdown import drop_inherited_exit_handlers

_NICENESS = 5  # on a busy device, heartbeats must still go out
# These draw only from the global random sources, which each fork seeds anew from the system.
_LARGE_LIBRARIES = ("torch", "sklearn", "scipy", "pandas")


def main(control_fd: int, lifeline: int) -> None:
    """Serve the node: "worker" and "engine" ask for a process, and a pid for how that one ended."""
    die_with(lifeline)
    os.nice(_NICENESS)
    faulthandler.enable(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    control = Line(control_fd)
    keep_from_children(control_fd)
    setup, (preloads, is_secret, libraries) = control.receive()
    engine = Engine(setup)
    watch_for_noise(use_system_entropy)
    if is_secret:
        use_system_entropy()
    load = partial(_load, setup)
    try:
        obstacle = preloads and obstacle_to_fork(load, setup.settings.project.directory)
    except UmbelError as error:
        control.send(error)
        return
    for name in libraries:
        with suppress(ImportError):  # the app's own import will tell
            importlib.import_module(name)
    finish_importing()
    # Each fork would repeat the draws of a generator that the import has made.
    is_secret = uses_system_entropy()
    shared = () if obstacle else _large_libraries()
    control.send(Ready(not (obstacle or is_secret), is_secret, shared))
    prepare: Callable[[], None] | None = None if preloads else load
    with suppress(EOFError, OSError):
        while True:
            if isinstance(request := control.receive(), int):
                control.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            fds = socket.recv_fds(control.socket, 1, 2)[1]
            body = (
                partial(engine.run, prepare) if request == "engine" else partial(worker.run, setup)
            )
            control.send(fork(partial(_live, body, *fds)))
            for fd in fds:
                os.close(fd)
            # A fork moves the random sources, and the simulator's engine has made just one.
            prepare = prepare or partial(restore_random_state, random_state())


def _large_libraries() -> tuple[str, ...]:
    """Those that are imported, with their public packages."""
    names = (name.split(".") for name in sys.modules)
    return tuple(
        ".".join(parts)
        for parts in names
        if parts[0] in _LARGE_LIBRARIES and len(parts) <= 2 and not parts[-1].startswith("_")
    )


def _load(setup: AppSetup) -> None:
    seed_everything(setup.settings.seed or 0, "import")
    load_client_app(setup.settings.project)


def _live(body: Callable[[Line], None], line_fd: int, lifeline: int) -> None:
    os.setpgid(0, 0)
    die_with(lifeline)
    keep_from_children(line_fd)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    drop_inherited_exit_handlers()
    line = Line(line_fd)
    with suppress(EOFError, ConnectionError):
        try:
            body(line)
        except UmbelError as error:
            line.send(error)
