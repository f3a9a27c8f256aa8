"""Starts the engines of a sweep's runs, where that is safe as forks of one warm process."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from umbel.runtime.environment import app_environment
from umbel.runtime.fork_server import ForkServer
from umbel.runtime.processes import ProcessDiedError, is_running
from umbel.simulation.engine_process import EngineLauncher, StartedEngine
from umbel.simulation.settings import SimulationSettings

_PRELOAD = "umbel.simulation.sweeps.preload_start:preload"
_POLL_SECONDS = 0.002


class EngineServer:
    """The fork server of a sweep's engines. Unlike a `ForkServer`, it takes several threads."""

    def __init__(self, settings: SimulationSettings) -> None:
        self.obstacle: str | None = None
        """Why some imports, or all, are made again by each run."""
        self._settings = settings
        self._lock = threading.Lock()
        self._environment = app_environment(os.environ, settings.options.threads)
        self._server: ForkServer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        """Make the imports. If one of them does harm, begin again, and stop before it."""
        safe = None
        with suppress(ProcessDiedError):
            for _ in range(2):
                self._server = self._spawn(safe)
                safe, obstacle = self._server.wait_until_ready()
                if not obstacle:
                    return
                self.obstacle = obstacle
                self.close()
        self.close()

    def close(self) -> None:
        """End the fork server. Later engines start in fresh interpreters."""
        with self._lock:
            if self._server:
                self._server.close()
            self._server = None

    @property
    def memory_bytes(self) -> int:
        """What the fork server holds, most of which its engines share."""
        with suppress(psutil.Error):
            return psutil.Process(self._server.pid).memory_info().rss if self._server else 0
        return 0

    def fork(
        self, fds: list[int], output: int, environment: Mapping[str, str]
    ) -> StartedEngine | None:
        """Fork an engine, unless the server has ended or had other variables for its imports."""
        with self._lock, suppress(ProcessDiedError):
            if self._server and self._environment.items() <= environment.items():
                added = {k: v for k, v in environment.items() if k not in self._environment}
                return _ForkedEngine(self._server.start_child(added, [output, *fds], fds[1]), self)
        return None

    def reap(self, pid: int) -> int:
        """The exit code of an engine that has ended. It is lost if the server has died."""
        with self._lock, suppress(ProcessDiedError):
            if self._server and (code := self._server.reap(pid)) is not None:
                return code
        return -signal.SIGKILL

    def _spawn(self, safe: list[str] | None) -> ForkServer:
        project, seed = self._settings.project, self._settings.options.seed
        quiet: dict[str, Any] = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        return ForkServer.spawn(
            _PRELOAD,
            project,
            seed,
            safe,
            dies_with_owner=True,
            cwd=project.directory,
            env=self._environment,
            **quiet,
        )


class SweepLauncher(EngineLauncher):
    """Starts the engines of one run, with further environment variables.

    Args:
        server: Forks them, or with None, they start in fresh interpreters.
        variables: Are added to the environment.
        interruption: See `EngineLauncher`.
    """

    def __init__(
        self,
        server: EngineServer | None,
        variables: Mapping[str, str],
        interruption: int | None = None,
    ) -> None:
        self.interruption = interruption
        self._server = server
        self._variables = variables

    def start(
        self, module: str, fds: list[int], output: int, directory: Path, environment: dict[str, str]
    ) -> StartedEngine:
        """Fork the engine if that can be done, and otherwise start it as `umbel simulate` does."""
        environment = environment | dict(self._variables)
        forked = self._server and self._server.fork(fds, output, environment)
        return forked or super().start(module, fds, output, directory, environment)


class _ForkedEngine:
    """An engine that is the fork server's child, so that only the fork server can wait for it."""

    def __init__(self, pid: int, server: EngineServer) -> None:
        self.pid = pid
        self._process = psutil.Process(pid)  # it exists until it is reaped
        self._server = server
        self._exit_code: int | None = None

    def poll(self) -> int | None:
        if self._exit_code is None and not is_running(self._process):
            self._exit_code = self._server.reap(self.pid)
        return self._exit_code

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("the engine", timeout)
            time.sleep(_POLL_SECONDS)
        return code

    def send_signal(self, number: int, /) -> None:
        with suppress(psutil.Error):
            self._process.send_signal(number)
