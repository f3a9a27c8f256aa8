"""The loop that stands in for `Strategy.start`: select, send, screen, aggregate, commit."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.app.strategies import central_privacy, has_stock_methods, min_nodes, privacy_of
from umbel.flower.codec.content import size_of
from umbel.flower.codec.state import StateCodec
from umbel.flower.patches.aggregation.interface import NothingToAverageError
from umbel.flower.patches.sampling import override_sampling
from umbel.rounds.checkpointer import Checkpointed, Checkpointer, TrainingState
from umbel.rounds.client_states import ClientStates
from umbel.rounds.exchange import PhaseExchange, SendPhase
from umbel.rounds.network import Network
from umbel.rounds.options import RoundOptions
from umbel.rounds.placement import AggregatorPlacement
from umbel.rounds.privacy import check_options
from umbel.rounds.ruin import ModelValidator
from umbel.rounds.screening.screen import Screen
from umbel.rounds.selector import ClientSelector
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints, Position

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class RoundLoop:
    """Runs the rounds of every call of `start`, and holds what lasts from one call to the next."""

    def __init__(
        self,
        options: RoundOptions,
        seed: int,
        network: Network,
        send_phase: SendPhase,
        tracker: RoundTracker,
        checkpoints: Checkpoints | None,
        client_states: ClientStates,
        server_state: RecordDict,
        screen: Screen | None = None,
        validator: ModelValidator | None = None,
    ) -> None:
        self.options = options
        self.network = network
        self.tracker = tracker
        self.client_states = client_states
        self.selector = ClientSelector(options, seed, network, tracker)
        self.placement = AggregatorPlacement(
            options.move_above_seconds, network, tracker, self.selector.forget_links
        )
        self._send_phase = send_phase
        self._checkpoints = checkpoints
        self._server_state = server_state
        self._screen = screen
        self._validator = validator
        self._calls = itertools.count(1)

    def start(
        self,
        strategy: Strategy,
        /,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
    ) -> Result:
        """Call the strategy's four methods as Flower does, and return the same `Result`."""
        tracker = self.tracker
        check_options(strategy, self.options, tracker)
        training = TrainingState(
            arrays=initial_arrays,
            train_config=ConfigRecord() if train_config is None else train_config,
            evaluate_config=ConfigRecord() if evaluate_config is None else evaluate_config,
        )
        exchange = PhaseExchange(
            grid=grid,
            send_phase=self._send_phase,
            timeout=timeout,
            network=self.network,
            selector=self.selector,
            tracker=tracker,
            screen=self._screen,
            noisy_replies=getattr(central_privacy(strategy), "num_sampled_clients", None),
            needs_utility=self.options.select == "utility",
        )
        checkpointer = self._new_checkpointer(
            strategy, training, {"evaluate_fn": evaluate_fn, "grid": grid}
        )
        phases = _Phases(strategy, training, exchange, evaluate_fn, checkpointer, self._validator)
        self.placement.handover_bytes = phases.handover_bytes
        if self._screen:
            self._screen.begin(strategy)

        strategy.summary()
        tracker.expect(num_rounds)
        restored = checkpointer.restore(num_rounds) if checkpointer else None
        done, outgoing = restored or (Position(0, 0), None)
        if self._validator:
            self._validator.start_from(training.arrays)
        if not restored:
            phases.evaluate_on_server(0)
        for number in range(done.round + done.is_whole, num_rounds + 1):
            with tracker.round(
                commit=partial(checkpointer.commit_round, number) if checkpointer else None
            ):
                if number > done.round:
                    if outgoing is None:
                        if checkpointer:
                            checkpointer.begin_round()
                        self.placement.review()
                    phases.train(number, outgoing)
                    outgoing = None
                phases.evaluate(number, outgoing, is_committed=number == done.round)
                outgoing = None
                self.selector.warn_of_unused_data(is_last_round=number == num_rounds)
        return training.result

    def _new_checkpointer(
        self, strategy: Strategy, training: TrainingState, extra_roots: Mapping[str, object]
    ) -> Checkpointer | None:
        if not self._checkpoints:
            return None
        parts: dict[str, Checkpointed] = {
            "selector": self.selector,
            "placement": self.placement,
            "network": self.network,
        }
        if self._screen:
            parts["screen"] = self._screen
        roots = {"strategy": strategy, "context.state": self._server_state}
        return Checkpointer(
            self._checkpoints,
            next(self._calls),
            training,
            roots,
            extra_roots,
            parts,
            self.client_states,
            self.tracker,
            keeps_scratch=self.network.clients_outlive_server,
        )


@dataclass(frozen=True, slots=True)
class _Phases:
    """The phases of the rounds of one call of `start`.

    A phase is given its `messages` if they were restored from a checkpoint, and else makes them.
    """

    strategy: Strategy
    training: TrainingState
    exchange: PhaseExchange
    evaluate_fn: Evaluate | None
    checkpointer: Checkpointer | None
    validator: ModelValidator | None

    def train(self, number: int, messages: list[Message] | None) -> None:
        training, network = self.training, self.exchange.network
        network.begin_phase(min_nodes(self.strategy, "train"))
        if messages is None:
            model_bytes = size_of(RecordDict({"arrays": training.arrays}))
            with override_sampling(partial(self.exchange.selector.sample, model_bytes)):
                messages = list(
                    self.strategy.configure_train(
                        number, training.arrays, training.train_config, self.exchange.grid
                    )
                )
            if messages and self.checkpointer and network.clients_outlive_server:
                self.checkpointer.commit_before_training(number, messages)
        trained, metrics = self.exchange.train(messages, partial(self._aggregate, number))
        if trained is not None:
            if self.validator:
                self.validator.check(trained)
            training.arrays = training.result.arrays = trained
        self._record("train", number, metrics)

    def _aggregate(
        self, number: int, replies: list[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        tracker = self.exchange.tracker
        try:
            arrays, metrics = self.strategy.aggregate_train(number, replies)
        except NothingToAverageError as error:
            tracker.discarded(str(error))
            return None, None
        if arrays is not None:
            tracker.aggregated(None)
        elif self.validator and metrics is None and tracker.failed_in_training():
            # If no client has failed, None is no failure: a strategy may keep its models itself.
            tracker.aggregated(f"{type(self.strategy).__name__} discarded the round")
        return arrays, metrics

    def evaluate(self, number: int, messages: list[Message] | None, *, is_committed: bool) -> None:
        if messages is None:
            messages = self._prepare_evaluation(number, is_committed=is_committed)
        else:
            self.exchange.network.begin_phase(min_nodes(self.strategy, "evaluate"))
        replies = self.exchange.evaluate(messages)
        self._record("evaluate", number, self.strategy.aggregate_evaluate(number, replies))
        self.evaluate_on_server(number)

    def _prepare_evaluation(self, number: int, *, is_committed: bool) -> list[Message]:
        """Make the messages, and first commit whatever a repeated round must not make again.

        That is a noisy model, since two versions from one round would give the noise away. On a
        cluster it is the messages too. One commit covers both, unless the strategy has code of the
        app's, which could send the model out while it makes the messages.
        """
        strategy, checkpointer, network = self.strategy, self.checkpointer, self.exchange.network
        must_commit_model = not is_committed and bool(privacy_of(strategy) or uses_system_entropy())
        keeps_messages = network.clients_outlive_server
        can_wait = keeps_messages and has_stock_methods(strategy, "configure_evaluate")
        if checkpointer and must_commit_model and not can_wait:
            checkpointer.commit_training(number)
        network.begin_phase(min_nodes(strategy, "evaluate"))
        messages = list(
            strategy.configure_evaluate(
                number, self.training.arrays, self.training.evaluate_config, self.exchange.grid
            )
        )
        if checkpointer and ((messages and keeps_messages) or (must_commit_model and can_wait)):
            checkpointer.commit_training(number, messages)
        return messages

    def evaluate_on_server(self, number: int) -> None:
        if self.evaluate_fn:
            self._record("server", number, self.evaluate_fn(number, self.training.arrays))

    def _record(self, source: str, number: int, metrics: MetricRecord | None) -> None:
        if metrics is not None:
            self.training.histories[source][number] = metrics
        if number:
            self.exchange.tracker.measured(source, metrics)

    def handover_bytes(self) -> int:
        document = StateCodec().save({"arrays": self.training.arrays, "state": vars(self.strategy)})
        return sum(map(len, document.parts))
