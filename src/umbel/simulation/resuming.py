"""Makes a run folder ready to go on, or says why it cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.runs.checkpoints import Recovery, plan_recovery, redo_start
from umbel.runs.disk import writing
from umbel.runs.events import Notice, Round, from_record
from umbel.runs.folder import RunFolder
from umbel.runs.target import TargetProgress, read_target
from umbel.simulation.client_files import RecordedFiles
from umbel.simulation.manifest import (
    changed_flower,
    changed_settings,
    changed_sources,
    continued_manifest,
    may_add_rounds,
)
from umbel.simulation.redo import Extension, ResumePoint, recomputing
from umbel.simulation.result import EngineResult
from umbel.units import format_some


def why_not_resumable(folder: RunFolder) -> str | None:
    """Why the run in a folder can never be resumed, or None if it may be."""
    has_checkpoints = folder.manifest().get("settings", {}).get("checkpoints")
    return None if has_checkpoints else "it was run with --no-checkpoints"


def prepare_to_resume(
    folder: RunFolder, manifest: Mapping[str, Any], *, force: bool, reruns: bool = False
) -> ResumePoint:
    """Cut a run's records back to its last intact checkpoint. A refusal changes nothing.

    Nor does a run config that may ask for more rounds: the result then has an `extension`.
    With `reruns`, a run that is complete is resumed like any other.
    """
    refusal = f"cannot resume {folder.path}"
    if reason := why_not_resumable(folder):
        raise InputError(f"{refusal}: {reason}; start a new run")
    try:
        stored = folder.manifest()
        settings, sources = changed_settings(stored, manifest), changed_sources(stored, manifest)
        flowers = changed_flower(stored, manifest)
        is_extension = len(settings) == 1 and may_add_rounds(stored, manifest)
        continued = continued_manifest(stored, manifest)
        extended = stored.get("extended", {"call": 0, "rounds": 0})
        accepted_rounds = {extended["call"]: int(extended["rounds"])}
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError):
        raise InputError(f"{refusal}: its run.json is damaged") from None
    if settings and not is_extension:
        raise InputError(
            f"{refusal}: {'; '.join(settings[:5])}. Give the same settings, or start a new run"
        )
    try:
        recovery = plan_recovery(folder.checkpoints_path)
    except OSError as error:
        raise InputError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from None
    is_done = _is_done(folder)
    old_target, target = (m["settings"].get("target") for m in (stored, continued))
    if target != old_target:
        is_done &= not _needs_more_rounds(folder, recovery, old_target, target)
    if is_done and not (force or reruns or sources or recovery.damage or is_extension):
        _update_manifest(folder, continued)
        text = "the run is complete already; with --force, its app would run once more"
        notice = Notice(round=recovery.round, text=text, is_warning=False)
        return ResumePoint(round=recovery.round, notices=(notice,), is_done=True)
    if sources and not force:
        raise InputError(
            f"{refusal}: the app's {format_some(sources)} has changed, so the result could differ "
            "from an unbroken run's; add --force to go on all the same"
        )
    is_whole = is_done and recovery.positions and not (recovery.damage or recovery.unsaved)
    # A redo would spoil clients' files, but a run that is only repeated needs them no more.
    is_unchecked = force or _has_state_files(folder, may_have=bool(is_whole and not is_extension))
    point = _resume_point(folder, recovery, sources, force=is_unchecked)
    point = _under_other_flower(point, flowers, refusal, force=force)
    if not is_extension:
        cut_back(folder, point, recovery.obsolete, continued)
        return point
    if reason := _why_not_extensible(recovery, point, force=force):
        raise InputError(f"{refusal}: {settings[0]}, but {reason}")
    extension = Extension(
        change=settings[0],
        last=recovery.positions[-1],
        accepted_rounds=accepted_rounds.get(recovery.positions[-1].call, 0),
        is_forced=force,
        manifest=continued,
        obsolete=recovery.obsolete,
    )
    return replace(point, extension=extension)


def _has_state_files(folder: RunFolder, *, may_have: bool) -> bool:
    files = RecordedFiles(folder)
    if files.state_file and not may_have:
        raise files.refusal(files.state_file)
    return bool(files.state_file)


def cut_back(
    folder: RunFolder, point: ResumePoint, obsolete: Sequence[Path], manifest: Mapping[str, Any]
) -> None:
    """Remove what follows `point`, and record the manifest with which the run goes on."""
    with writing(folder.checkpoints_path):
        for head in obsolete:
            head.unlink()
    folder.rewind(point.round, is_trained=point.is_trained)
    _update_manifest(folder, manifest)  # last, so that no run is complete with too few rounds


def _update_manifest(folder: RunFolder, manifest: Mapping[str, Any]) -> None:
    if manifest != folder.manifest():
        folder.write_manifest(manifest)


def _why_not_extensible(recovery: Recovery, point: ResumePoint, *, force: bool) -> str | None:
    """Computing again would replace the run, and would be no quicker than a new one."""
    if not recovery.positions:
        return "the run has no checkpoint from which it could be extended; start a new run"
    if force or (point.last and not point.recomputes):
        return None
    cause = "the checkpoint before the last is gone"
    if recovery.unsaved:
        cause = f"its checkpoints could not hold {format_some(recovery.unsaved)}"
    return f"{cause}; start a new run, or add --force to extend this one unchecked"


def _needs_more_rounds(
    folder: RunFolder, recovery: Recovery, old_target: str | None, target: str | None
) -> bool:
    """Whether the run has stopped at its old target, and has not met the new one.

    Raises:
        InputError: The run cannot end where one with the new target would have.
    """
    rounds = read_rounds(folder)
    if target:
        progress = TargetProgress(read_target(target), rounds)
        if progress.is_misspelt:
            raise InputError(progress.misspelling())
        last = recovery.round + recovery.is_trained if recovery.positions else len(rounds)
        if (reached := progress.reached) and reached.round < last:
            raise InputError(
                f"cannot resume {folder.path}: it met {target} in round {reached.round}, and has "
                f"gone on to round {last}; give a harder --target or none, or start a new run"
            )
        if reached:
            return False
    return bool(old_target and TargetProgress(read_target(str(old_target)), rounds).reached)


def _resume_point(
    folder: RunFolder, recovery: Recovery, sources: list[str], *, force: bool
) -> ResumePoint:
    """Without `force`, a run goes on only from a checkpoint that is whole, and that it checks."""
    positions, unsaved = recovery.positions, f"could not hold {format_some(recovery.unsaved)}"
    if recovery.unsaved and not force:
        return recomputing(positions[-1], f"the run's checkpoints {unsaved}")
    doubts = [f"the app's {format_some(sources)} has changed"] if sources else []
    doubts += [f"its checkpoints {unsaved}"] if recovery.unsaved else []
    point = ResumePoint(
        round=recovery.round,
        is_trained=recovery.is_trained,
        notices=_notices(folder, recovery, doubts),
    )
    if force or not positions:
        return point
    if (redo_from := redo_start(positions)) != positions[-1]:
        return replace(point, last=positions[-1], redo_from=redo_from)
    text = "the checkpoint before is gone, so this one is unchecked"
    return replace(point, notices=(*point.notices, Notice(round=point.round, text=text)))


def _under_other_flower(
    point: ResumePoint, flowers: tuple[str, str] | None, refusal: str, *, force: bool
) -> ResumePoint:
    """Another version's strategies may compute otherwise, or keep their state otherwise."""
    if not flowers:
        return point
    before, after = flowers
    change = f"the run began with Flower {before}, and this is Flower {after}"
    if not force:
        raise InputError(
            f"{refusal}: {change}, so the result could differ from an unbroken run's; "
            f'run `pip install "flwr=={before}"`, or add --force to go on all the same'
        )
    notice = Notice(round=point.round, text=f"{change}; going on because of --force")
    return replace(point, notices=(notice, *point.notices))


def _is_done(folder: RunFolder) -> bool:
    ends = [event for event in folder.events() if event.get("event") == "end"]
    if not ends or ends[-1].get("status") != "done":
        return False
    return ends[-1].get("weights_sha256") == folder.weights_sha256()


def read_rounds(folder: RunFolder) -> tuple[Round, ...]:
    """The rounds that a run's folder holds."""
    records = [event for event in folder.events() if event.get("event") == "round"]
    try:
        return tuple(from_record(Round, record) for record in records)
    except TypeError:
        raise InputError(f"a round in the events of {folder.path} is damaged") from None


def read_finished_run(folder: RunFolder) -> tuple[tuple[Round, ...], EngineResult]:
    """The rounds and the result of a complete run, read from its folder."""
    rounds, profiles = read_rounds(folder), ProfileLog(folder)
    for _, message_type, profile in read_profiles(folder):
        profiles.count(message_type, profile)
    return rounds, EngineResult(folder.weights_sha256(), 0, profiles.summaries())


def _notices(folder: RunFolder, recovery: Recovery, doubts: list[str]) -> tuple[Notice, ...]:
    where = f"after round {recovery.round}" if recovery.round else "from the start"
    if not recovery.positions and any(e.get("event") == "own_loop" for e in folder.events()):
        where += ", since a custom loop has checkpoints only with umbel.resumable"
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
