"""Runs the training and the evaluation of one round, with the commits between them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from umbel.flower.adapter import Exchange, Phase, ServerAdapter
from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.app.strategies import has_stock_methods, min_nodes, privacy_of, weight_key
from umbel.flower.codec.content import size_of
from umbel.flower.codec.fold import Fold, folding
from umbel.flower.patches.aggregation.interface import NothingToAverageError
from umbel.flower.patches.aggregation.weighted_sums import needs_only_sum
from umbel.flower.patches.sampling import Sample, override_sampling
from umbel.rounds.checkpointer import Checkpointer, Restored
from umbel.rounds.exchange import PhaseExchange
from umbel.rounds.journal import Journal, SecureJournal
from umbel.rounds.ruin import ModelValidator


class CustomPhase(Protocol):
    """Opens a phase that the app's own code runs."""

    def __call__(
        self, phase: Phase, number: int, point: Restored, *, is_secure: bool = False
    ) -> AbstractContextManager[Journal]:
        """`point` has the phase's earlier journal, if it is being repeated."""


@dataclass(slots=True)
class Phases:
    """The phases of the rounds of one strategy."""

    adapter: ServerAdapter
    exchange: PhaseExchange
    checkpointer: Checkpointer | None
    validator: ModelValidator | None
    custom_phase: CustomPhase
    has_trained: bool = False

    def run(self, number: int, point: Restored) -> None:
        """Run what is left of a round after `point`, the last checkpoint or the round before."""
        if point.position.is_whole:
            self._train(number, point)
            point = Restored(point.position)
        self.evaluate(number, point)

    def _train(self, number: int, point: Restored) -> None:
        adapter, exchange, messages = self.adapter, self.exchange, point.outgoing
        exchange.network.begin_phase(min_nodes(adapter.strategy, "train"))
        if messages is None and (own_code := adapter.custom_phase("train")):
            self._train_by(own_code, number, point)
            return
        if messages is None:
            with override_sampling(partial(self._sample, Journal())):
                messages = adapter.configure("train", number)
            if messages and self.checkpointer and exchange.network.clients_outlive_server:
                self.checkpointer.commit_before_training(number, messages)
        is_folded = exchange.network.folds and needs_only_sum(adapter.strategy)
        with folding(Fold(weight_key(adapter.strategy), len(messages)) if is_folded else None):
            exchange.train(messages, partial(self.aggregate, number, messages))

    def _train_by(
        self, own_code: Callable[[int, Exchange], object], number: int, point: Restored
    ) -> None:
        tracker, is_secure = self.exchange.tracker, self.adapter.is_secure
        if is_secure and SecureJournal.must_abandon(point.journal):
            tracker.notify(
                f"round {number} leaves the model as it was: its aggregator was lost after clients "
                "may have sent their masked updates, and they must not send two"
            )
            return
        with (
            self.custom_phase("train", number, point, is_secure=is_secure) as journal,
            override_sampling(partial(self._sample, journal)),
        ):
            try:
                own_code(number, partial(self.exchange.train, aggregate=list))
            except NothingToAverageError as error:
                tracker.discarded(str(error))
        self.exchange.learn_from_own_calls()
        self._accept_model()

    def _sample(self, journal: Journal, grid: Grid, min_count: int, count: int) -> Sample | None:
        model_bytes = size_of(RecordDict({"arrays": self.adapter.arrays}))
        return journal.sample(self.exchange.selector.sample(model_bytes, grid, min_count, count))

    def aggregate(self, number: int, messages: Sequence[Message], replies: list[Message]) -> None:
        """Have the strategy make the next model, and check that."""
        tracker = self.exchange.tracker
        try:
            has_model, has_metrics = self.adapter.aggregate_train(number, messages, replies)
        except NothingToAverageError as error:
            tracker.discarded(str(error))
            return
        if has_model:
            tracker.aggregated(None)
            self._accept_model()
        elif self.validator and not has_metrics and tracker.failed_in_training():
            # If no client has failed, None is no failure: a strategy may keep its models itself.
            tracker.aggregated(f"{self.adapter.name} discarded the round")

    def _accept_model(self) -> None:
        if self.validator:
            self.validator.check(self.adapter.arrays)
        self.has_trained = True

    def evaluate(self, number: int, point: Restored) -> None:
        """Evaluate the present model on the clients and on the server, and wait for both."""
        adapter, messages = self.adapter, point.outgoing
        own_code = adapter.custom_phase("evaluate") if messages is None else None
        if messages is None:
            messages = self._prepare_evaluation(number, point, has_own_code=bool(own_code))
        else:
            self.exchange.network.begin_phase(min_nodes(adapter.strategy, "evaluate"))
        if own_code:
            with self.custom_phase("evaluate", number, point):
                own_code(number, self.exchange.evaluate)
        else:
            adapter.aggregate_evaluate(number, messages, self.exchange.evaluate(messages))
        if not adapter.evaluates_on_server_first:
            adapter.evaluate_on_server(number)

    def _prepare_evaluation(
        self, number: int, point: Restored, *, has_own_code: bool
    ) -> list[Message]:
        """Make the messages, and first commit whatever a repeated round must not make again.

        That is a noisy model, since two versions from one round would give the noise away. On a
        cluster it is the messages too. One commit covers both, unless code of the app's runs in
        between, which could send the model out.
        """
        adapter, checkpointer, network = self.adapter, self.checkpointer, self.exchange.network
        keeps_messages = network.clients_outlive_server
        must_commit_model = point.position.is_whole and bool(
            privacy_of(adapter.strategy)
            or uses_system_entropy()
            or (has_own_code and keeps_messages)
        )
        can_wait = keeps_messages and not has_own_code and self._only_flower_prepares_evaluation()
        if checkpointer and must_commit_model and not can_wait:
            checkpointer.commit_training(number)
        if adapter.evaluates_on_server_first:
            adapter.evaluate_on_server(number)
        network.begin_phase(min_nodes(adapter.strategy, "evaluate"))
        messages = [] if has_own_code else adapter.configure("evaluate", number)
        if checkpointer and ((messages and keeps_messages) or (must_commit_model and can_wait)):
            checkpointer.commit_training(number, messages)
        return messages

    def _only_flower_prepares_evaluation(self) -> bool:
        is_stock = has_stock_methods(self.adapter.strategy, "configure_evaluate")
        return is_stock and not self.adapter.evaluates_on_server_first
