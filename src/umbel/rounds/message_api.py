"""Adapts `Strategy.start`, of Flower's message API, to the round loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.flower.adapter import Aggregated, Phase, ServerAdapter
from umbel.flower.codec.variables import constant
from umbel.rounds.tracker import RoundTracker

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class StrategyAdapter(ServerAdapter):
    """Calls a strategy's four methods as Flower does, and fills the same `Result`.

    After the tracker, it takes the arguments of `Strategy.start`.
    """

    strategy: Strategy

    def __init__(
        self,
        tracker: RoundTracker,
        strategy: Strategy,
        /,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
    ) -> None:
        self.strategy, self.grid, self.timeout = strategy, grid, timeout
        self.name, self.rounds, self.result = type(strategy).__qualname__, num_rounds, Result()
        self._tracker = tracker
        self._arrays = initial_arrays
        self._evaluate_fn = evaluate_fn
        self._configs = {
            "train": ConfigRecord() if train_config is None else train_config,
            "evaluate": ConfigRecord() if evaluate_config is None else evaluate_config,
        }
        self._histories = {
            "train": self.result.train_metrics_clientapp,
            "evaluate": self.result.evaluate_metrics_clientapp,
            "server": self.result.evaluate_metrics_serverapp,
        }
        self.roots = {"strategy": strategy} | {f"{p}_config": c for p, c in self._configs.items()}
        given = {"evaluate_fn": evaluate_fn, "grid": grid, "initial_arrays": initial_arrays}
        self.variables = {name: constant(value) for name, value in given.items()}

    @property
    def arrays(self) -> ArrayRecord:
        """The present weights."""
        return self._arrays

    def begin(self) -> None:
        """Evaluate the first weights on the server."""
        self.strategy.summary()
        self.evaluate_on_server(0)

    def configure(self, phase: Phase, number: int) -> list[Message]:
        """Have the strategy make a phase's messages."""
        configure = getattr(self.strategy, f"configure_{phase}")
        return list(configure(number, self._arrays, self._configs[phase], self.grid))

    def aggregate_train(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> Aggregated:
        """Have the strategy make the next model."""
        arrays, metrics = self.strategy.aggregate_train(number, replies)
        if arrays is not None:
            self._arrays = self.result.arrays = arrays
        self._record("train", number, metrics)
        return Aggregated(arrays is not None, metrics is not None)

    def aggregate_evaluate(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> None:
        """Have the strategy aggregate the clients' evaluations."""
        self._record("evaluate", number, self.strategy.aggregate_evaluate(number, replies))

    def evaluate_on_server(self, number: int) -> None:
        """Call `evaluate_fn`, if there is one."""
        if self._evaluate_fn:
            self._record("server", number, self._evaluate_fn(number, self._arrays))

    def state(self) -> Mapping[str, object]:
        """Whether the `Result` has weights yet."""
        return {"is_trained": self._arrays is self.result.arrays}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._arrays = state["arrays"]
        if state["is_trained"]:
            self.result.arrays = self._arrays

    def metrics_of(self, number: int) -> object:
        """A round's metrics in the `Result`, by their source."""
        return {source: h[number] for source, h in self._histories.items() if number in h}

    def restore_metrics(self, number: int, metrics: Any) -> None:
        """Put back what `metrics_of` gave."""
        for source, record in metrics.items():
            self._histories[source][number] = record

    def _record(self, source: str, number: int, metrics: MetricRecord | None) -> None:
        if metrics is not None:
            self._histories[source][number] = metrics
        if number:
            self._tracker.measured(source, metrics)
        else:
            self._tracker.measured_initially(metrics)
