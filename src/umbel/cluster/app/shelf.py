"""Keeps the heads of the checkpoints in the ledger."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from umbel.cluster.app.courier import StateNames
from umbel.cluster.records import Checkpoint, Model
from umbel.runs.checkpoints import Head, Position
from umbel.runs.events import Round

_MOST_METRICS = 32  # from each source: the ledger holds only small records
_MOST_NAME = 200


class LedgerShelf:
    """`commit` returns once a majority of the voters holds a checkpoint, and the ledger has it."""

    if_unsaved = "another aggregator would go on without that"

    def __init__(
        self, last: Checkpoint, states: StateNames, commit: Callable[[Checkpoint], None]
    ) -> None:
        self.heads = {Position(*position): Head(**fields) for position, fields in last.heads}
        self._last = last
        self._states = states
        self._commit = commit

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        """Make a checkpoint count."""
        self.heads = {p: h for p, h in self.heads.items() if p.call < position.call}
        self.heads[position] = replace(head, unsaved=())
        states = {call: s for call, s in self._last.states.items() if call < position.call}
        self._add(
            finished,
            heads=tuple((tuple(p), asdict(h)) for p, h in self.heads.items()),
            blobs={name: 0 for kept in self.heads.values() for name in kept.blobs},
            model=Model(round=head.run_round + (not position.is_whole), blob=head.state),
            states=states | {position.call: dict(self._states.present)},
        )

    def note(self, finished: Round) -> None:
        """Let all nodes know of a round of the app's own loop, which has no checkpoint."""
        if finished.round > self._last.round:
            self._add(finished)

    def _add(self, finished: Round | None, **fields: Any) -> None:
        if finished:
            metrics = {source: _brief(values) for source, values in finished.metrics.items()}
            fields |= {
                "round": finished.round,
                "finished": asdict(replace(finished, metrics=metrics)),
            }
        checkpoint = self._last.model_copy(update=fields)
        self._commit(checkpoint)
        self._last, self._states.committed = checkpoint, checkpoint.states


def _brief(metrics: Mapping[str, object]) -> dict[str, object]:
    numbers = ((k[:_MOST_NAME], v) for k, v in metrics.items() if isinstance(v, int | float))
    return dict(islice(numbers, _MOST_METRICS))
