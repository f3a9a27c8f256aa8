"""The loop that stands in for `Strategy.start`."""

from collections.abc import Callable

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.rounds.tracker import RoundTracker


def run_rounds(
    tracker: RoundTracker,
    strategy: Strategy,
    /,
    grid: Grid,
    initial_arrays: ArrayRecord,
    num_rounds: int = 3,
    timeout: float = 3600,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
) -> Result:
    """Call the strategy's four methods as Flower does, and return the same `Result`."""
    result = Result()
    arrays = initial_arrays
    train_config = ConfigRecord() if train_config is None else train_config
    evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
    histories = {
        "train": result.train_metrics_clientapp,
        "evaluate": result.evaluate_metrics_clientapp,
        "server": result.evaluate_metrics_serverapp,
    }

    def record(source: str, number: int, metrics: MetricRecord | None) -> None:
        if metrics is not None:
            histories[source][number] = metrics
            if number:
                tracker.measured(source, metrics)

    strategy.summary()
    if evaluate_fn:
        record("server", 0, evaluate_fn(0, arrays))
    tracker.expect(num_rounds)
    for number in range(1, num_rounds + 1):
        with tracker.round():
            # The replies get no name here, so they are freed before the next ones arrive.
            messages = strategy.configure_train(number, arrays, train_config, grid)
            trained, metrics = strategy.aggregate_train(
                number, grid.send_and_receive(messages, timeout=timeout)
            )
            if trained is not None:
                arrays = result.arrays = trained
            record("train", number, metrics)

            messages = strategy.configure_evaluate(number, arrays, evaluate_config, grid)
            metrics = strategy.aggregate_evaluate(
                number, grid.send_and_receive(messages, timeout=timeout)
            )
            record("evaluate", number, metrics)
            if evaluate_fn:
                record("server", number, evaluate_fn(number, arrays))
    return result
