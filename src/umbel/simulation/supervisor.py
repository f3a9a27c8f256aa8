"""Runs in the caller's process: starts the engine, relays its events and output, and clears up."""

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
from umbel.simulation.redo import RedoDiffersError, ResumePoint, after_redo
from umbel.simulation.result import EngineResult
from umbel.simulation.resuming import why_not_resumable
from umbel.simulation.settings import SimulationSettings

_INTERRUPT_GRACE_SECONDS = 3.0  # for the ServerApp's `finally` blocks
_EXIT_GRACE_SECONDS = 60.0  # for its `atexit` handlers, such as an experiment tracker's upload
_LONGEST_LINE_BYTES = 1 << 16


def supervise(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    resume_point: ResumePoint,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run the engine to its end. No process of the run is left when this returns or raises."""
    try:
        rounds, result = _run_engines(settings, folder, claim, observer, resume_point)
        folder.add_event("end", {"status": "done", "weights_sha256": result.weights_sha256})
    except BaseException as error:
        if not (isinstance(error, InputError) and folder.discard_if_unused()):
            error.add_note(f"What the run did so far is in {folder.path}")
            if not isinstance(error, InputError | RuinedError) and not why_not_resumable(folder):
                vars(error)[RESUMABLE] = folder.path
            with suppress(RunError):  # a full disk must not hide the first error
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                folder.add_event("end", {"status": status, "error": str(error)})
        raise
    return rounds, result


def _run_engines(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    point: ResumePoint,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run one engine, or more if the check of a resume needs them."""
    has_started = False
    while True:
        event_log = EventLog(folder, observer, point, settings.fleet, has_started=has_started)
        for notice in point.notices:
            event_log.take(notice)
        engine = _EngineProcess(settings, folder, claim, observer, event_log)
        try:
            result = engine.follow(point)
            return tuple(event_log.rounds), result
        except RedoDiffersError as redo:
            point, has_started = after_redo(point, redo), True
        finally:
            engine.stop()
            folder.remove_partial_files()
        folder.rewind(point.round, is_trained=point.is_trained)


class _EngineProcess:
    """The engine's process, and the pipes to it."""

    def __init__(
        self,
        settings: SimulationSettings,
        folder: RunFolder,
        claim: int,
        observer: Observer,
        event_log: EventLog,
    ) -> None:
        self._event_log = event_log
        self._folder = folder
        self._observer = observer
        self._unfinished_line = b""
        self._outcome: EngineResult | UmbelError | None = None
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
            env=app_environment(os.environ, settings.options.threads),
            start_new_session=True,
        )
        their_events.close()
        os.close(their_lifeline)
        os.close(their_output)
        self._job = (settings, folder)
        self._sources: list[int] = [self._output, self._events.fileno()]

    def follow(self, point: ResumePoint) -> EngineResult:
        """Relay events and output until the engine has ended."""
        with suppress(OSError):  # if it has died already, that is reported below
            self._events.send((*self._job, point))
        while self._outcome is None and self._events.fileno() in self._sources:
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

    def stop(self) -> None:
        """End whatever still runs: with SIGINT, and after a grace period with SIGKILL."""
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

    def _handle(self, event: Event | EngineResult | UmbelError) -> None:
        if isinstance(event, EngineResult | UmbelError):
            self._outcome = event
        else:
            self._event_log.take(event)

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
