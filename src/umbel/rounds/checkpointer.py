"""Writes the checkpoints of one loop over rounds, and restores the last."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

from flwr.app import Message

from umbel.errors import InputError
from umbel.flower.adapter import LoopState
from umbel.flower.app.seeding import (
    random_state,
    reseed_from_system,
    restore_random_state,
    uses_system_entropy,
)
from umbel.flower.codec.initial_state import InitialState, recorded_rounds
from umbel.flower.codec.restorer import RestoreError
from umbel.flower.codec.state import StateCodec
from umbel.rounds.buffering.calls import CallCollector
from umbel.rounds.client_states import ClientStates, HeldState, readable, row_of, state_in
from umbel.rounds.interface import LoopGrid
from umbel.rounds.journal import Entries
from umbel.rounds.tracker import RoundTracker
from umbel.runs.attachments import Attachment
from umbel.runs.blobs import Document
from umbel.runs.borrowing import WEIGHTS
from umbel.runs.checkpoints import ChangedRows, Checkpoint, Checkpoints, Layer, Position, Snapshot
from umbel.runs.events import Round, from_record
from umbel.units import format_some

BUFFER = "buffer"
"""The name of the part that has the calls in flight under `--buffer`."""

_JOURNAL = "journal"
# Merging a long run's whole history would take ever more time and memory.
_SEALED_ROUNDS = 256
_HELD_ROUNDS = 4 * _SEALED_ROUNDS  # all before them are in sealed layers
_APPS_VALUES = (
    *(WEIGHTS, "strategy", "server", "client_manager"),
    *("context.state", "train_config", "evaluate_config"),
)


class Checkpointed(Protocol):
    """A part of Umbel whose state goes into each checkpoint."""

    def state(self) -> Mapping[str, object]:
        """Plain values, and arrays."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""


class Restored(NamedTuple):
    """The point from which a loop goes on."""

    position: Position
    outgoing: list[Message] | None = None
    """The messages of the phase that follows, if they were committed."""
    journal: Entries | None = None
    """The journal of that phase, if the app's own code had begun to send in it."""


def digests_of_state(state: Document) -> dict[str, str]:
    """Hash the weights and each part of the ServerApp's state in a checkpoint, by name."""
    # Of the buffered rounds, only the last is sure to be evaluated, which shows in that config. An
    # extension must not differ for that.
    ignored = "evaluate_config" if BUFFER in state.tree else None
    return StateCodec.digests(state, [name for name in _APPS_VALUES if name != ignored])


class Checkpointer:
    """Decides what goes into a checkpoint. `Checkpoints` stores it.

    Args:
        checkpoints: Where they are stored.
        call: Which of the app's loops this is, from 1.
        loop: The model, the app's objects and the metrics so far.
        roots: The app's objects that are saved whole, those of `loop` among them.
        parts: Umbel's own parts that have state, by name.
        client_states: Each client's `Context.state`, in a simulation.
        grid: The run's Grid.
        tracker: The run's tracker.
        keeps_last: Whether `commit_journal` may be called, which needs the last state in memory.
        collector: Has the calls in flight under `--buffer`, and the states to save for them.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        call: int,
        loop: LoopState,
        roots: Mapping[str, object],
        parts: Mapping[str, Checkpointed],
        client_states: ClientStates,
        grid: LoopGrid,
        tracker: RoundTracker,
        *,
        keeps_last: bool,
        collector: CallCollector | None,
    ) -> None:
        self.codec = StateCodec(roots, loop.variables)
        self._collector = collector
        self._states_before = collector.states_before if collector else {}
        self._unsettled: set[int] = set()
        """The clients whose changed state the last checkpoint has left out for a call in flight."""
        self._checkpoints = checkpoints
        self._call = call
        self._loop = loop
        self._roots = roots
        self._parts = {**parts, "tracker": tracker}
        self._client_states = client_states
        self._grid = grid
        self._tracker = tracker
        self._keeps_last = keeps_last
        self._initial: InitialState | None = None
        self._last: Snapshot | None = None
        self._rounds: dict[int, Round] = {}
        self._amended: set[int] = set()
        self._rounds_table = f"rounds-{call}"
        self._unsaved_in_rows: dict[str, str] = {}

    @property
    def has_last(self) -> bool:
        """Whether there is a checkpoint to which a journal can be added."""
        return self._last is not None

    def make_extensible(self, rounds: int) -> None:
        """Record the loop's state as it is before `restore`, and how many rounds it asks for."""
        self._initial = InitialState(self.codec, self._roots, rounds)
        self._checkpoints.begin(self._call, self._initial)

    def amend(self, number: int) -> None:
        """Have the next commit store an earlier round's metrics again, since they have grown."""
        self._amended.add(number)

    def commit_before_training(self, number: int, outgoing: list[Message] | None = None) -> None:
        """Commit the start of a round, and its messages if the strategy has made them."""
        self._commit(Position(self._call, number - 1), outgoing, None)

    def commit_training(self, number: int, outgoing: list[Message] | None = None) -> None:
        """Commit a round's training, and the messages for its evaluation if those are made."""
        self._commit(Position(self._call, number, is_whole=False), outgoing, None)

    def commit_round(self, number: int, finished: Round) -> None:
        """Commit a round that has ended."""
        self._rounds[number] = finished
        self._rounds.pop(number - _HELD_ROUNDS, None)
        self._commit(Position(self._call, number), None, finished)

    def commit_journal(self, entries: Entries) -> None:
        """Commit the last checkpoint once more, with the journal of the phase that follows it."""
        assert self._last is not None
        tree, parts = self._last.state
        state = Document(tree | {_JOURNAL: entries}, parts)
        self._checkpoints.commit(self._last._replace(state=state), self._tables(set()))

    def _commit(
        self, position: Position, outgoing: list[Message] | None, finished: Round | None
    ) -> None:
        self._tracker.raise_if_aborted()
        state = self.codec.save(
            {
                WEIGHTS: self._loop.arrays,
                **self._roots,
                "strategy_class": self._loop.name,
                **self._loop.state(),
                "outgoing": outgoing,
                "random": random_state(),
                **{name: part.state() for name, part in self._parts.items()},
            }
        )
        if self._initial:
            state = self._initial.add_to(state)
        # Round 0 is the server's evaluation of the first weights.
        rounds = {0, position.round} if position.round <= 1 else {position.round}
        rounds, self._amended = rounds | self._amended, set()
        snapshot = Snapshot(position, self._tracker.number - (not finished), state, self._unsaved)
        self._checkpoints.commit(snapshot, self._tables(rounds), finished)
        self._last = snapshot if self._keeps_last else None
        if unsaved := self._unsaved():
            self._tracker.notify(
                f"checkpoints cannot hold {format_some(unsaved)}, so "
                f"{self._checkpoints.head_store.unsaved_consequence}",
                topic=("unsaved", len(unsaved).bit_length()),
            )

    def _tables(self, rounds: set[int]) -> dict[str, ChangedRows]:
        changed = self._client_states.take_changed() | self._unsettled
        self._unsettled = changed & self._states_before.keys()
        return {
            "clients": ChangedRows(changed, self._encode_clients, self._states_on_disk),
            self._rounds_table: ChangedRows(
                rounds, self._encode_rounds, sealed_rows=_SEALED_ROUNDS
            ),
        }

    def _state_of(self, client: int) -> HeldState:
        before = self._states_before
        return before[client] if client in before else self._client_states.held(client)

    def _states_on_disk(self, clients: set[int]) -> dict[int, Attachment]:
        before = {c: s for c, s in self._states_before.items() if c in clients}
        on_disk = {c: s for c, s in before.items() if isinstance(s, Attachment)}
        return self._client_states.on_disk(clients - before.keys()) | on_disk

    def _unsaved(self) -> list[str]:
        unsaved = self.codec.unsaved | self._unsaved_in_rows
        names = [f"{path} ({kind})" for path, kind in unsaved.items()] + [*self._loop.unsaved]
        if self._collector and self._collector.has_later_states():
            names.append("the state of a client that the app has called during its buffered call")
        return (
            [*names, "the replies that the app has yet to pull"] if self._grid.open_calls else names
        )

    def restore(self, max_rounds: int) -> Restored | None:
        """Restore the last checkpoint of this loop, if there is one."""
        if not (checkpoint := self._checkpoints.load(self._call)):
            return None
        snapshot = checkpoint.snapshot
        saved, position = snapshot.state.tree["strategy_class"], snapshot.position
        if saved != self._loop.name or position.round > max_rounds:
            raise InputError(
                f"the run had come to round {position.round} of {saved}, but the app "
                f"now asks for {max_rounds} rounds of {self._loop.name}; start a new run"
            )
        self._last = snapshot if self._keeps_last else None
        if self._initial:
            self._initial.continue_from(snapshot.state)
        try:
            self._restore_tables(checkpoint)
            return self._restore_state(snapshot)
        except RestoreError as error:
            raise InputError(f"the checkpoint does not fit the app: {error}") from None

    def _restore_tables(self, checkpoint: Checkpoint) -> None:
        metrics: dict[int, object] = {}
        rounds: dict[int, Round] = {}
        for layer in checkpoint.tables[self._rounds_table]:
            for number, row in self._decode(layer).items():
                metrics[number] = row["metrics"]
                if row["round"]:  # the row that amends a long past round has only its metrics
                    rounds[number] = from_record(Round, row["round"])
        self._tracker.finish()
        for number in sorted(metrics):
            self._loop.restore_metrics(number, metrics[number])
        self._tracker.replay([rounds[number] for number in sorted(rounds)])
        self._rounds = {number: rounds[number] for number in sorted(rounds)[-_HELD_ROUNDS:]}
        layers = checkpoint.tables["clients"]
        clients = {key: row for layer in layers for key, row in self._decode(layer).items()}
        self._client_states.replace(
            {
                client: row if isinstance(row, Attachment) else state_in(row)
                for client, row in clients.items()
                if row
            }
        )

    def _restore_state(self, snapshot: Snapshot) -> Restored:
        tree, parts = dict(snapshot.state.tree), snapshot.state.parts
        journal = tree.pop(_JOURNAL, None)
        # A run that was seeded may go on without: the app's generators must then forget the seed.
        was_seeded = bool(tree["random"]["parts"])
        # After a shorter loop, the app may have drawn noise from them, which must not come again.
        rounds = recorded_rounds(snapshot.state)
        is_extended = self._initial and rounds not in (None, self._initial.rounds)
        needs_entropy = (was_seeded or is_extended) and uses_system_entropy()
        visit = reseed_from_system if needs_entropy else None
        state = self.codec.restore(Document(tree, parts), visit)
        self._loop.restore(state)
        for name, part in self._parts.items():
            part.restore(state[name])
        restore_random_state(state["random"])
        return Restored(snapshot.position, state.get("outgoing"), journal)  # optional in format 1

    def _decode(self, layer: Layer) -> dict[int, Any]:
        rows = StateCodec().restore(layer.rows).values()
        return dict(zip(layer.keys, rows, strict=True)) | layer.attached

    def _encode(self, rows: Mapping[str, object]) -> Document:
        plain = StateCodec()
        document = plain.save(rows)
        self._unsaved_in_rows |= plain.unsaved
        return document

    def _encode_clients(self, clients: list[int]) -> Document:
        states = {f"client {client}": readable(self._state_of(client)) for client in clients}
        return self._encode({name: state and row_of(state) for name, state in states.items()})

    def _encode_rounds(self, numbers: list[int]) -> Document:
        return self._encode(
            {
                f"round {number}": {
                    "round": asdict(self._rounds[number]) if number in self._rounds else None,
                    "metrics": self._loop.metrics_of(number),
                }
                for number in numbers
            }
        )
