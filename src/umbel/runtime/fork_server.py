"""The fork server: a process that imports the app once, and forks the processes that run it.

A fork shares the imported libraries and takes milliseconds, but it is only safe from a process that
has started no threads and no GPU. A process that runs the app soon has both. The fork server never
does. If its owner is killed, it gives its children a second to shut down, and then kills them.
"""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import psutil

from umbel.errors import UmbelError
from umbel.runtime.ipc import Channel, ChannelClosedError
from umbel.runtime.lifeline import die_with
from umbel.runtime.processes import (
    ProcessDiedError,
    describe_exit,
    finish_importing,
    fork,
    keep_from_children,
    kill_each,
    kill_group,
    run_and_exit,
    start_python,
)

_ORPHAN_GRACE_SECONDS = 1.0


class Preloaded(NamedTuple):
    """What a fork server's `preload` function returns, once it has made its imports."""

    child_main: Callable[..., None]
    """Runs in each child, with the argument and then the descriptors of `start_child`."""
    report: object = None
    """What `wait_until_ready` returns to the owner."""


class _ForkRequest(NamedTuple):
    argument: object
    has_lifeline: bool


class ForkServer:
    """The owner's handle on a fork server. One request is made at a time.

    Each request raises `ProcessDiedError` if the fork server has died.
    """

    def __init__(
        self, control: socket.socket, pid: int, wait: Callable[[], int], lifeline: int | None = None
    ) -> None:
        self._control = Channel(control.detach())
        self.pid = pid
        self._wait = wait
        self._lifeline = lifeline
        self._exit_code: int | None = None
        self._children: set[int] = set()
        self._is_ready = False
        self._report: Any = None

    @classmethod
    def fork(cls, preload: Callable[[], Preloaded]) -> Self:
        """Fork a fork server from this process, with all that it has imported."""
        ours, theirs = socket.socketpair()

        def serve() -> None:
            ours.close()
            _serve(Channel(theirs.detach()), preload)

        with theirs:
            pid = fork(serve)
        return cls(ours, pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    @classmethod
    def spawn(
        cls, preload: str, *arguments: object, dies_with_owner: bool = False, **options: Any
    ) -> Self:
        """Start a fork server in a fresh interpreter.

        Args:
            preload: The function that makes its imports, as "module:name". The owner need not
                be able to import it.
            arguments: The arguments of that function.
            dies_with_owner: Whether it is killed with its owner even while it imports. That takes
                a process group of its own.
            options: Further arguments for `subprocess.Popen`.
        """
        ours, theirs = socket.socketpair()
        fds, lifeline = [theirs.detach()], None
        if dies_with_owner:
            read_end, lifeline = os.pipe()
            fds.append(read_end)
            options["process_group"] = 0
        try:
            process = start_python(__name__, fds, **options)
        finally:
            for fd in fds:
                os.close(fd)
        server = cls(ours, process.pid, process.wait, lifeline)
        with suppress(ChannelClosedError):  # the first request reports its death
            server._control.send((preload, arguments))
        return server

    def wait_until_ready(self) -> Any:
        """Wait for the imports. Returns the report of `preload`, or raises its `UmbelError`."""
        if not self._is_ready:
            try:
                self._report, self._is_ready = self._control.receive(), True
            except ChannelClosedError:
                raise self._death() from None
        if isinstance(self._report, UmbelError):
            raise self._report
        return self._report

    def start_child(self, argument: object, fds: Sequence[int], lifeline: int | None = None) -> int:
        """Fork a child that leads a process group of its own, and return its pid.

        The group is killed when the `lifeline` closes or, without one, when the fork server ends.
        """
        request = _ForkRequest(argument, has_lifeline=lifeline is not None)
        pid = self._request(request, fds if lifeline is None else [*fds, lifeline])
        self._children.add(pid)
        return pid

    def reap(self, pid: int) -> int | None:
        """Wait until a dying child is gone. Returns its exit code, unless it is not this one's."""
        if pid not in self._children:
            return None
        self._children.remove(pid)
        return self._request(pid, [])

    def close(self) -> None:
        """Kill the fork server. A request that another thread has under way then fails."""
        if self._lifeline is not None:
            kill_group(self.pid)
            os.close(self._lifeline)
            self._lifeline = None
        if self._exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._join()
        with suppress(OSError):
            self._control.socket.shutdown(socket.SHUT_RDWR)
        self._control.close()

    def _request(self, request: _ForkRequest | int, fds: Sequence[int]) -> int:
        self.wait_until_ready()
        try:
            self._control.send(request, fds)
            return int(self._control.receive())
        except ChannelClosedError:
            raise self._death() from None

    def _death(self) -> ProcessDiedError:
        self._join()
        ending = describe_exit(self._exit_code)
        return ProcessDiedError(f"the process that imports the app {ending}")

    def _join(self) -> None:
        with suppress(ChildProcessError):  # the app may have reaped it
            if self._exit_code is None:
                self._exit_code = self._wait()


def main(control_fd: int, lifeline: int | None = None) -> None:
    """The entry point of a fork server in a fresh interpreter."""
    if lifeline is not None:
        die_with(lifeline)
    control = Channel(control_fd)
    with suppress(ChannelClosedError):
        preload, arguments = control.receive()
        run_and_exit(partial(_serve, control, partial(resolve_name(preload), *arguments)))


def _serve(control: Channel, preload: Callable[[], Preloaded]) -> None:
    keep_from_children(control.fileno())
    try:
        child_main, report = preload()
    except UmbelError as error:
        control.send(error)
        return
    finish_importing()
    os.setpgid(0, 0)  # until now it had no children, and could die with its owner's group
    lifelines: dict[int, int] = {}
    with suppress(OSError, ChannelClosedError):
        control.send(report)
        while True:
            fds, request = control.receive_fds(), control.receive()
            if isinstance(request, _ForkRequest):
                control.send(_fork_child(child_main, request, fds, lifelines))
            else:
                control.send(_reap(request, lifelines))
    _stop_orphans()


def _fork_child(
    child_main: Callable[..., None], request: _ForkRequest, fds: list[int], held: dict[int, int]
) -> int:
    """Fork one child. `held` has the write end of each lifeline that ties a child to us."""
    lifeline, write_end = (fds.pop(), None) if request.has_lifeline else os.pipe()

    def run_child() -> None:
        for fd in (write_end, *held.values()):
            if fd is not None:
                os.close(fd)
        os.setpgid(0, 0)  # so that whatever the app starts is stopped with this child
        die_with(lifeline)
        child_main(request.argument, *fds)

    pid = fork(run_child)
    with suppress(OSError):  # both sides do this, so it holds whichever runs first
        os.setpgid(pid, pid)
    for fd in (lifeline, *fds):
        os.close(fd)
    if write_end is not None:
        held[pid] = write_end
    return pid


def _reap(pid: int, held: dict[int, int]) -> int:
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if pid in held:
        os.close(held.pop(pid))
    return exit_code


def _stop_orphans() -> None:
    children, descendants = psutil.Process().children(), psutil.Process().children(recursive=True)
    for child in children:
        child.send_signal(signal.SIGINT)
    psutil.wait_procs(children, _ORPHAN_GRACE_SECONDS)
    kill_each(descendants)
