"""Replies that would ruin the model are dropped, and their senders are named."""

import numpy as np
import pytest

import umbel

POISON = """
    if client == 1:
        weights[0] = np.nan
    if client == 2:
        weights = np.ones(1)
"""
LEGACY = {
    "client": """
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def __init__(self, client):
            self.client = client

        def fit(self, parameters, config):
            good = parameters[0] + self.client
            return [{1: good * np.inf, 2: np.ones(1)}.get(self.client, good)], 1, {}

    app = ClientApp(client_fn=lambda c: Client(c.node_config["partition-id"]).to_client())
    """,
    "server": """
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerAppComponents, ServerConfig, strategy

    first = ndarrays_to_parameters([np.zeros(3)])
    fedavg = strategy.FedAvg(fraction_evaluate=0, min_fit_clients=5, initial_parameters=first)
    app = ServerApp(
        server_fn=lambda _: ServerAppComponents(strategy=fedavg, config=ServerConfig(2))
    )
    """,
}


@pytest.mark.parametrize("parts", [{"train": POISON}, LEGACY], ids=["message API", "legacy"])
def test_poisoned_replies_are_dropped_and_their_senders_named(make_app, parts):
    app = make_app(**parts)
    result = app.simulate(5)
    (weights,) = result.weights().values()
    np.testing.assert_allclose(weights, 2 * (0 + 3 + 4) / 3)
    assert app.final_failures() == [(r, c, "screened") for r in (1, 2) for c in (1, 2)]
    assert "client 1 sent NaN or infinity" in app.observer.failures[0].reason
    assert [(r.failed, r.participants) for r in result.rounds] == [(2, (0, 3, 4))] * 2


def test_screening_can_be_turned_off(make_app):
    assert np.isnan(make_app(train=POISON).simulate(2, screening=False).weights()["w"][0])


def test_run_in_which_every_reply_is_poisoned_fails(make_app):
    with pytest.raises(umbel.RunError, match="every client failed"):
        make_app(train="weights *= np.nan").simulate(2)


def test_model_with_batch_norm_and_integer_buffers_trains(make_app):
    network = """
    import torch

    def network():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    """
    app = make_app(
        client=f"""{network}
    app = ClientApp()

    @app.train()
    def train(message, context):
        net = network()
        net.load_state_dict(message.content["arrays"].to_torch_state_dict())
        for _ in range(10):
            x = 5 + torch.randn(64, 2)
            loss = (net(x)[:, 0] - x[:, 0] + 5).square().mean()
            net.zero_grad()
            loss.backward()
            for parameter in net.parameters():
                parameter.data -= 0.1 * parameter.grad
        metrics = MetricRecord({{"num-examples": 640, "loss": loss.item()}})
        content = {{"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}}
        return Message(RecordDict(content), reply_to=message)
    """,
        main=f"""{network}
    FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(network().state_dict()), 6)
    """,
    )
    result = app.simulate(4)
    assert not app.observer.failures
    assert result.rounds[-1].metrics["train"]["loss"] < 0.1
    assert result.weights()["0.num_batches_tracked"] == 60
    np.testing.assert_allclose(result.weights()["0.running_mean"], 5, atol=0.1)
