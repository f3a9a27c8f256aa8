"""Replies are spilled to disk, so the server's memory does not grow with the clients."""

import numpy as np
import pytest

PEAK = 'note("peak", int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))'
APPS = {
    "message API": {
        "main": f"""
        from flwr.serverapp.strategy import FedAdam

        FedAdam(fraction_evaluate=0).start(grid, model(np.zeros(5 * MB, "f4")), 1)
        {PEAK}
        """
    },
    "legacy": {
        "client": """
        from flwr.client import NumPyClient

        class Client(NumPyClient):
            def fit(self, parameters, config):
                return [layer + 1 for layer in parameters], 1, {}

        app = ClientApp(client_fn=lambda _: Client().to_client())
        """,
        "server": f"""
        import pickle
        from flwr.common import ndarrays_to_parameters
        from flwr.server import ServerAppComponents, ServerConfig, strategy

        def evaluate(number, layers, config):
            assert np.allclose(layers[1], number)
            if number:
                {PEAK}

        first = ndarrays_to_parameters([np.zeros(MB, "f4")] * 5)

        class Looking(strategy.FedAvg):
            def aggregate_fit(self, number, results, failures):
                tensors = results[-1][1].parameters.tensors
                assert isinstance(tensors, list) and tensors == list(tensors) == [] + tensors
                assert pickle.loads(pickle.dumps(tensors))[1:] == tensors[1:]
                return super().aggregate_fit(number, results, failures)

        fedavg = Looking(
            fraction_evaluate=0, initial_parameters=first, evaluate_fn=evaluate
        )
        app = ServerApp(server_fn=lambda _: ServerAppComponents(strategy=fedavg))
        """,
    },
}


@pytest.mark.fresh_processes
@pytest.mark.parametrize("parts", APPS.values(), ids=APPS)
def test_ten_times_the_clients_cost_the_server_under_a_quarter_more_memory(make_app, parts):
    app = make_app(**parts)
    for clients in (8, 80):
        assert len(app.simulate(clients).rounds[0].participants) == clients
    few, many = app.notes("peak")
    assert many < 1.25 * few


@pytest.mark.parametrize("name", ["FedAvg", "FedMedian", "MultiKrum"])
def test_weights_are_the_same_bits_whether_replies_were_on_disk_or_not(make_app, pin_cores, name):
    pin_cores(1)
    app = make_app(
        train="weights = weights + np.random.rand(*weights.shape)",
        main=f"""
        from flwr.serverapp.strategy import {name}

        class Noting({name}):
            def aggregate_train(self, number, replies):
                note("on disk", sum("data" not in vars(r.content["arrays"]["w"]) for r in replies))
                return super().aggregate_train(number, replies)

        Noting(fraction_evaluate=0).start(grid, model(np.zeros(MB // 4)), 1)
        """,
    )
    roomy, tight = app.simulate(24, memory="2GB"), app.simulate(24, memory="500MB")
    assert roomy.weights_sha256 == tight.weights_sha256
    assert np.ptp(tight.weights()["w"]) > 0
    none, some = app.notes("on disk")
    assert none == 0 < some
