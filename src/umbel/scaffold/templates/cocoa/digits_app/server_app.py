"""The ServerApp, which runs the strategy."""

from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from .data import EXAMPLES, FEATURES, Floats

app = ServerApp()


class CoCoA(FedAvg):
    """Adds the clients' changes to the weights. FedAvg only chooses the clients."""

    def __init__(self, regularization: float, gap: float, adding: bool, fraction: float) -> None:
        super().__init__(fraction, min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
        self.regularization, self.gap, self.adding = regularization, gap, adding
        self.weights: Floats = np.zeros(FEATURES)
        self.accepted: dict[int, int] = {}
        """For each node, the last round whose change is in the weights."""
        self.is_done = False

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Tell each client the weight of its update (gamma), and its damping (sigma)."""
        if self.is_done:
            return []
        messages = self._addressed(super().configure_train(server_round, arrays, config, grid))
        gamma = 1.0 if self.adding else 1 / len(messages)
        for message in messages:
            message.content.config_records["config"].update(
                gamma=gamma, sigma=gamma * len(messages)
            )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Add the changes that have arrived to the weights."""
        for reply in _usable(replies):
            self.weights = self.weights + reply.content.array_records["arrays"]["weights"].numpy()
            self.accepted[reply.metadata.src_node_id] = server_round
        return ArrayRecord({"weights": Array(self.weights)}), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask every client for its part of the objective."""
        if self.is_done:
            return []
        return self._addressed(super().configure_evaluate(server_round, arrays, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Compute the objective and the duality gap, if the replies cover every example."""
        records = [reply.content.metric_records["metrics"] for reply in _usable(replies)]
        count, loss, dual, right = (
            float(np.sum([record[key] for record in records]))
            for key in ("num-examples", "loss", "dual", "right")
        )
        if count != EXAMPLES:
            print(f"round {server_round}: no gap, with {count:.0f} of {EXAMPLES} examples heard of")
            return MetricRecord({"accuracy": right / count}) if count else None
        penalty = self.regularization * float(self.weights @ self.weights) / 2
        objective = loss / count + penalty
        gap = objective - (dual / count - penalty)
        self.is_done = gap <= self.gap
        return MetricRecord({"objective": objective, "gap": gap, "accuracy": right / count})

    def _addressed(self, messages: Iterable[Message]) -> list[Message]:
        """Give each message a config of its own."""
        messages = list(messages)
        for message in messages:
            config = ConfigRecord(dict(message.content.config_records["config"]))
            config["accepted-round"] = self.accepted.get(message.metadata.dst_node_id, 0)
            message.content = RecordDict({"arrays": message.content["arrays"], "config": config})
        return messages


def _usable(replies: Iterable[Message]) -> list[Message]:
    """Return the replies without errors, in a fixed order so that sums repeat exactly."""
    usable = (reply for reply in replies if not reply.has_error())
    return sorted(usable, key=lambda reply: reply.metadata.src_node_id)


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train until the gap is reached. Any rounds that are left then send nothing."""
    config = context.run_config
    if config["loss"] not in ("ridge", "logistic", "hinge"):
        raise ValueError(f"loss is {config['loss']!r}; choose ridge, logistic or hinge")
    strategy = CoCoA(
        regularization=float(config["regularization"]),
        gap=float(config["gap"]),
        adding=bool(config["adding"]),
        fraction=float(config["fraction-train"]),
    )
    arrays = ArrayRecord({"weights": Array(strategy.weights)})
    strategy.start(grid, arrays, num_rounds=int(config["rounds"]))
    if not strategy.is_done:
        print(f"the gap of {strategy.gap:g} has not been shown; give it more rounds")
