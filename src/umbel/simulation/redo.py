"""Checks a resume by redoing the last committed round, and decides how to go on from there.

The engine restores the checkpoint before the last, and runs to the last. If it arrives at the same
weights and the same server state, it simply goes on. If not, a second engine does the same. Two
redos that agree with each other show that a checkpoint lacks some state. Two that differ show that
the app does not repeat, so that no check is possible.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from umbel.errors import RunError
from umbel.runs.borrowing import WEIGHTS
from umbel.runs.checkpoints import Position
from umbel.runs.events import Notice
from umbel.units import format_some

Digests = Mapping[str, str]
"""The hashes of the weights and of each part of the server's state, by name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Extension:
    """A resume with a changed run config, which a trial has yet to accept. See `extending.py`."""

    change: str
    """What has changed, in words."""
    last: Position
    """The last checkpoint."""
    accepted_rounds: int
    """The rounds to which its loop has been extended before, perhaps with no commit since."""
    is_forced: bool
    """Whether the trial only looks at how many rounds the app asks for."""
    manifest: Mapping[str, Any]
    """The run's manifest from then on."""
    obsolete: Sequence[Path]
    """The damaged heads to delete then."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ResumePoint:
    """Where an engine begins, and what to tell the user about that."""

    round: int = 0
    """The last round of which the run folder has the records."""
    is_trained: bool = False
    """Whether it has those of the next round's training too."""
    last: Position | None = None
    """The last checkpoint, if the engine is to run up to it again, and not to restore it."""
    redo_from: Position | None = None
    """The checkpoint to restore for that. None is the start of the last one's loop."""
    recomputes: bool = False
    """Whether the engine restores nothing at all, and takes the last checkpoint for wrong."""
    first_redo: Digests | None = None
    notices: tuple[Notice, ...] = ()
    is_done: bool = False
    """Whether the run is complete. Its app is then not run again, since that could only redo,
    or undo, what the app did at its end."""
    extension: Extension | None = None
    """If set, the run folder is still untouched, and an engine that is given this runs a trial."""

    def has_record_of(self, number: int, message_type: str) -> bool:
        """Whether the run folder has the records of a round's calls of this type."""
        is_training = self.is_trained and message_type.startswith("train")
        return bool(self.round or self.is_trained) and number <= self.round + is_training


class RedoDiffersError(RunError):
    """A redo has not arrived at the last checkpoint. `redone` is empty if it never got there."""

    def __init__(self, saved: Digests, redone: Digests) -> None:
        super().__init__("the last round gives another result when it is done again")
        self.saved, self.redone = saved, redone
        self.rounds = 0
        """How many rounds the loop has asked for."""

    def __reduce__(self) -> tuple[object, ...]:
        return Exception.__new__, (type(self), *self.args), vars(self)


class TrialEndedError(RedoDiffersError):
    """Ends the engine of an extension's trial, which has passed unless there is a `refusal`."""

    def __init__(self, refusal: str | None = None, *, can_force: bool = False) -> None:
        super().__init__({}, {})
        self.refusal, self.can_force = refusal, can_force


class FilesMovedError(RedoDiffersError):
    """In a redo, clients write to a new folder, and so may lack what they had kept in the old."""

    def __init__(self, folder: str) -> None:
        super().__init__({}, {})
        self.folder = folder


def compare_redos(first: Digests, redo: RedoDiffersError) -> tuple[list[str], list[str]]:
    """The names in which two redos agree but differ from the checkpoint, and in which they vary."""
    second = redo.redone
    erratic = [name for name in redo.saved if first.get(name) != second.get(name)]
    missed = [n for n, saved in redo.saved.items() if n not in erratic and second.get(n) != saved]
    return missed, erratic


def recomputing(last: Position, cause: str) -> ResumePoint:
    """The point from which a run is computed again, since its checkpoints lack some state."""
    text = (
        f"{cause}, so the run is computed again from its start. The checkpoints are kept until it "
        "has caught up, and --force would go on from them all the same"
    )
    return ResumePoint(last=last, recomputes=True, notices=(Notice(round=0, text=text),))


def after_redo(point: ResumePoint, redo: RedoDiffersError) -> ResumePoint:
    """Decide where the next engine begins, when a redo has differed."""
    assert point.last is not None
    if isinstance(redo, FilesMovedError):
        cause = f"the clients now write to {redo.folder}, and may lack their earlier files"
        return recomputing(point.last, cause)
    if (first := point.first_redo) is None:
        return replace(point, first_redo=redo.redone, notices=())
    missed, erratic = compare_redos(first, redo)
    number = point.round + point.is_trained
    if missed and WEIGHTS not in erratic:
        what = "weights" if WEIGHTS in missed else f"values in {format_some(missed)}"
        cause = (
            f"round {number} gives other {what} when it is done again: the app has state that its "
            "checkpoints lack, or its data or the machine has changed"
        )
        return recomputing(point.last, cause)
    what = "its weights" if WEIGHTS in erratic else format_some(erratic)
    text = (
        f"the app does not repeat: each run of round {number} differs in {what}. So it goes on "
        "from its checkpoint, and that is unchecked"
    )
    notice = Notice(round=point.round, text=text, is_warning=False)
    return replace(point, last=None, redo_from=None, first_redo=None, notices=(notice,))
