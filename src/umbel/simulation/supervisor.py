"""Runs in the caller's process: runs a simulation's engines, and records how it ended."""

from contextlib import suppress

from umbel.errors import RESUMABLE, DivergedError, InputError, RuinedError, RunError
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.engine_process import EngineLauncher, EngineProcess
from umbel.simulation.event_log import EventLog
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
    try:
        rounds, result = _run_engines(settings, folder, claim, observer, resume_point, launcher)
        folder.add_event("end", {"status": "done", "weights_sha256": result.weights_sha256})
    except BaseException as error:
        if not (isinstance(error, InputError) and folder.discard_if_unused()):
            error.add_note(f"What the run did so far is in {folder.path}")
            if not isinstance(error, InputError | RuinedError) and not why_not_resumable(folder):
                vars(error)[RESUMABLE] = folder.path
            with suppress(RunError):  # a full disk must not hide the first error
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                folder.add_event("end", {"status": status, "error": str(error), **_ruin_of(error)})
        raise
    return rounds, result


def _ruin_of(error: BaseException) -> dict[str, str]:
    if not isinstance(error, RuinedError):
        return {}
    return {"ruin": "diverged" if isinstance(error, DivergedError) else "untrained"}


def _run_engines(
    settings: SimulationSettings,
    folder: RunFolder,
    claim: int,
    observer: Observer,
    point: ResumePoint,
    launcher: EngineLauncher | None,
) -> tuple[tuple[Round, ...], EngineResult]:
    """Run one engine, or more if the check of a resume needs them."""
    has_started = False
    while True:
        event_log = EventLog(folder, observer, point, settings.fleet, has_started=has_started)
        for notice in point.notices:
            event_log.take(notice)
        engine = EngineProcess(
            "umbel.simulation.engine",
            EngineResult,
            settings.project.directory,
            settings.options.threads,
            folder,
            claim,
            observer,
            event_log.take,
            launcher,
        )
        try:
            engine.send((settings, folder, point))
            result = engine.follow()
            return tuple(event_log.rounds), result
        except RedoDiffersError as redo:
            point, has_started = after_redo(point, redo), True
        finally:
            engine.stop()
            folder.remove_partial_files()
        folder.rewind(point.round, is_trained=point.is_trained)
