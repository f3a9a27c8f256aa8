"""Turns the round loop's checkpoints into the records that the leader commits."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from umbel.cluster.app.ipc import TermStart
from umbel.cluster.app.own_sends import OwnSends
from umbel.cluster.schema import known_fields
from umbel.cluster.state.records import CheckpointRecord, ModelBlob
from umbel.errors import RunError
from umbel.rounds.extension import loop_change
from umbel.runs.checkpoints import Checkpoints, Head, LoopStart, Position
from umbel.runs.events import Round
from umbel.units import format_some

_MAX_METRICS = 32  # from each source, since the key-value store holds only small records
_MAX_NAME = 200
_MAX_UNSAVED = 3


class ReplicatedCheckpoints:
    """Keeps the checkpoints' heads in the key-value store, where the simulator uses a file.

    `commit` is given each record, and whether it ends a round. It returns once a majority of the
    voters holds the blobs and the record is committed.
    """

    unsaved_consequence = "the aggregator's role stays here, and the run stops if this node is lost"

    def __init__(self, begin: TermStart, commit: Callable[[CheckpointRecord, bool], None]) -> None:
        last = self._last = begin.checkpoint
        self.heads = {Position(*at): Head(**known_fields(Head, head)) for at, head in last.heads}
        self.states: dict[int, str | None] = (
            {**last.states[max(last.states)]} if last.states else {}
        )
        """The hash of each client's state, as of its last reply."""
        self._commit = commit
        self._is_retry = begin.is_retry
        self._first_round = 0 if begin.is_retry else last.round
        self._has_records = bool(last.heads or last.own_sends)
        self._lock = threading.RLock()  # an app may send from any thread
        self._sends = OwnSends(() if begin.is_retry else last.own_sends)
        self._sends_in_round = OwnSends(() if begin.is_retry else last.own_sends_in_round)

    @property
    def last_checkpoint_id(self) -> str:
        """Identifies the last checkpoint, also under a new leader that goes on from it."""
        return self.heads[max(self.heads)].state if self.heads else ""

    @property
    def is_complete(self) -> bool:
        """Whether a new leader would find all state, and need not repeat the app's own sends."""
        return not (self._unsaved() or self._sends.digests or self._sends_in_round.digests)

    def require_all_state(self) -> None:
        """Raise if the last leader could not save all of the app's state, without --retry."""
        if not self._is_retry and (unsaved := self._unsaved()):
            raise RunError(
                "the aggregator was lost, and the app cannot go on from where it was: its "
                f"checkpoints could not hold {format_some(unsaved)}; --retry goes on without that"
            )

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        """Commit a checkpoint of the round loop. `finished` is the round that it ends, if any."""
        unsaved = [name[-_MAX_NAME:] for name in head.unsaved[:_MAX_UNSAVED]]
        with self._lock:
            self._refuse_to_go_back(head.run_round)
            self.heads = {p: h for p, h in self.heads.items() if p.call < position.call}
            self.heads[position] = replace(head, unsaved=unsaved)
            earlier = [pair for pair in self._last.heads if pair[0][0] < position.call]
            model = self._last.model
            if finished:
                model = ModelBlob(round=head.run_round, blob=head.base or head.state)
            blobs = [name for kept in self.heads.values() for name in kept.blobs]
            self._sends.caught_up()
            self._sends_in_round = OwnSends()
            self._commit_changes(
                finished,
                heads=(*earlier, (tuple(position), asdict(self.heads[position]))),
                blobs=dict.fromkeys([*blobs, model.blob] if model else blobs, 0),
                model=model,
                states={position.call: self._present_states()},
                has_later_states=False,
            )

    def commit_own_round(self, finished: Round) -> None:
        """Commit a round of the app's own loop, which has no checkpoint, for all nodes to see."""
        with self._lock:
            if finished.round > self._last.round:
                saved = next(iter(self._last.states.values()), {})
                self._commit_changes(finished, has_later_states=self._present_states() != saved)

    def before_own_send(self, digests: Collection[str], *, is_in_round: bool) -> None:
        """Commit the hashes of the app's own messages. Raises if it may not send them."""
        with self._lock:
            if digests and not self._has_records:
                self._refuse_to_go_back(0)
            if (self._sends_in_round if is_in_round else self._sends).add(digests):
                self._commit_changes(None)

    def _present_states(self) -> dict[int, str]:
        return {client: name for client, name in self.states.copy().items() if name}

    def _unsaved(self) -> list[str]:
        return [name for head in self.heads.values() for name in head.unsaved]

    def _refuse_to_go_back(self, run_round: int) -> None:
        if run_round < self._first_round:
            raise RunError(
                f"the run had come to round {self._first_round:,}, but there is no checkpoint from "
                f"which the app can go on there; --retry has it train again from round "
                f"{run_round + 1:,}, and a new --run starts afresh"
            )

    def _commit_changes(self, finished: Round | None, **fields: Any) -> None:
        fields["own_sends"] = self._sends.digests
        fields["own_sends_in_round"] = self._sends_in_round.digests
        if finished:
            metrics = {source: _brief(values) for source, values in finished.metrics.items()}
            fields |= {
                "round": finished.round,
                "finished": asdict(replace(finished, metrics=metrics)),
            }
        checkpoint = self._last.model_copy(update=fields)
        self._commit(checkpoint, bool(finished))
        self._last = checkpoint


class TrialCheckpoints(Checkpoints):
    """Has the node judge how each loop begins, in the trial of an extension."""

    def __init__(
        self, directory: Path, heads: ReplicatedCheckpoints, ask_node: Callable[[object], None]
    ) -> None:
        super().__init__(directory, heads)
        self._ask_node = ask_node

    def begin(self, call: int, start: LoopStart) -> None:
        """Report a loop's start, and wait for the node's leave to go on."""
        super().begin(call, start)
        heads = self.head_store.heads
        self._ask_node(loop_change(call, start, self._blobs, heads, max(heads)))


def _brief(metrics: Mapping[str, object]) -> dict[str, object]:
    """The first few numeric metrics, with their names cut short."""
    numbers = ((k[:_MAX_NAME], v) for k, v in metrics.items() if isinstance(v, int | float))
    return dict(islice(numbers, _MAX_METRICS))
