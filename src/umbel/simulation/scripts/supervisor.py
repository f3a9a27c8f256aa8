"""Runs in the caller's process: gives each simulation of a script a folder, and records it."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from umbel.errors import RESUMABLE, InputError, RunError, UmbelError
from umbel.runs.checkpoints import plan_recovery
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runs.tensorboard import with_tensorboard
from umbel.simulation.api import prepare_folder, simulation_of
from umbel.simulation.engine_process import EngineProcess
from umbel.simulation.event_log import Event, EventLog
from umbel.simulation.extending import ExtensionTrial
from umbel.simulation.inline_engine import InlineEngine
from umbel.simulation.redo import RedoDiffersError, ResumePoint, after_redo
from umbel.simulation.result import EngineResult, Simulation
from umbel.simulation.scripts.messages import (
    ScriptCommand,
    ScriptEnded,
    SimulationFailed,
    SimulationRequest,
)
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.supervisor import record_failure, record_success


@dataclass(slots=True)
class _Slot:
    """One of the script's simulations. It lasts when the check of a resume restarts the script."""

    folder: RunFolder
    settings: SimulationSettings
    point: ResumePoint
    observer: Observer
    trial: ExtensionTrial | None = None
    has_started: bool = False
    began: float = field(default_factory=time.monotonic)
    outcome: Simulation | UmbelError | None = None


class ScriptSupervisor:
    """Runs a script to its end. No process of it is left when `run` returns or raises."""

    def __init__(
        self,
        command: ScriptCommand,
        settings: SimulationSettings,
        folder: RunFolder,
        claim: int,
        observer: Observer,
    ) -> None:
        self._command = command
        self._settings = settings
        self._folder = folder
        self._claim = claim
        self._observer = observer
        self._slots: list[_Slot] = []
        self._requests = 0
        self._engine: EngineProcess[ScriptEnded] | InlineEngine[ScriptEnded]
        self._open: tuple[_Slot, EventLog] | None = None
        self._inner_claim = ExitStack()
        self._of_slots = ExitStack()

    def run(self) -> tuple[Simulation, ...]:
        """Run the script, and return its simulations."""
        with self._inner_claim, self._of_slots:
            try:
                self._raise_if_failed(self._run_engines())
            except BaseException as error:
                self._record(error)
                raise
        return tuple(s.outcome for s in self._slots if isinstance(s.outcome, Simulation))

    def _run_engines(self) -> ScriptEnded:
        """Run the script once, or again if the check of a resume needs that."""
        while True:
            self._requests, self._open = 0, None
            self._engine = (InlineEngine if self._settings.options.debug else EngineProcess)(
                "umbel.simulation.scripts.engine",
                ScriptEnded,
                Path.cwd(),
                self._settings.options.threads,
                self._folder,
                self._claim,
                self._observer,
                self._take,
            )
            try:
                self._engine.send((self._command, self._settings))
                return self._engine.follow()
            except RedoDiffersError as error:
                redo, slot = error, self._slots[self._requests - 1]
            except KeyboardInterrupt:
                self._engine.interrupt()
                raise
            finally:
                self._engine.stop()
                if self._open:
                    self._open[0].folder.remove_partial_files()
            if slot.trial:
                if accepted := slot.trial.conclude(redo):
                    slot.point, slot.trial = accepted, None
                continue
            slot.point = after_redo(slot.point, redo)
            slot.folder.rewind(slot.point.round, is_trained=slot.point.is_trained)

    def _take(self, event: Event | SimulationRequest | SimulationFailed | EngineResult) -> None:
        if isinstance(event, SimulationRequest):
            if self._engine.is_ending:  # the script has caught the error, and must not go on
                self._engine.kill()
            else:
                self._begin(event)
        elif self._open:  # or else a thread of the app's has outlived its simulation
            self._take_in(*self._open, event)
        elif self._requests and (trial := self._slots[self._requests - 1].trial):
            self._take_in_trial(trial, event)

    def _take_in_trial(self, trial: ExtensionTrial, event: object) -> None:
        """Nothing is recorded of an extension's trial, which should end by a `RedoDiffersError`."""
        if isinstance(event, EngineResult):
            trial.conclude(None)
        elif isinstance(event, SimulationFailed) and not self._engine.is_ending:
            raise event.error

    def _take_in(
        self, slot: _Slot, event_log: EventLog, event: Event | SimulationFailed | EngineResult
    ) -> None:
        if isinstance(event, EngineResult):
            slot.folder.remove_partial_files()
            record_success(slot.folder, event)
            rounds, seconds = tuple(event_log.rounds), time.monotonic() - slot.began
            self._open = None
            try:
                result = simulation_of(slot.settings, slot.folder, rounds, event, seconds)
                slot.outcome = slot.outcome or result
            except InputError as error:  # for --target; the script may yet save its results
                slot.outcome = error
        elif not isinstance(event, SimulationFailed):
            event_log.take(event)
        elif not self._engine.is_ending:
            slot.folder.remove_partial_files()
            record_failure(slot.folder, event.error)
            slot.outcome, self._open = event.error, None

    def _begin(self, request: SimulationRequest) -> None:
        self._requests += 1
        settings = self._settings_for(request)
        folder = self._claim_folder(self._requests)
        if self._requests > len(self._slots):
            self._slots.append(self._new_slot(folder, settings))
        slot = self._slots[self._requests - 1]
        if slot.trial:
            self._engine.send((settings, slot.trial.folder, slot.trial.point))
            return
        if slot.outcome:
            slot.point = _point_to_repeat(slot)
        event_log = EventLog(
            folder, slot.observer, slot.point, settings.fleet, has_started=slot.has_started
        )
        self._open, slot.has_started = (slot, event_log), True
        for notice in slot.point.notices:
            event_log.take(notice)
        self._engine.send((settings, folder, slot.point))

    def _new_slot(self, folder: RunFolder, settings: SimulationSettings) -> _Slot:
        point, enter = prepare_folder(folder, settings), self._of_slots.enter_context
        board = with_tensorboard(folder, self._observer, enabled=settings.options.tensorboard)
        trial = enter(ExtensionTrial(folder, point, self._observer)) if point.extension else None
        return _Slot(folder, settings, point, enter(board), trial)

    def _settings_for(self, request: SimulationRequest) -> SimulationSettings:
        settings = self._settings
        clients = settings.options.clients or request.clients
        return replace(
            settings,
            clients=clients,
            fleet=settings.fleet and settings.fleet.scaled_to(clients),
            sources=request.sources,
            arguments=request.arguments,
        )

    def _claim_folder(self, number: int) -> RunFolder:
        self._inner_claim.close()
        if number == 1:
            return self._folder
        path = self._folder.path / f"simulation-{number}"
        return self._inner_claim.enter_context(RunFolder.claim(path, "", resume=True))[0]

    def _raise_if_failed(self, ended: ScriptEnded) -> None:
        """A script that catches a simulation's failure, as Hydra does, has still failed."""
        for slot in self._slots:
            if isinstance(slot.outcome, UmbelError):
                raise slot.outcome
        if ended.problem:
            raise RunError(ended.problem)
        if not self._slots and {"-h", "--help"} & set(self._command.arguments):
            self._folder.discard_if_unused()
        elif not self._slots:
            raise InputError(
                f"{self._command.name} has ended without calling Flower's start_simulation or "
                "run_simulation in its own process, so Umbel has had nothing to run"
            )

    def _record(self, error: BaseException) -> None:
        """The command that resumes any of the simulations is that for the first one's folder."""
        if self._open:
            record_failure(self._open[0].folder, error)
        elif self._folder.is_blank:
            self._folder.discard_if_unused()
        elif self._slots and not getattr(error, "__notes__", None):
            error.add_note(f"What the script's simulations did is in {self._folder.path}")
        if hasattr(error, RESUMABLE):
            vars(error)[RESUMABLE] = self._folder.path


def _point_to_repeat(slot: _Slot) -> ResumePoint:
    """Where a simulation that has ended begins when the script is restarted for a later one."""
    if slot.point.recomputes:
        slot.folder.rewind(0, is_trained=False)
        last = plan_recovery(slot.folder.checkpoints_path).positions[-1]
        return replace(slot.point, last=last, notices=())
    options = replace(slot.settings.options, force=True)
    return replace(prepare_folder(slot.folder, replace(slot.settings, options=options)), notices=())
