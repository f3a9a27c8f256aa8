"""Runs an app with a set number of clients a round, until it reaches a target."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.errors import RESUMABLE, InputError, UmbelError
from umbel.planning.results import Pilot, Speedup
from umbel.runs.events import Failure, Notice, Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runs.target import Target, TargetProgress
from umbel.simulation.engine_process import EngineLauncher
from umbel.simulation.manifest import manifest_of
from umbel.simulation.redo import ResumePoint
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.supervisor import supervise
from umbel.simulation.time.calibration import read_calibration
from umbel.units import format_count


class AppPilots:
    """Runs the pilots of one plan. All use the first one's calibration, so times compare."""

    def __init__(
        self, settings: SimulationSettings, target: Target, launcher: EngineLauncher
    ) -> None:
        self._launcher = launcher
        self.settings = settings
        self.target = target
        self.readings: list[float] = []
        self.warnings: dict[str, str] = {}
        """Each warning, and the flags of the first pilot that gave it."""

    def run(self, flags: Speedup, seed: int, max_seconds: float) -> Pilot:
        """Run one pilot with these clients a round and flags, in a folder that is then deleted."""
        count = flags.devices
        settings = _with_options(self.settings, **self.options_for(flags, seed))
        observer = _PilotObserver(self, max_seconds, flags.flags)
        with (
            tempfile.TemporaryDirectory(prefix="umbel-pilot-") as scratch,
            RunFolder.claim(Path(scratch), settings.project.name) as (folder, claim),
        ):
            folder.write_manifest(manifest_of(settings))
            try:
                with contextlib.suppress(_StopPilot):
                    supervise(settings, folder, claim, observer, ResumePoint(), self._launcher)
            except (UmbelError, KeyboardInterrupt) as error:  # its folder is about to go
                error.__notes__ = [
                    f"That was in a pilot with {format_count(count, 'client')} a round."
                ]
                vars(error).pop(RESUMABLE, None)
                raise
            if settings.options.example_time is None:
                self.settings = _with_options(self.settings, example_time=read_calibration(folder))
        progress = observer.progress
        self.readings += progress.readings
        if not self.readings:
            raise InputError(progress.missing_metric())
        self.target = progress.target  # the first pilot's source holds for the others
        return Pilot(
            devices=count,
            seed=seed,
            rounds=observer.rounds,
            is_finished=progress.reached is not None,
            simulated_seconds=observer.seconds,
            flags=flags.flags,
        )

    def options_for(self, flags: Speedup, seed: int) -> dict[str, object]:
        """The keywords of `simulate` in which a pilot differs from `settings`."""
        return {
            "target": self.target.text,
            "seed": seed,
            "clients_per_round": flags.devices,
            "buffer": flags.buffer,
            "compress": flags.compress,
        }


def _with_options(settings: SimulationSettings, **changes: Any) -> SimulationSettings:
    return replace(settings, options=replace(settings.options, **changes))


class _StopPilot(Exception):  # noqa: N818
    """Ends a pilot early."""


class _PilotObserver(Observer):
    """Follows a pilot, and interrupts it when it has used up its time.

    The engine stops training at the target by itself. The pilot is interrupted then too, since the
    plan has no use for what the app does after its rounds, and must not fail with it.
    """

    def __init__(self, pilots: AppPilots, max_seconds: float, flags: str) -> None:
        self.rounds, self.seconds = 0, 0.0
        self.progress = TargetProgress(pilots.target)
        self._pilots, self._max_seconds, self._flags = pilots, max_seconds, flags
        self._is_over = False

    def round_ended(self, finished: Round) -> None:
        if self._is_over:  # the engine is a little ahead of its caller
            return
        self.rounds += 1
        self.seconds += finished.simulated_seconds or 0
        self.progress.add(finished)
        self._is_over = bool(self.progress.reached) or self.seconds > self._max_seconds
        if self._is_over:
            raise _StopPilot

    def noticed(self, notice: Notice) -> None:
        if notice.is_warning and not self._is_over:
            self._pilots.warnings.setdefault(notice.text, self._flags)

    def client_failed(self, failure: Failure) -> None:
        if failure.cause != "dropout" and not self._is_over:
            text = "some calls to clients failed; umbel simulate shows why"
            self._pilots.warnings.setdefault(text, self._flags)

    def printed(self, text: str) -> None:
        """Twenty runs' prints would bury the answer."""
