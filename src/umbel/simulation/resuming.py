"""Makes a run folder ready to go on, or says why it cannot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.runs.checkpoints import Recovery, plan_recovery
from umbel.runs.disk import writing
from umbel.runs.events import Notice, Round, from_record
from umbel.runs.folder import RunFolder
from umbel.simulation.manifest import changed_settings, changed_sources
from umbel.simulation.result import EngineResult
from umbel.units import format_some


class ResumePoint(NamedTuple):
    """The last round that the folder holds already, and what to tell the user about it."""

    round: int = 0
    notices: tuple[Notice, ...] = ()
    is_done: bool = False
    """Whether the run is complete. Its app is then not run again, since that could only redo,
    or undo, what the app did at its end."""


def why_not_resumable(folder: RunFolder) -> str | None:
    """Why the run in a folder can never be resumed, or None if it may be."""
    manifest = folder.manifest()
    if not manifest.get("settings", {}).get("checkpoints"):
        return "it was run with --no-checkpoints"
    has_own_loop = any(event.get("event") == "own_loop" for event in folder.events())
    if has_own_loop and not folder.checkpoints_path.exists():
        return "its app trains in a loop of its own or on the legacy API, which has no checkpoints"
    return None


def prepare_to_resume(
    folder: RunFolder, manifest: Mapping[str, Any], *, force: bool
) -> ResumePoint:
    """Cut a run's records back to its last intact checkpoint. A refusal changes nothing."""
    refusal = f"cannot resume {folder.path}"
    if reason := why_not_resumable(folder):
        raise InputError(f"{refusal}: {reason}; start a new run")
    try:
        settings = changed_settings(folder.manifest(), manifest)
        sources = changed_sources(folder.manifest(), manifest)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{refusal}: its run.json is damaged") from None
    if settings:
        raise InputError(
            f"{refusal}: {'; '.join(settings[:5])}. Give the same settings, or start a new run"
        )
    try:
        recovery = plan_recovery(folder.checkpoints_path)
    except OSError as error:
        raise InputError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from None
    if not (force or sources or recovery.damage) and _is_done(folder):
        text = "the run is complete already; with --force, its app would run once more"
        return ResumePoint(
            recovery.round, (Notice(round=recovery.round, text=text, is_warning=False),), True
        )
    doubts = [f"the app's {format_some(sources)} has changed"] if sources else []
    if recovery.unsaved:
        doubts.append(f"its checkpoints could not hold {format_some(recovery.unsaved)}")
    if doubts and not force:
        raise InputError(
            f"{refusal}: {', and '.join(doubts)}, so the result could differ from an unbroken "
            "run's; add --force to go on all the same"
        )
    with writing(folder.checkpoints_path):
        for head in recovery.obsolete:
            head.unlink()
    folder.rewind(recovery.round, is_trained=recovery.is_trained)
    return ResumePoint(recovery.round, _notices(recovery, doubts))


def _is_done(folder: RunFolder) -> bool:
    ends = [event for event in folder.events() if event.get("event") == "end"]
    if not ends or ends[-1].get("status") != "done":
        return False
    return ends[-1].get("weights_sha256") == folder.weights_sha256()


def read_finished_run(folder: RunFolder) -> tuple[tuple[Round, ...], EngineResult]:
    """The rounds and the result of a complete run, read from its folder."""
    records = [event for event in folder.events() if event.get("event") == "round"]
    try:
        rounds = tuple(from_record(Round, record) for record in records)
    except TypeError:
        raise InputError(f"a round in the events of {folder.path} is damaged") from None
    profiles = ProfileLog(folder)
    for _, message_type, profile in read_profiles(folder):
        profiles.count(message_type, profile)
    return rounds, EngineResult(folder.weights_sha256(), 0, profiles.summaries())


def _notices(recovery: Recovery, doubts: list[str]) -> tuple[Notice, ...]:
    where = f"after round {recovery.round}" if recovery.round else "from the start"
    warnings = [f"{doubt}; going on because of --force" for doubt in doubts]
    if recovery.damage:
        warnings.append(
            f"the last checkpoint is damaged (in {format_some(sorted(set(recovery.damage)))}), "
            f"so the run falls back to {'the one before' if recovery.round else 'its start'}"
        )
    return (
        *(Notice(round=recovery.round, text=text) for text in warnings),
        Notice(round=recovery.round, text=f"resuming {where}", is_warning=False),
    )
