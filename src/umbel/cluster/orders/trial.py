"""Starts the app under an order's run config, in a scratch folder, before the order is accepted."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from umbel.cluster.app.ipc import (
    Ack,
    AppFinished,
    AppSetup,
    ClusterSnapshot,
    Dispatch,
    HostFailure,
    TermStart,
    Waiting,
)
from umbel.cluster.app.processes import AppLauncher, AppProcess
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.options import NodeOptions
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.records import CheckpointRecord, MeasuredLink
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError, UmbelError
from umbel.runs.disk import writing
from umbel.runs.extension import ENDS_EARLY, ExtensionRefusal, LoopChange
from umbel.units import format_seconds

_MAX_SECONDS = 600.0
_NEEDS_CLIENTS = ExtensionRefusal(
    "the app calls clients before its last loop, which a trial cannot do", can_force=True
)
_ENDS_EARLY = ExtensionRefusal(ENDS_EARLY)
_HAS_SCHEDULE = ExtensionRefusal(
    "the next round's message depends on the number of rounds, as with a schedule", can_force=True
)
_IS_ERRATIC = ExtensionRefusal(
    "the next round's message differs each time, so Umbel cannot check whether it depends on the "
    "number of rounds",
    can_force=True,
)


class _TrialProgress(NamedTuple):
    """How far the ServerApp has come in one trial."""

    changes: list[LoopChange]
    obstacle: ExtensionRefusal | None = None
    """What has kept it from its last loop."""
    message: str | None = None
    """The hash of the first message that its last loop would send."""


@dataclass(eq=False)
class AppTrial:
    """Calls no client, and changes nothing in the folder of the `present` run."""

    folder: NodeFolder
    present: NodeRunFolder

    def __post_init__(self) -> None:
        self.is_private = False
        """Whether the app has used differential privacy in the trial."""
        self.rounds: int | None = None
        """How many rounds the app's last loop has asked for, if it has come that far."""

    async def load(self, options: NodeOptions) -> None:
        """Import the ClientApp and the ServerApp, and raise the `UmbelError` of either."""
        async with self._engine(options):
            pass

    async def extend(
        self,
        before: NodeOptions,
        after: NodeOptions,
        checkpoint: CheckpointRecord,
        *,
        is_forced: bool,
    ) -> ExtensionRefusal | None:
        """Run the ServerApp up to its first new message, and judge it by the simulator's rules."""
        changes, obstacle, message = await self._run(after, checkpoint)
        if not is_forced and any(change.conflicts for change in changes):
            # Some values begin otherwise each time, whatever the run config.
            repeated = await self._run(before, checkpoint, stops_at_loop=True)
            erratic = {path for change in repeated.changes for path in change.conflicts}
            changes = [c._replace(conflicts=sorted({*c.conflicts} - erratic)) for c in changes]
        for change in changes:
            if refusal := change.refusal(is_forced=is_forced):
                return refusal
            self.rounds = change.rounds if change.is_last else None
        if obstacle or is_forced:
            return None if obstacle and obstacle.can_force and is_forced else obstacle
        # In place of the simulator's redo, which takes clients: would a longer run send the same?
        longer = _still_longer(before, after)
        if longer and message and (await self._run(longer, checkpoint)).message != message:
            repeats = (await self._run(after, checkpoint)).message == message
            return _HAS_SCHEDULE if repeats else _IS_ERRATIC
        return None

    async def _run(
        self, options: NodeOptions, checkpoint: CheckpointRecord, *, stops_at_loop: bool = False
    ) -> _TrialProgress:
        changes: list[LoopChange] = []
        async with self._engine(options, checkpoint) as engine:
            engine.send(TermStart(0, checkpoint, self._all_online(), 0, False, is_trial=True))
            while True:
                is_in_last_loop = bool(changes and changes[-1].is_last)
                match message := await engine.receive():
                    case LoopChange():
                        changes.append(message)
                        if message.refusal(is_forced=True) or (message.is_last and stops_at_loop):
                            return _TrialProgress(changes)
                        engine.send(Ack())
                    case CheckpointRecord() if is_in_last_loop:
                        engine.send(Ack())
                    case Dispatch(request=request) if is_in_last_loop and request:
                        return _TrialProgress(changes, message=request.sha256)
                    case Dispatch() | CheckpointRecord() | Waiting():
                        return _TrialProgress(changes, None if is_in_last_loop else _NEEDS_CLIENTS)
                    case AppFinished():
                        return _TrialProgress(changes, None if is_in_last_loop else _ENDS_EARLY)
                    case HostFailure():
                        raise RunError(message.text)
                    case UmbelError():
                        raise message

    @asynccontextmanager
    async def _engine(
        self, options: NodeOptions, checkpoint: CheckpointRecord | None = None
    ) -> AsyncIterator[AppProcess]:
        root = self.present.new_spool_file("trial")
        scratch = NodeRunFolder(root, options.run)
        setup = AppSetup(options, scratch, self.folder.me.partition)
        launcher = AppLauncher(setup, ClusterManifest.of(options), is_voter=False)
        try:
            self._fill(root, scratch, has_blobs=bool(checkpoint))
            async with asyncio.timeout(_MAX_SECONDS):
                engine = await launcher.spawn("engine")
                try:
                    yield engine
                finally:
                    await engine.kill()
        except TimeoutError:
            raise RunError(f"it has not begun after {format_seconds(_MAX_SECONDS)}") from None
        finally:
            launcher.close()
            self.is_private |= scratch.is_private
            shutil.rmtree(root, ignore_errors=True)

    def _fill(self, root: Path, scratch: NodeRunFolder, *, has_blobs: bool) -> None:
        with writing(root):
            root.mkdir(mode=0o700)
            scratch.prepare()
            if has_blobs:
                shutil.copytree(
                    self.present.blobs, scratch.blobs, copy_function=os.symlink, dirs_exist_ok=True
                )

    def _all_online(self) -> ClusterSnapshot:
        """The cluster with every node in reach, since an app may wait for them before its loop."""
        roster = self.folder.roster
        count, members = len(roster.names), frozenset(m.partition for m in roster.members)
        return ClusterSnapshot(
            names=roster.names,
            members=members,
            online=members,
            successors=frozenset(),
            mean_seconds=[0.0] * count,
            links=[MeasuredLink()] * count,
            train_seconds=[None] * count,
        )


def _still_longer(before: NodeOptions, after: NodeOptions) -> NodeOptions | None:
    """The options with the changed key raised as much again, or None if it is no number."""
    old, new = before.project.run_config, after.project.run_config
    for key, value in new.items():
        first = old[key]
        if value != first and isinstance(value, int | float) and isinstance(first, int | float):
            return after.for_run(after.run, after.project.overrides | {key: 2 * value - first})
    return None
