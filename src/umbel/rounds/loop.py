"""The loop that stands in for `Strategy.start`: select, send, screen, aggregate, commit."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.flower.replies import size_of
from umbel.flower.sampling import steering
from umbel.flower.seeding import uses_system_entropy
from umbel.flower.state import State
from umbel.flower.strategies import central_privacy, least_nodes, privacy_of
from umbel.rounds.exchange import Exchange
from umbel.rounds.keeper import Keeper, Remembering, Training
from umbel.rounds.network import Network
from umbel.rounds.placement import Placement
from umbel.rounds.privacy import check_rules
from umbel.rounds.rules import Rules
from umbel.rounds.screening import Screen
from umbel.rounds.selector import Selector
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints, Position
from umbel.workers.states import NodeStates

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class RoundLoop:
    """Holds the parts that last for a whole run, however often its app calls `start`."""

    def __init__(
        self,
        rules: Rules,
        seed: int,
        network: Network,
        tracker: RoundTracker,
        checkpoints: Checkpoints | None,
        nodes: NodeStates,
        server_state: RecordDict,
    ) -> None:
        self.rules = rules
        self.network = network
        self.tracker = tracker
        self.nodes = nodes
        self.selector = Selector(rules, seed, network, tracker)
        self.placement = Placement(rules.move_above, network, tracker, self.selector.forget_links)
        self._checkpoints = checkpoints
        self._server_state = server_state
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
        check_rules(strategy, self.rules, tracker)
        training = Training(
            arrays=initial_arrays,
            train_config=ConfigRecord() if train_config is None else train_config,
            evaluate_config=ConfigRecord() if evaluate_config is None else evaluate_config,
        )
        screen = Screen(strategy)
        exchange = Exchange(
            grid=grid,
            timeout=timeout,
            network=self.network,
            selector=self.selector,
            tracker=tracker,
            screen=screen if self.rules.screening else None,
            noisy_replies=getattr(central_privacy(strategy), "num_sampled_clients", None),
            needs_worth=self.rules.select == "utility",
        )
        call = _Call(strategy, training, exchange, evaluate_fn)
        self.placement.handover_bytes = call.handover_bytes
        roots = {
            "strategy": strategy,
            "context.state": self._server_state,
        }
        nearby = {"evaluate_fn": evaluate_fn, "grid": grid}
        parts: dict[str, Remembering] = {
            "selector": self.selector,
            "placement": self.placement,
            "network": self.network,
            "screen": screen,
        }
        keeper = self._checkpoints and Keeper(
            self._checkpoints,
            next(self._calls),
            training,
            roots,
            nearby,
            parts,
            self.nodes,
            tracker,
        )

        strategy.summary()
        tracker.expect(num_rounds)
        done = (keeper and keeper.restore(num_rounds)) or Position(0, 0)
        if not done.round:
            call.evaluate_on_server(0)
        for number in range(done.round + done.is_whole, num_rounds + 1):
            with tracker.round(commit=partial(keeper.commit, number) if keeper else None):
                if number > done.round:
                    self.placement.review()
                    call.train(number)
                    # Two noisy models from one round would give the noise away, so a model that
                    # has been sent out is never trained again.
                    if keeper and (privacy_of(strategy) or uses_system_entropy()):
                        keeper.commit(number, None)
                call.evaluate(number)
                self.selector.warn_of_unused_data(is_last_round=number == num_rounds)
        return training.result


@dataclass(frozen=True, slots=True)
class _Call:
    strategy: Strategy
    training: Training
    exchange: Exchange
    evaluate_fn: Evaluate | None

    def train(self, number: int) -> None:
        training, selector = self.training, self.exchange.selector
        model_bytes = size_of(RecordDict({"arrays": training.arrays}))
        self.exchange.network.begin_phase(least_nodes(self.strategy, "train"))
        with steering(partial(selector.sample, model_bytes)):
            messages = list(
                self.strategy.configure_train(
                    number, training.arrays, training.train_config, self.exchange.grid
                )
            )
        trained, metrics = self.strategy.aggregate_train(
            number, self.exchange(messages, is_training=True)
        )
        if trained is not None:
            training.arrays = training.result.arrays = trained
        self._record("train", number, metrics)

    def evaluate(self, number: int) -> None:
        self.exchange.network.begin_phase(least_nodes(self.strategy, "evaluate"))
        messages = self.strategy.configure_evaluate(
            number, self.training.arrays, self.training.evaluate_config, self.exchange.grid
        )
        replies = self.exchange(messages, is_training=False)
        self._record("evaluate", number, self.strategy.aggregate_evaluate(number, replies))
        self.evaluate_on_server(number)

    def evaluate_on_server(self, number: int) -> None:
        if self.evaluate_fn:
            self._record("server", number, self.evaluate_fn(number, self.training.arrays))

    def _record(self, source: str, number: int, metrics: MetricRecord | None) -> None:
        if metrics is not None:
            self.training.histories[source][number] = metrics
            if number:
                self.exchange.tracker.measured(source, metrics)

    def handover_bytes(self) -> int:
        document = State().save({"arrays": self.training.arrays, "state": vars(self.strategy)})
        return sum(map(len, document.parts))
