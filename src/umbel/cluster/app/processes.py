"""The node's handles on the processes in which its app runs. None of them outlives the node."""

import asyncio
import importlib.metadata
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from umbel.cluster.app.ipc import AppSetup, ImportPlan, Role
from umbel.cluster.state.manifest import ClusterManifest, flower_minor, source_digests
from umbel.errors import RunError, UmbelError
from umbel.runtime.environment import app_environment
from umbel.runtime.fork_server import ForkServer
from umbel.runtime.ipc import AsyncChannel, ChannelClosedError
from umbel.runtime.processes import ProcessDiedError, describe_exit
from umbel.units import format_some

_T = TypeVar("_T")


class AppLauncher:
    """Starts the node's worker and engine from a fork server, which it replaces if that dies."""

    def __init__(self, setup: AppSetup, manifest: ClusterManifest, *, is_voter: bool) -> None:
        self._setup = setup
        self._manifest = manifest
        is_unseeded = setup.options.seed is None
        # A voter has two processes, so it is worth one more import to learn what they can share.
        self._plan = ImportPlan(is_voter or not is_unseeded, is_unseeded)
        self._server: ForkServer | None = None
        self._lock = asyncio.Lock()

    async def spawn(self, role: Role) -> "AppProcess":
        """Start a process, and wait until it has imported its part of the app."""
        self._refuse_changed_code()
        ours, theirs = socket.socketpair()
        their_lifeline, lifeline = os.pipe()
        channel = AsyncChannel(*await asyncio.open_unix_connection(sock=ours))
        process = AppProcess(self, lifeline, channel)
        try:
            with theirs, open(their_lifeline, "rb"):  # noqa: PTH123
                process.pid = await self._fork(role, theirs.fileno(), their_lifeline)
            if isinstance(first_message := await process.receive(), UmbelError):
                raise first_message
        except BaseException:
            await process.kill()
            raise
        return process

    async def reap(self, pid: int) -> int | None:
        """Wait until a dying process is gone. Returns its exit code, if that can be had."""
        async with self._lock:
            with suppress(ProcessDiedError):
                return await self._await(partial(self._server.reap, pid)) if self._server else None
        return None

    def close(self) -> None:
        """Kill the fork server."""
        if server := self._server:
            self._server = None
            server.close()

    def _refuse_changed_code(self) -> None:
        present = source_digests(self._setup.options.project)
        sources = self._manifest.sources
        changed = [name for name, digest in sources.items() if present.get(name) != digest]
        if flower_minor() != self._manifest.flower:
            changed.append("the version of Flower")
        if importlib.metadata.version("umbel") != self._manifest.version.umbel:
            changed.append("the version of Umbel")
        if changed:
            raise RunError(
                f"{format_some(changed)} has changed while this node ran; start it again"
            )

    async def _fork(self, role: Role, channel_fd: int, lifeline: int) -> int:
        def start_child(server: ForkServer) -> Callable[[], int]:
            return partial(server.start_child, role, [channel_fd], lifeline)

        async with self._lock:
            if self._server:
                with suppress(ProcessDiedError):
                    return await self._await(start_child(self._server))
            return await self._await(start_child(await self._start_server()))

    async def _start_server(self) -> ForkServer:
        self.close()
        server = self._server = ForkServer.spawn(
            "umbel.cluster.app.fork_server_start:preload",
            self._setup,
            self._plan,
            dies_with_owner=True,
            stdout=2,
            cwd=self._setup.options.project.directory,
            env=app_environment(os.environ, self._setup.options.threads),
        )
        suitable: ImportPlan = await self._await(server.wait_until_ready)
        if self._plan.imports_app and not suitable.imports_app:
            self._plan = suitable
            return await self._start_server()
        return server

    async def _await(self, request: Callable[[], _T]) -> _T:
        """Make a blocking request of the fork server, without holding up the event loop."""
        try:
            return await asyncio.to_thread(request)
        except BaseException:
            self.close()  # after a cancellation, its answer would be taken for the next request's
            raise


class AppProcess:
    """The node's worker, or its engine."""

    def __init__(self, launcher: AppLauncher, lifeline: int, channel: AsyncChannel) -> None:
        self.pid = 0
        self.send = channel.send
        self._launcher = launcher
        self._lifeline: int | None = lifeline
        self._channel = channel

    @property
    def is_alive(self) -> bool:
        """False once the process is known to have ended."""
        return self._channel.is_open

    async def receive(self) -> Any:
        """Wait for the process's next message. Raises `ProcessDiedError` if it has ended."""
        with suppress(ChannelClosedError):
            return await self._channel.receive()
        code = await self.kill()
        hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
        raise ProcessDiedError(f"the app's process {describe_exit(code)}{hint}")

    def interrupt(self) -> None:
        """Make the worker abandon the call that it is running."""
        with suppress(ProcessLookupError):
            if self.is_alive:
                os.kill(self.pid, signal.SIGINT)

    async def kill(self) -> int | None:
        """Kill the process and all that it has started. Returns its exit code, if known."""
        if self._lifeline is None:
            return None
        os.close(self._lifeline)
        self._lifeline = None
        self._channel.close()
        return await asyncio.shield(self._launcher.reap(self.pid)) if self.pid else None
