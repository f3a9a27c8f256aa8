"""The node's handles on the processes in which its app runs. None of them outlives the node."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from umbel.cluster.app.ipc import LENGTH, AppSetup, Line, Ready, frame
from umbel.cluster.state.manifest import source_digests
from umbel.errors import RunError, UmbelError
from umbel.runtime.environment import app_environment
from umbel.runtime.processes import describe_exit, kill_group, start_python
from umbel.units import format_some

Role = Literal["worker", "engine"]


class ProcessDiedError(RunError):
    """A process of the app has ended unasked. The text says how."""


class AppLauncher:
    """The process from which the others are forked. It is replaced if it dies."""

    def __init__(self, setup: AppSetup, sources: Mapping[str, str], *, is_voter: bool) -> None:
        self._setup = setup
        self._sources = sources
        is_secret = setup.settings.seed is None
        # A voter has two processes, so it is worth one more import to learn what they can share.
        self._way = Ready(may_fork=is_voter or not is_secret, is_secret=is_secret)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = asyncio.Lock()

    async def spawn(self, role: Role) -> "AppProcess":
        """Start a process, and wait until it has imported its part of the app."""
        present = source_digests(self._setup.settings.project)
        if changed := [
            name for name, digest in self._sources.items() if present.get(name) != digest
        ]:
            raise RunError(
                f"{format_some(changed)} has changed while this node ran; start it again"
            )
        ours, theirs = socket.socketpair()
        their_lifeline, lifeline = os.pipe()
        child = AppProcess(self, lifeline, *await asyncio.open_unix_connection(sock=ours))
        try:
            with theirs, open(their_lifeline, "rb"):  # noqa: PTH123
                child.pid = await self._ask(role, [theirs.fileno(), their_lifeline])
            if isinstance(word := await child.receive(), UmbelError):
                raise word
        except BaseException:
            await child.kill()
            raise
        return child

    async def reap(self, pid: int) -> int | None:
        """Wait until a dying process is gone, and give its return code if that can be had."""
        with suppress(ProcessDiedError):
            return await self._ask(pid, []) if self._process else None
        return None

    def close(self) -> None:
        """End the host."""
        if process := self._process:
            self._process = None
            kill_group(process.pid)
            process.wait()
            os.close(self._lifeline)
            with suppress(OSError):
                self._line.socket.shutdown(socket.SHUT_RDWR)
            self._line.socket.close()

    async def _ask(self, request: str | int, fds: list[int]) -> int:
        async with self._lock:
            try:
                if fds and (not self._process or self._process.poll() is not None):
                    await self._start()
                self._line.send(request)
                if fds:
                    socket.send_fds(self._line.socket, [b"."], fds)
                return int(await asyncio.to_thread(self._line.receive))
            except (EOFError, OSError):
                code = self._process.wait() if self._process else None
                self.close()
                raise ProcessDiedError(
                    f"the process that imports the app {describe_exit(code)}"
                ) from None
            except BaseException:
                self.close()  # its answer would be taken for that of the next request
                raise

    async def _start(self) -> None:
        self.close()
        ours, theirs = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        self._line = Line(ours.detach())
        with theirs, open(their_lifeline, "rb"):  # noqa: PTH123
            self._process = start_python(
                "umbel.cluster.app.fork_server_main",
                [theirs.fileno(), their_lifeline],
                stdout=2,
                cwd=self._setup.settings.project.directory,
                env=app_environment(os.environ, self._setup.settings.threads),
                process_group=0,
            )
        self._line.send((self._setup, self._way))
        word: Ready | UmbelError = await asyncio.to_thread(self._line.receive)
        if isinstance(word, UmbelError):
            raise word
        if self._way.may_fork and not word.may_fork:
            self._way = word
            await self._start()


class AppProcess:
    """The worker, or the engine."""

    def __init__(
        self,
        host: AppLauncher,
        lifeline: int,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.pid = 0
        self._host = host
        self._lifeline: int | None = lifeline
        self._reader, self._writer = reader, writer

    @property
    def is_alive(self) -> bool:
        """As far as is known."""
        return self._lifeline is not None and not self._reader.at_eof()

    def send(self, note: object) -> None:
        """Send a note. If the process is dead, `receive` will tell."""
        if not self._writer.is_closing():
            self._writer.write(frame(note))

    async def receive(self) -> Any:
        """Wait for a note."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (EOFError, OSError):
            code = await self.kill()
        hint = "; the machine may be out of memory" * (code == -signal.SIGKILL)
        raise ProcessDiedError(f"the app's process {describe_exit(code)}{hint}")

    def interrupt(self) -> None:
        """Have the worker break off its call."""
        with suppress(ProcessLookupError):
            if self.is_alive:
                os.kill(self.pid, signal.SIGINT)

    async def kill(self) -> int | None:
        """End it, with all that it has started."""
        if self._lifeline is None:
            return None
        os.close(self._lifeline)
        self._lifeline = None
        self._writer.close()
        return await asyncio.shield(self._host.reap(self.pid)) if self.pid else None
