"""The ServerApp, which runs the strategy."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from . import model
from .data import test_set

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Average the clients' models, round after round."""
    strategy = FedAvg(
        fraction_train=float(context.run_config["fraction-train"]),
        fraction_evaluate=float(context.run_config["fraction-evaluate"]),
        min_train_nodes=1,
        min_evaluate_nodes=1,
        min_available_nodes=1,
    )
    strategy.start(
        grid,
        model.initial_arrays(),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=evaluate,
    )


def evaluate(_round: int, arrays: ArrayRecord) -> MetricRecord:
    """Evaluate the model on examples that no client has seen."""
    return MetricRecord({"accuracy": model.accuracy(arrays, test_set())})
