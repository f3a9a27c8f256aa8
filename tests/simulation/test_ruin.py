"""A run whose model is ruined, or is never trained, fails and says why."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import events, run_umbel

DIVIDES_BY_ZERO = """
    class Careless(FedAvg):
        def aggregate_train(self, round, replies):
            arrays, metrics = super().aggregate_train(round, replies)
            return model(arrays["w"].numpy() / (round != 3)), metrics

    try:
        Careless(1, 0).start(grid, model(), 5)
    except Exception:
        pass
"""
OWN_LOOP = """
    weights = np.zeros(3)
    for round in range(1, 6):
        config = ConfigRecord({"server-round": round})
        content = RecordDict({"control": model(), "arrays": model(weights), "config": config})
        replies = grid.send_and_receive([Message(content, n, "train") for n in grid.get_node_ids()])
        weights = np.mean([r.content["arrays"]["w"].numpy() for r in replies], 0) / (round != 3)
"""
LEGACY_CLIENT = """
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], %s

    app = ClientApp(client_fn=lambda context: Client().to_client())
"""
LEGACY_SERVER = """
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import ServerAppComponents, ServerConfig, strategy
    from flwr.server.strategy.aggregate import aggregate

    class Careless(strategy.FedAvg):
        def aggregate_fit(self, round, results, failures):
            if not results:
                return None, {}
            pairs = [(parameters_to_ndarrays(r.parameters), r.num_examples) for _, r in results]
            (mean,) = aggregate(pairs)
            return ndarrays_to_parameters([mean / (round != 3)]), {}

    first = ndarrays_to_parameters([np.zeros(3)])
    fedavg = Careless(fraction_evaluate=0, initial_parameters=first)
    components = ServerAppComponents(strategy=fedavg, config=ServerConfig(5))
    app = ServerApp(server_fn=lambda _: components)
"""


@pytest.mark.parametrize(
    "parts",
    [
        {"main": DIVIDES_BY_ZERO},
        {"main": OWN_LOOP},
        {"client": LEGACY_CLIENT % "1, {}", "server": LEGACY_SERVER},
    ],
    ids=["Strategy.start", "own loop", "legacy"],
)
def test_run_ends_at_the_round_that_leaves_weights_not_finite(make_app, parts):
    done = run_umbel("simulate", make_app(**parts).path, "--clients", 3, "--out", "run")
    assert done.returncode == 1
    assert "error: round 3 has ruined the model" in done.stderr
    assert "The last good model is in" in done.stderr
    assert "--resume" not in done.stderr
    (weights,) = load_file("run/weights.safetensors").values()
    assert weights.tolist() == [2] * 3
    assert [event["status"] for event in events("run", "end")] == ["failed"]


def test_app_may_diverge_on_purpose(make_app):
    result = make_app(main=DIVIDES_BY_ZERO).simulate(3, screening=False)
    assert (len(result.rounds), np.isinf(result.weights()["w"]).all()) == (5, True)


def test_server_optimizer_that_makes_a_variance_negative_is_named(make_app):
    app = make_app(
        train="""
        arrays = model(weights)
        arrays["norm.running_var"] = Array(np.array([0.01]))
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
        """,
        main="""
        from flwr.serverapp.strategy import FedAdam
        first = ArrayRecord({"w": Array(np.ones(1)), "norm.running_var": Array(np.ones(1))})
        FedAdam(fraction_evaluate=0).start(grid, first, 30)
        """,
    )
    with pytest.raises(umbel.RunError, match=r'variance "norm.running_var" is negative.*FedAdam'):
        app.simulate(2, out="run")
    assert 0 < load_file("run/weights.safetensors")["norm.running_var"] < 0.2


def test_run_whose_updates_cease_to_be_finite_has_diverged_also_when_resumed(make_app):
    app = make_app(train="weights *= np.inf if round > 1 else 1")
    for resume in (False, True):
        with pytest.raises(umbel.RunError, match="diverged: from round 2 on, every update held"):
            app.simulate(3, out="run", resume=resume)
        assert load_file("run/weights.safetensors")["w"].tolist() == [1] * 3


def test_one_round_of_nan_is_only_a_round_lost(make_app):
    app = make_app(train="weights *= np.nan if round == 1 else 1")
    assert app.simulate(3).weights()["w"].tolist() == [1] * 3


@pytest.mark.parametrize(
    ("returned", "failed", "cause"),
    [
        ("0, {}", 0, "nothing was trained in rounds 1 to 5.*no client that replied had any examp"),
        ("1, {'recall': [0.5, 1.0]}", 2, 'every client failed.*the metric "recall" is a list'),
    ],
    ids=["no examples", "a list as a metric"],
)
def test_legacy_run_that_trains_nothing_fails_with_the_cause(make_app, returned, failed, cause):
    app = make_app(client=LEGACY_CLIENT % returned, server=LEGACY_SERVER)
    with pytest.raises(umbel.RunError, match=cause):
        app.simulate(2, out="run")
    assert [event["failed"] for event in events("run", "round")] == [failed] * 5
