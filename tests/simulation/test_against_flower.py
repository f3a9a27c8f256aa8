"""The same apps on Umbel and on stock Flower, with Ray."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from benchmarks.isolation import loopback_only, quiet_environment

STEP = """
    def step(weights, context):
        images, labels = np.load(NOTES / "digits.npz").values()
        client, clients = (context.node_config[k] for k in ("partition-id", "num-partitions"))
        own = labels % clients == client
        x, y = (images[own] / 16).astype("float32"), np.eye(10, dtype="float32")[labels[own]]
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        calls["count"] += 1
        for _ in range(5):
            weights = weights - 0.05 / calls["count"] * x.T @ (x @ weights - y) / len(x)
        return weights, len(x)
"""
APPS = {
    "message API": {
        "top": STEP,
        "train": """
        weights, metrics["num-examples"] = step(message.content["arrays"]["w"].numpy(), context)
        """,
        "main": """
        from flwr.serverapp.strategy import FedAdam

        strategy = FedAdam(fraction_evaluate=0, min_train_nodes=4, min_available_nodes=4)
        result = strategy.start(grid, model(np.zeros((64, 10), "float32")), num_rounds=3)
        note("weights", result.arrays["w"].numpy().tolist())
        """,
    },
    "legacy": {
        "client": STEP
        + """
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def __init__(self, context):
            self.own_context = context

        def get_parameters(self, config):
            return [np.zeros((64, 10), "float32")]

        def fit(self, parameters, config):
            weights, count = step(parameters[0], self.own_context)
            return [weights], count, {}

    app = ClientApp(client_fn=lambda context: Client(context).to_client())
    """,
        "server": """
        from flwr.server import ServerAppComponents, ServerConfig, strategy

        def evaluate(number, parameters, config):
            if number == 3:
                note("weights", parameters[0].tolist())

        def server_fn(context):
            fedavg = strategy.FedAvg(
                fraction_evaluate=0, min_fit_clients=4, min_available_clients=4,
                evaluate_fn=evaluate
            )
            return ServerAppComponents(strategy=fedavg, config=ServerConfig(num_rounds=3))

        app = ServerApp(server_fn=server_fn)
        """,
    },
}
# Each further process of Ray would take seconds to start.
ONE_RAY_WORKER = {
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@pytest.mark.parametrize("parts", APPS.values(), ids=APPS)
def test_weights_match_stock_flowers_to_rounding(make_app, parts):
    app = make_app(**parts)
    np.savez(app.path / "notes/digits.npz", *load_digits(return_X_y=True))
    (weights,) = app.simulate(4).weights().values()
    arguments = app.path, "4", "{}", '{"num_cpus": 1, "num_gpus": 0}'
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        subprocess.run(
            [*loopback_only(), sys.executable, "-m", "benchmarks.stock", *arguments],
            env={**quiet_environment(Path(home)), **ONE_RAY_WORKER, "TMPDIR": home},
            cwd=Path(__file__).parents[2],
            check=True,
        )
    ours, flowers = app.notes("weights")
    assert weights.tolist() == ours
    assert np.abs(weights).max() > 0.01
    np.testing.assert_allclose(ours, flowers, rtol=1e-4, atol=1e-6)
