"""The process in which the ServerApp runs.

It is a fresh interpreter, so the app's modules, Flower's patches and the seeds never touch the
caller's, and the fork server can be forked from it before any thread exists.
"""

import atexit
import gc
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, Protocol

from umbel.errors import UmbelError
from umbel.runs.events import Notice
from umbel.runtime.lifeline import die_with
from umbel.runtime.processes import keep_from_children, prepare_output
from umbel.runtime.shutdown import flush_files
from umbel.simulation.objects import UnpickledApps
from umbel.simulation.shared_files import log_opened_files
from umbel.simulation.simulator import Simulator


class _Pipe(Protocol):
    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any: ...


class Supervisor:
    """The engine's end of its pipe to the caller."""

    def __init__(self, connection: _Pipe) -> None:
        self._connection = connection
        self._lock = threading.RLock()

    def emit(self, event: object) -> None:
        """Send the caller a message. Safe from any thread."""
        with self._lock:
            self._connection.send(event)

    def receive(self) -> Any:
        """Wait for the caller's next message."""
        return self._connection.recv()


def main(events_fd: int, lifeline: int, claim: int) -> None:
    """Run the simulation that the supervisor asks for, and send it the result or the error."""
    serve(simulate, events_fd, lifeline, claim)


def simulate(supervisor: Supervisor) -> object:
    """Run the simulation that the supervisor asks for, and return its result."""
    settings, folder, resume_point = supervisor.receive()
    simulator = Simulator(settings, folder, resume_point, supervisor.emit)
    if settings.pickled_apps is None:
        return simulator.run()
    apps = UnpickledApps(
        settings.pickled_apps, lambda text: supervisor.emit(Notice(round=0, text=text))
    )
    return replace(simulator.run(apps.load), changed_variables=apps.changes())


JOB = simulate
"""What an `InlineEngine` runs in place of `main`."""


def serve(job: Callable[[Supervisor], object], events_fd: int, lifeline: int, claim: int) -> None:
    """Make this process an engine, and send the supervisor what `job` returns, or its error."""
    die_with(lifeline)
    keep_from_children(events_fd)
    keep_from_children(claim)  # no other run gets the folder until this process is gone
    signal.signal(signal.SIGINT, signal.default_int_handler)
    prepare_output()
    log_opened_files()
    atexit.register(finish_quickly)  # so it runs after the app's own handlers
    supervisor = Supervisor(Connection(events_fd))
    try:
        supervisor.emit(job(supervisor))
    except (UmbelError, KeyboardInterrupt) as error:
        # Python would wait for threads that the app had no chance to stop, such as a workflow's.
        vars(threading)["_shutdown"] = lambda: None
        if isinstance(error, UmbelError):
            supervisor.emit(error)


def finish_quickly() -> None:
    """Spare Python's last collection, which with PyTorch loaded takes a third of a second.

    It would have closed the files that the app has left open, so those are flushed here.
    """
    gc.unfreeze()
    flush_files()
    gc.freeze()
