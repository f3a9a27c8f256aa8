"""The caller's end of an engine: starts its process, relays what it says, and stops it."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import psutil

from umbel.errors import RunError, UmbelError
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import describe_exit, kill_each, kill_group, start_python
from umbel.simulation.redo import RedoDiffersError

_INTERRUPT_GRACE_SECONDS = 3.0  # for the ServerApp's `finally` blocks
_EXIT_GRACE_SECONDS = 60.0  # for its `atexit` handlers, such as an experiment tracker's upload
_LONGEST_LINE_BYTES = 1 << 16

_Result = TypeVar("_Result")


class StartedEngine(Protocol):
    """What an engine's caller needs of its process. `subprocess.Popen` has all of it."""

    pid: int

    def poll(self) -> int | None:
        """The exit code, or None while the process runs."""

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit code, or raise `subprocess.TimeoutExpired`."""

    def send_signal(self, number: int, /) -> None:
        """Signal the process, unless it has ended."""


class EngineLauncher:
    """Starts each engine in a fresh interpreter."""

    interruption: int | None = None
    """A descriptor that interrupts the run, as Ctrl-C does, when it becomes readable."""

    def start(
        self, module: str, fds: list[int], output: int, directory: Path, environment: dict[str, str]
    ) -> StartedEngine:
        """Run `module.main(*fds)` in a process that leads its own group."""
        # A session of its own: Ctrl-C then reaches only us, and we stop the rest in good order.
        options = {"cwd": directory, "env": environment, "start_new_session": True}
        return start_python(module, fds, stdout=output, stderr=output, **options)


class EngineProcess(Generic[_Result]):
    """The engine's process, and the pipes to it.

    Args:
        module: The module whose `main` the process runs.
        result_type: The class of the engine's last message, unless that is an error.
        directory: Its working directory.
        threads: How many threads its numerical libraries get.
        folder: The run folder, in which its output is logged.
        claim: The descriptor of the lock on that folder.
        observer: Is given its output.
        on_event: Is given each of its other messages.
        launcher: Starts the process.
    """

    def __init__(
        self,
        module: str,
        result_type: type[_Result],
        directory: Path,
        threads: int,
        folder: RunFolder,
        claim: int,
        observer: Observer,
        on_event: Callable[[Any], None],
        launcher: EngineLauncher | None = None,
    ) -> None:
        self.is_ending = False
        """Whether the engine has sent its last message, or is being stopped."""
        self._launcher = launcher or EngineLauncher()
        self._result_type = result_type
        self._on_event = on_event
        self._folder = folder
        self._observer = observer
        self._unfinished_line = b""
        self._outcome: _Result | UmbelError | None = None
        self._events, their_events = Pipe()
        their_lifeline, self._lifeline = os.pipe()
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        self._process = self._launcher.start(
            "umbel.simulation.engine_start",
            [their_events.fileno(), their_lifeline, claim],
            their_output,
            directory,
            app_environment(os.environ, threads),
        )
        their_events.close()
        os.close(their_lifeline)
        os.close(their_output)
        self._sources: list[int] = [self._output, self._events.fileno()]
        self.send(module)

    def send(self, message: object) -> None:
        """Send the engine a message. If it has died, `follow` reports that."""
        with suppress(OSError):
            self._events.send(message)

    def follow(self) -> _Result:
        """Relay events and output until the engine has ended."""
        while self._outcome is None and self._events.fileno() in self._sources:
            if (fd := self._launcher.interruption) and fd in wait([fd, *self._sources]):
                raise KeyboardInterrupt
            self._relay(None)
        if not isinstance(self._outcome, RedoDiffersError):
            self._await_exit(_EXIT_GRACE_SECONDS)
        if self._outcome is None:
            code = self._process.poll()
            hint = "; the system may be out of memory" if code == -signal.SIGKILL else ""
            raise RunError(f"the process of the ServerApp {describe_exit(code)}{hint}")
        if isinstance(self._outcome, UmbelError):
            raise self._outcome
        return self._outcome

    def kill(self) -> None:
        """Kill the engine at once. `stop` must still be called."""
        kill_group(self._process.pid)

    def interrupt(self) -> None:
        """Pass on a Ctrl-C, and leave a script time to save its results. A second one ends that."""
        self.is_ending = True
        self._process.send_signal(signal.SIGINT)
        with suppress(RunError):
            self._await_exit(_EXIT_GRACE_SECONDS)

    def stop(self) -> None:
        """End whatever still runs: with SIGINT, and after a grace period with SIGKILL."""
        self.is_ending = True
        family: list[psutil.Process] = []
        try:
            if self._process.poll() is None:
                with suppress(psutil.Error):
                    family = psutil.Process(self._process.pid).children(recursive=True)
                self._process.send_signal(signal.SIGINT)
                with suppress(RunError):
                    self._await_exit(_INTERRUPT_GRACE_SECONDS)
        finally:
            os.close(self._lifeline)
            kill_group(self._process.pid)
            self._process.wait()
            self._events.close()
            with suppress(RunError):
                if self._outcome is None:
                    self._await_end_of_output()
            kill_each(family)
            with suppress(RunError):
                while self._relay_output():
                    pass
                self._show(b"\n" if self._unfinished_line else b"")
            os.close(self._output)

    def _await_end_of_output(self) -> None:
        """Give the fork server time to stop a dead engine's workers, which all hold this pipe."""
        deadline = time.monotonic() + _INTERRUPT_GRACE_SECONDS
        while self._output in self._sources and (seconds := deadline - time.monotonic()) > 0:
            if wait([self._output], seconds):
                self._relay_output()

    def _await_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._events.fileno() in self._sources:
                self._relay(deadline - time.monotonic())
                continue
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.01)
                return
            self._relay_output()

    def _relay(self, timeout: float | None) -> None:
        ready = wait(self._sources, timeout)
        if self._output in ready:
            self._relay_output()
        if self._events.fileno() in ready:
            try:
                event = self._events.recv()
            except (EOFError, OSError):
                self._sources.remove(self._events.fileno())
            else:
                self._handle(event)

    def _handle(self, event: object) -> None:
        if isinstance(event, (self._result_type, UmbelError)):
            self._outcome, self.is_ending = self._outcome or event, True
        else:
            self._on_event(event)

    def _relay_output(self) -> bool:
        """Pass on what the app has printed, and say whether there was any."""
        try:
            output = os.read(self._output, _LONGEST_LINE_BYTES)
        except BlockingIOError:
            return False
        if not output and self._output in self._sources:
            self._sources.remove(self._output)
        self._folder.add_log(output)
        self._show(output)
        return bool(output)

    def _show(self, output: bytes) -> None:
        lines, newline, rest = (self._unfinished_line + output).rpartition(b"\n")
        if len(rest) > _LONGEST_LINE_BYTES:
            lines, newline, rest = lines + newline + rest, b"\n", b""
        self._unfinished_line = rest
        if newline:
            self._observer.printed((lines + newline).decode(errors="replace"))
