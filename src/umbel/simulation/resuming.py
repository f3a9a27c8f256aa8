"""Makes a run folder ready to go on, or says why it cannot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.runs.checkpoints import Recovery, examine
from umbel.runs.disk import writing
from umbel.runs.events import Notice
from umbel.runs.folder import RunFolder
from umbel.simulation.manifest import changed_settings, changed_sources
from umbel.units import format_some


class Resumption(NamedTuple):
    """What the folder holds already, and what the user should hear of that."""

    round: int = 0
    notices: tuple[Notice, ...] = ()


def why_not_resumable(folder: RunFolder) -> str | None:
    """What keeps a run from going on, whatever its settings and its checkpoints."""
    manifest = folder.manifest()
    if "sources" not in manifest.get("app", {}):
        return "it was made by an Umbel that kept no checkpoints"
    if not manifest.get("settings", {}).get("checkpoints"):
        return "it was run with --no-checkpoints"
    has_own_loop = any(event.get("event") == "own_loop" for event in folder.events())
    if has_own_loop and not folder.checkpoints_path.exists():
        return "its app trains in a loop of its own or on the legacy API, which has no checkpoints"
    return None


def prepare_to_resume(folder: RunFolder, manifest: Mapping[str, Any], *, force: bool) -> Resumption:
    """Check everything first, so that a refusal changes nothing. Then cut the records back."""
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
        recovery = examine(folder.checkpoints_path)
    except OSError as error:
        raise InputError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from None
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
    folder.rewind(recovery.round)
    return Resumption(recovery.round, _notices(recovery, doubts))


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
