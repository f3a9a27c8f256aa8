"""The caller's side of a run: starts the engine, relays what it says, and clears up after it."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

import psutil

from umbel.errors import RESUMABLE, InputError, RuinedError, RunError, UmbelError
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import describe_exit, kill_each, kill_group, start_python
from umbel.simulation.event_log import Event, EventLog
from umbel.simulation.result import EngineResult
from umbel.simulation.resuming import Resumption, why_not_resumable
from umbel.simulation.settings import SimulationSettings

_INTERRUPT_GRACE_SECONDS = 3.0  # for the ServerApp's `finally` blocks
_EXIT_GRACE_SECONDS = 60.0  # for its `atexit` handlers, such as an experiment tracker's upload
_LONGEST_LINE_BYTES = 1 << 16


def supervise(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    resumption: Resumption,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run the engine to its end. No process of the run is left when this returns or raises."""
    journal = EventLog(folder, observer, resumption.round, settings.fleet)
    try:
        for notice in resumption.notices:
            journal.take(notice)
        engine = _Engine(settings, folder, claim, observer, journal)
        try:
            closing = engine.follow()
        finally:
            engine.stop()
            folder.tidy()
        folder.add_event("end", {"status": "done", "weights_sha256": closing.weights_sha256})
    except BaseException as error:
        if not (isinstance(error, InputError) and folder.discard_if_unused()):
            error.add_note(f"What the run did so far is in {folder.path}")
            if not isinstance(error, InputError | RuinedError) and not why_not_resumable(folder):
                vars(error)[RESUMABLE] = folder.path
            with suppress(RunError):  # a full disk must not hide the first error
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                folder.add_event("end", {"status": status, "error": str(error)})
        raise
    return tuple(journal.rounds), closing


class _Engine:
    def __init__(
        self,
        settings: SimulationSettings,
        folder: RunFolder,
        claim: int,
        observer: Observer,
        journal: EventLog,
    ) -> None:
        self._journal = journal
        self._folder = folder
        self._observer = observer
        self._unfinished_line = b""
        self._verdict: EngineResult | UmbelError | None = None
        self._events, their_events = Pipe()
        their_lifeline, self._lifeline = os.pipe()
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        # A session of its own: Ctrl-C then reaches only us, and we stop the rest in good order.
        self._process = start_python(
            "umbel.simulation.engine",
            [their_events.fileno(), their_lifeline, claim],
            stdout=their_output,
            stderr=their_output,
            cwd=settings.project.directory,
            env=app_environment(os.environ, settings.threads),
            start_new_session=True,
        )
        their_events.close()
        os.close(their_lifeline)
        os.close(their_output)
        self._orders = (settings, folder)
        self._sources: list[int] = [self._output, self._events.fileno()]

    def follow(self) -> EngineResult:
        """Relay events and output until the engine has ended."""
        with suppress(OSError):  # if it has died already, that is reported below
            self._events.send(self._orders)
        while self._verdict is None and self._events.fileno() in self._sources:
            self._relay(None)
        self._await_exit(_EXIT_GRACE_SECONDS)
        if self._verdict is None:
            code = self._process.poll()
            hint = "; the system may be out of memory" if code == -signal.SIGKILL else ""
            raise RunError(f"the process of the ServerApp {describe_exit(code)}{hint}")
        if isinstance(self._verdict, UmbelError):
            raise self._verdict
        return self._verdict

    def stop(self) -> None:
        """End whatever still runs, politely at first."""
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
                if self._verdict is None:
                    self._await_silence()
            kill_each(family)
            with suppress(RunError):
                while self._relay_output():
                    pass
                self._show(b"\n" if self._unfinished_line else b"")
            os.close(self._output)

    def _await_silence(self) -> None:
        """Let the nursery stop the workers of an engine that could not. They all hold this pipe."""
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

    def _handle(self, event: Event | EngineResult | UmbelError) -> None:
        if isinstance(event, EngineResult | UmbelError):
            self._verdict = event
        else:
            self._journal.take(event)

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
