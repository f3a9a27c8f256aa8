"""One run of a sweep: what its folder says of it, and how it is started or resumed."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from umbel.errors import InputError, UmbelError
from umbel.runs.disk import writing
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.api import run_settings
from umbel.simulation.client_files import RecordedFiles
from umbel.simulation.engine_process import EngineLauncher
from umbel.simulation.resuming import read_rounds
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.sweeps.folder import ListedRun
from umbel.simulation.sweeps.results import SweepRunState, VariedValues

_TIMING_OPTIONS = ("example_time", "train_factor", "evaluate_factor")


@dataclass(eq=False, slots=True)
class PlannedRun:
    """A run that this sweep is to have, and what has become of it."""

    values: VariedValues
    listed: ListedRun
    folder: RunFolder
    settings: SimulationSettings
    state: SweepRunState = "unfinished"
    error: UmbelError | str | None = None
    weights_sha256: str | None = None

    @property
    def timing(self) -> dict[str, float] | None:
        """The options that scale the run's simulated times."""
        values = {name: getattr(self.settings.options, name) for name in _TIMING_OPTIONS}
        given = {name: value for name, value in values.items() if value is not None}
        return given if self.settings.fleet else None

    @property
    def state_file(self) -> str | None:
        """A file in which the run's clients keep their state, if they have been seen to."""
        return RecordedFiles(self.folder).state_file

    def read_ending(self) -> None:
        """Take over from the folder that the run is done or has diverged, if so."""
        end = self._end()
        if end.get("ruin") == "diverged":
            self.state, self.error = "diverged", str(end.get("error"))
        elif end.get("status") == "done":
            weights_sha256 = self.folder.weights_sha256()
            if end.get("weights_sha256") == weights_sha256:
                self.state, self.weights_sha256 = "done", weights_sha256

    def rounds(self) -> tuple[Round, ...]:
        """The rounds that the folder holds."""
        return read_rounds(self.folder)

    def run(
        self, settings: SimulationSettings, observer: Observer, launcher: EngineLauncher
    ) -> None:
        """Run to the end, with `settings` for its share of the machine, and note how that went."""
        self.state, self.error, options = "unfinished", None, settings.options
        try:
            # Such a run cannot be resumed, or would only repeat that no round had trained.
            if not options.checkpoints or self.state_file or self._end().get("ruin"):
                self.discard()
            is_begun = self.folder.manifest_path.exists()
            changes = {"resume": is_begun, "force": is_begun and options.force}
            options = replace(options, out=self.folder.path, **changes)  # type: ignore[arg-type]
            *_, result = run_settings(replace(settings, options=options), observer, launcher)
        except UmbelError as error:
            self.state, self.error = "failed", error
            if not isinstance(error, InputError):
                self.read_ending()
        else:
            self.state, self.weights_sha256 = "done", result.weights_sha256

    def discard(self) -> None:
        """Delete what the run has done, since it must begin again."""
        self.state, self.error, self.weights_sha256 = "unfinished", None, None
        if self.folder.manifest_path.exists():
            with RunFolder.claim(self.folder.path, "", resume=True), writing(self.folder.path):
                shutil.rmtree(self.folder.path)

    def _end(self) -> dict[str, Any]:
        ends = [event for event in self.folder.events() if event.get("event") == "end"]
        return ends[-1] if ends else {}
