"""Runs in the caller's process: runs a simulation's engines, and records how it ended."""

from contextlib import suppress
from functools import partial

from umbel.errors import RESUMABLE, DivergedError, InputError, RuinedError, RunError
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.engine_process import EngineLauncher, EngineProcess
from umbel.simulation.event_log import EventLog
from umbel.simulation.extending import ExtensionTrial
from umbel.simulation.inline_engine import InlineEngine
from umbel.simulation.redo import RedoDiffersError, ResumePoint, after_redo
from umbel.simulation.result import EngineResult
from umbel.simulation.resuming import why_not_resumable
from umbel.simulation.settings import SimulationSettings


def supervise(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    resume_point: ResumePoint,
    launcher: EngineLauncher | None = None,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run the engine to its end. No process of the run is left when this returns or raises."""
    if resume_point.extension:
        resume_point = _extend(settings, folder, claim, observer, resume_point)
    try:
        rounds, result = _run_engines(settings, folder, claim, observer, resume_point, launcher)
        record_success(folder, result)
    except BaseException as error:
        record_failure(folder, error)
        raise
    return rounds, result


def record_success(folder: RunFolder, result: EngineResult) -> None:
    """Record that the run is complete."""
    folder.add_event("end", {"status": "done", "weights_sha256": result.weights_sha256})


def record_failure(folder: RunFolder, error: BaseException) -> None:
    """Record how the run has ended, and note on the error where it is and if it can be resumed."""
    if isinstance(error, InputError) and folder.discard_if_unused():
        return
    error.add_note(f"What the run did so far is in {folder.path}")
    if not isinstance(error, InputError | RuinedError) and not why_not_resumable(folder):
        vars(error)[RESUMABLE] = folder.path
    with suppress(RunError):  # a full disk must not hide the first error
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        end = {"status": status, "error": str(error)}
        if isinstance(error, RuinedError):
            end["ruin"] = "diverged" if isinstance(error, DivergedError) else "untrained"
        folder.add_event("end", end)


def _extend(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    point: ResumePoint,
) -> ResumePoint:
    """Try out an extension, and return the point from which the run then goes on."""
    with ExtensionTrial(folder, point, observer) as trial:
        while True:
            end = None
            try:
                _run_engines(settings, trial.folder, claim, trial.observer, trial.point, None)
            except RedoDiffersError as error:
                end = error
            if accepted := trial.conclude(end):
                return accepted


def _run_engines(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    point: ResumePoint,
    launcher: EngineLauncher | None,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run one engine, or more if the check of a resume needs them."""
    has_started, start_engine = False, partial(EngineProcess, launcher=launcher)
    while True:
        event_log = EventLog(folder, observer, point, settings.fleet, has_started=has_started)
        for notice in point.notices:
            event_log.take(notice)
        engine = (InlineEngine if settings.options.debug else start_engine)(
            "umbel.simulation.engine",
            EngineResult,
            settings.project.directory,
            settings.options.threads,
            folder,
            claim,
            observer,
            event_log.take,
        )
        try:
            engine.send((settings, folder, point))
            result = engine.follow()
            return tuple(event_log.rounds), result
        except RedoDiffersError as redo:
            if point.extension:  # this is how its trial ends
                raise
            point, has_started = after_redo(point, redo), True
        finally:
            engine.stop()
            folder.remove_partial_files()
        folder.rewind(point.round, is_trained=point.is_trained)
