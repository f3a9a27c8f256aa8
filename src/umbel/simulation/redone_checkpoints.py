"""The checkpoints of an engine that first runs up to the last one again, and writes none so far."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from umbel.rounds.checkpointer import digests_of_state
from umbel.rounds.extension import loop_change
from umbel.runs.attachments import Attachments
from umbel.runs.checkpoints import (
    ChangedRows,
    Checkpoint,
    Checkpoints,
    LoopStart,
    Position,
    Snapshot,
)
from umbel.runs.disk import writing
from umbel.runs.events import Round
from umbel.simulation.redo import Digests, Extension, RedoDiffersError, ResumePoint, TrialEndedError


class RedoneCheckpoints(Checkpoints):
    """Follows a `ResumePoint` that has a `last`. `abort` is told if the redo differs."""

    def __init__(
        self,
        directory: Path,
        point: ResumePoint,
        abort: Callable[[RedoDiffersError], None],
        attachments: Attachments,
    ) -> None:
        super().__init__(directory, attachments=attachments)
        assert point.last is not None
        self.is_checking = False
        """Whether the last round is being redone now."""
        self._point, self._last = point, point.last
        self._abort = abort
        self._has_caught_up = False
        self._held_back: dict[str, set[int]] = defaultdict(set)
        """The rows that have changed in the commits that were not written."""

    def begin(self, call: int, start: LoopStart) -> None:
        """Learn how a loop begins. An extension's trial may end here."""
        super().begin(call, start)
        if extension := self._point.extension:
            self._try_out(call, start, extension)

    def load(self, call: int) -> Checkpoint | None:
        """Load the checkpoint from which a call goes on, if it has one."""
        if self._point.recomputes:
            return None
        if call != self._last.call:
            return super().load(call)
        self.is_checking = True
        return self._load(self._point.redo_from) if self._point.redo_from else None

    def commit(
        self, snapshot: Snapshot, tables: Mapping[str, ChangedRows], finished: Round | None = None
    ) -> None:
        """Store a checkpoint if it is new. Compare the redo of the last one with what is stored."""
        for name, rows in tables.items():
            self._held_back[name] |= rows.keys
        is_redone = self.is_checking or snapshot.position.call < self._last.call
        if self.is_checking:
            self._compare(snapshot)
        if not self._has_caught_up and (is_redone or snapshot.position < self._last):
            return
        if self._point.recomputes and not self._has_caught_up:
            self._drop_old_heads()
        self._has_caught_up = True
        changed = {
            name: rows._replace(keys=self._held_back.pop(name)) for name, rows in tables.items()
        }
        super().commit(snapshot, changed, finished)

    def fail_check(self) -> NoReturn:
        """End the engine, since the app has not come to the last checkpoint."""
        self._end(RedoDiffersError(self._saved_digests(self._last), {}))

    def _compare(self, snapshot: Snapshot) -> None:
        """A round's training is compared too, so that no second noisy model is evaluated."""
        if snapshot.position > self._last:
            self.fail_check()
        if snapshot.position in self.head_store.heads:
            saved, redone = self._saved_digests(snapshot.position), digests_of_state(snapshot.state)
            if not saved.items() <= redone.items():
                self._end(RedoDiffersError(saved, redone))
        self.is_checking = snapshot.position != self._last
        if self._point.extension and not self.is_checking:
            self._end(TrialEndedError())

    def _try_out(self, call: int, start: LoopStart, extension: Extension) -> None:
        """End an extension's trial, unless the last loop alone asks for more rounds."""
        change = loop_change(call, start, self._blobs, self.head_store.heads, self._last)
        is_forced, accepted_rounds = extension.is_forced, extension.accepted_rounds
        if refusal := change.refusal(is_forced=is_forced, accepted_rounds=accepted_rounds):
            self._end(TrialEndedError(refusal.reason, can_force=refusal.can_force))
        if change.is_last and is_forced:
            self._end(TrialEndedError())

    def _end(self, error: RedoDiffersError) -> NoReturn:
        error.rounds = self._start.rounds if self._start else 0
        self._abort(error)
        raise error

    def _saved_digests(self, position: Position) -> Digests:
        return digests_of_state(self._state_of(self.head_store.heads[position]))

    def _drop_old_heads(self) -> None:
        heads = self.head_store.heads
        with writing(self._directory):
            for position in [position for position in heads if position.call == self._last.call]:
                (self._directory / position.file_name).unlink()
                del heads[position]
