"""Writes a checkpoint after each round of one call of `Strategy.start`, and restores the last."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import Result

from umbel.errors import InputError
from umbel.flower.app.seeding import (
    random_state,
    reseed_from_system,
    restore_random_state,
    uses_system_entropy,
)
from umbel.flower.calls import ClientState
from umbel.flower.codec.packing import pack, unpack
from umbel.flower.codec.state import RestoreError, StateCodec
from umbel.rounds.client_states import ClientStates
from umbel.rounds.tracker import RoundTracker
from umbel.runs.blobs import Document
from umbel.runs.checkpoints import ChangedRows, Checkpoint, Checkpoints, Position
from umbel.runs.events import Round
from umbel.units import format_some


class Checkpointed(Protocol):
    """A part of Umbel whose state goes into each checkpoint."""

    def state(self) -> Mapping[str, object]:
        """Plain values, and arrays."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""


@dataclass(slots=True, kw_only=True)
class TrainingState:
    """What one call of `start` carries from round to round."""

    arrays: ArrayRecord
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    result: Result = field(default_factory=Result)

    @property
    def histories(self) -> dict[str, dict[int, MetricRecord]]:
        """The result's metrics, by their source and then by round."""
        return {
            "train": self.result.train_metrics_clientapp,
            "evaluate": self.result.evaluate_metrics_clientapp,
            "server": self.result.evaluate_metrics_serverapp,
        }


class Restored(NamedTuple):
    """The point from which a resumed call of `start` goes on."""

    position: Position
    outgoing: list[Message] | None
    """The messages of the phase that follows, if they were committed."""


class Checkpointer:
    """Decides what goes into a checkpoint. `Checkpoints` stores it.

    Args:
        checkpoints: Where they are stored.
        call: Which of the app's calls of `start` this is, from 1.
        training: The model, the configs and the metrics so far.
        roots: The app's objects whose state is saved, by name.
        nearby: Objects through which further variables of the app can be reached.
        parts: Umbel's own parts that have state, by name.
        client_states: Each client's `Context.state`, in a simulation.
        tracker: The run's tracker.
        keeps_scratch: Whether a commit within a round also holds the variables that only the app's
            helper functions use, since the round's earlier phases are not run again.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        call: int,
        training: TrainingState,
        roots: Mapping[str, object],
        extra_roots: Mapping[str, object],
        parts: Mapping[str, Checkpointed],
        client_states: ClientStates,
        tracker: RoundTracker,
        *,
        keeps_scratch: bool,
    ) -> None:
        self._checkpoints = checkpoints
        self._call = call
        self._training = training
        self._parts = {**parts, "tracker": tracker}
        self._client_states = client_states
        self._tracker = tracker
        self._roots = {
            **roots,
            "train_config": training.train_config,
            "evaluate_config": training.evaluate_config,
        }
        self._state = StateCodec(self._roots, {**extra_roots, "initial_arrays": training.arrays})
        self._rounds: dict[int, Round] = {}
        self._weights: list[tuple[str, bytes]] | None = None
        """The weights of the last commit."""
        self._rounds_table = f"rounds-{call}"
        self._keeps_scratch = keeps_scratch
        self.begin_round()

    def begin_round(self) -> None:
        """Called before a round makes its first messages."""
        if self._keeps_scratch:
            self._state.watch_indirect_variables()

    def commit_before_training(self, number: int, outgoing: list[Message]) -> None:
        """Commit the messages that begin a round, with the strategy as it is after making them."""
        self._commit(Position(self._call, number - 1), outgoing, None)

    def commit_training(self, number: int, outgoing: list[Message] | None = None) -> None:
        """Commit a round's training, and the messages for its evaluation if those are made."""
        self._commit(Position(self._call, number, is_whole=False), outgoing, None)

    def commit_round(self, number: int, finished: Round) -> None:
        """Commit a round that has ended."""
        self._rounds[number] = finished
        self._commit(Position(self._call, number), None, finished)

    def _commit(
        self, position: Position, outgoing: list[Message] | None, finished: Round | None
    ) -> None:
        self._tracker.raise_if_aborted()
        training = self._training
        # Round 0 is the server's evaluation of the first weights.
        rounds = {0, position.round} if position.round <= 1 else {position.round}
        weights = [(key, array.data) for key, array in training.arrays.items()]
        has_same_weights, self._weights = weights == self._weights, weights
        state = self._state.save(
            {
                **self._roots,
                "strategy_class": type(self._roots["strategy"]).__qualname__,
                "arrays": training.arrays,
                "is_trained": training.arrays is training.result.arrays,
                "outgoing": outgoing,
                "random": random_state(),
                **{name: part.state() for name, part in self._parts.items()},
            },
            with_indirect_variables=not finished,
        )
        self._checkpoints.commit(
            position,
            self._tracker.number - (not finished),
            state,
            {
                "clients": ChangedRows(self._client_states.take_changed(), self._encode_clients),
                self._rounds_table: ChangedRows(rounds, self._encode_rounds),
            },
            lambda: [f"{path} ({kind})" for path, kind in self._state.unsaved.items()],
            finished,
            may_borrow=has_same_weights,
        )
        if unsaved := self._state.unsaved:
            self._tracker.notify(
                f"checkpoints cannot hold {format_some([f'{p} ({k})' for p, k in unsaved.items()])}"
                f", so {self._checkpoints.head_store.unsaved_consequence}",
                topic=("unsaved", len(unsaved).bit_length()),
            )

    def restore(self, max_rounds: int) -> Restored | None:
        """Restore the last checkpoint of this call of `start`, if there is one."""
        if not (checkpoint := self._checkpoints.load(self._call)):
            return None
        saved, given = checkpoint.state.tree["strategy_class"], type(self._roots["strategy"])
        if saved != given.__qualname__ or checkpoint.position.round > max_rounds:
            raise InputError(
                f"the run had come to round {checkpoint.position.round} of {saved}, but the app "
                f"now asks for {max_rounds} rounds of {given.__qualname__}; start a new run"
            )
        try:
            return Restored(checkpoint.position, self._restore(checkpoint))
        except RestoreError as error:
            raise InputError(f"the checkpoint does not fit the app: {error}") from None

    def _restore(self, checkpoint: Checkpoint) -> list[Message] | None:
        training = self._training
        rows = {
            table: {key: row for keys, layer in layers for key, row in self._decode(keys, layer)}
            for table, layers in checkpoint.tables.items()
        }
        for number, row in sorted(rows[self._rounds_table].items()):
            for source, metrics in row["metrics"].items():
                training.histories[source][number] = metrics
            if row["round"]:
                self._rounds[number] = Round(**row["round"])
        self._tracker.replay(list(self._rounds.values()))
        self._client_states.replace(
            {
                client: ClientState(pack(row["state"]), row["node_config"])
                for client, row in rows["clients"].items()
                if row
            }
        )
        # A run that was seeded may go on without: the app's generators must then forget the seed.
        was_seeded = bool(checkpoint.state.tree["random"]["parts"])
        visit = reseed_from_system if was_seeded and uses_system_entropy() else None
        state = self._state.restore(checkpoint.state, visit)
        training.arrays = state["arrays"]
        if state["is_trained"]:
            training.result.arrays = training.arrays
        for name, part in self._parts.items():
            part.restore(state[name])
        restore_random_state(state["random"])
        return state.get("outgoing")  # optional in format 1

    def _decode(self, keys: list[int], layer: Document) -> list[tuple[int, Any]]:
        return list(zip(keys, StateCodec().restore(layer).values(), strict=True))

    def _encode(self, rows: Mapping[str, object]) -> Document:
        plain = StateCodec()
        document = plain.save(rows)
        self._state.unsaved |= plain.unsaved
        return document

    def _encode_clients(self, clients: list[int]) -> Document:
        client_states = {client: self._client_states.get(client) for client in clients}
        return self._encode(
            {
                f"client {client}": node
                and {"state": unpack(node.state), "node_config": node.node_config}
                for client, node in client_states.items()
            }
        )

    def _encode_rounds(self, numbers: list[int]) -> Document:
        histories = self._training.histories.items()
        return self._encode(
            {
                f"round {number}": {
                    "round": asdict(self._rounds[number]) if number in self._rounds else None,
                    "metrics": {source: h[number] for source, h in histories if number in h},
                }
                for number in numbers
            }
        )
