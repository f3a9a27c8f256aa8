"""A legacy app with state on both sides: FedAdam, and clients that count their calls."""

import time
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import Context, MetricRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAdam
from flwr.serverapp import ServerApp

Values = dict[str, Scalar]


class CountingClient(NumPyClient):
    """Moves the weights by an amount that depends on every call so far."""

    def __init__(self, context: Context) -> None:
        record = context.state.metric_records.setdefault("calls", MetricRecord({"count": 0}))
        self.count = record["count"] = cast(int, record["count"]) + 1

    def fit(self, parameters: NDArrays, config: Values) -> tuple[NDArrays, int, Values]:
        """Train."""
        return [np.cos(parameters[0] + self.count * np.random.rand())], 1, {}

    def evaluate(self, parameters: NDArrays, config: Values) -> tuple[float, int, Values]:
        """Count the call, and evaluate nothing."""
        return float(self.count), 1, {}


def _components(context: Context) -> ServerAppComponents:
    gate, size = str(context.run_config["gate"]), int(context.run_config["size"])

    def await_gate(number: int, _parameters: NDArrays, _config: Values) -> None:
        while gate and number > Path(gate).stat().st_size:
            time.sleep(0.02)

    strategy = FedAdam(
        min_available_clients=int(context.run_config["nodes"]),
        initial_parameters=ndarrays_to_parameters([np.zeros(size, np.float32)]),
        evaluate_fn=await_gate,
    )
    config = ServerConfig(int(context.run_config["rounds"]))
    return ServerAppComponents(strategy=strategy, config=config)


client = ClientApp(lambda context: CountingClient(context).to_client())
server = ServerApp(server_fn=_components)
