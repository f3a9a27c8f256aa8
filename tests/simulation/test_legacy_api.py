"""Apps that use Flower's legacy API, with NumPyClient or SecAgg+, run unchanged."""

import numpy as np
import pytest

import umbel

LEGACY_CLIENT = """
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod

    class Client(NumPyClient):
        def __init__(self, context):
            self.number = context.node_config["partition-id"]

        def get_parameters(self, config):
            return [np.zeros(3)]

        def fit(self, parameters, config):
            if self.number in FAILING:
                raise ValueError("no data")
            return [parameters[0] + self.number / 10], 1, {}

        def evaluate(self, parameters, config):
            return float(self.number), 1, {}

    FAILING = %s
    app = ClientApp(client_fn=lambda context: Client(context).to_client(), mods=%s)
"""
LEGACY_SERVER = """
    from flwr.server import ServerAppComponents, ServerConfig, strategy

    class Strategy(strategy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            note("fits", [len(results), [str(failure) for failure in failures]])
            return super().aggregate_fit(server_round, results, failures)

    def server_fn(context):
        config = ServerConfig(context.run_config["rounds"], context.run_config["timeout"])
        return ServerAppComponents(strategy=Strategy(), config=config)

    app = ServerApp(server_fn=server_fn)
"""
SECAGG = """
    from flwr.server import LegacyContext, ServerConfig, strategy
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    workflow = DefaultWorkflow(SecAggPlusWorkflow(5, 3, max_weight=1))
    workflow(grid, LegacyContext(context, ServerConfig(2), strategy.FedAvg()))
"""


def test_legacy_app_runs_and_reports_its_rounds(make_app):
    app = make_app(client=LEGACY_CLIENT % ([], []), server=LEGACY_SERVER)
    result = app.simulate(5)
    np.testing.assert_allclose(*result.weights().values(), [0.4] * 3)
    assert [(r.round, r.metrics) for r in result.rounds] == [
        (number, {"evaluate": {"loss": 2.0}}) for number in (1, 2)
    ]


def test_legacy_strategy_is_handed_the_failures(make_app):
    app = make_app(client=LEGACY_CLIENT % ([2], []), server=LEGACY_SERVER)
    assert app.simulate(4).rounds[0].failed == 1
    successes, (failure,) = app.notes("fits")[0]
    assert successes == 3
    assert "client 2 raised ValueError: no data" in failure


def test_legacy_round_timeout_stops_a_client(make_app):
    client = LEGACY_CLIENT.replace('raise ValueError("no data")', "hang()") % ([0], [])
    app = make_app(client=client, server=LEGACY_SERVER)
    app.simulate(3, run_config={"rounds": 1, "timeout": 1})
    assert app.notes("fits")[0][0] == 2
    assert app.final_failures() == [(1, 0, "timeout")]


def test_legacy_round_is_not_capped_by_flowers_thread_pool(make_app, pin_cores):
    pin_cores(2)
    meet = "meet('in', 12)"
    client = LEGACY_CLIENT.replace('raise ValueError("no data")', meet) % ("range(12)", [])
    app = make_app(client=client, server=LEGACY_SERVER)
    assert app.simulate(12, run_config={"rounds": 1}).rounds[0].failed == 0


@pytest.mark.parametrize(("failing", "mean"), [([], 0.2), ([4], 0.15)])
def test_secagg_plus_sums_under_masks_and_survives_a_dropout(make_app, failing, mean):
    app = make_app(client=LEGACY_CLIENT % (failing, "[secaggplus_mod]"), main=SECAGG)
    result = app.simulate(5)
    np.testing.assert_allclose(*result.weights().values(), [2 * mean] * 3, atol=1e-4)
    assert [(r.round, r.failed) for r in result.rounds] == [(1, len(failing)), (2, len(failing))]


def test_secagg_plus_run_in_which_no_client_trains_is_an_error(make_app):
    app = make_app(client=LEGACY_CLIENT % ("range(5)", "[secaggplus_mod]"), main=SECAGG)
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(5)


def test_legacy_client_without_fit_counts_as_failed(make_app):
    client = LEGACY_CLIENT.replace("def fit", "def train") % ([], [])
    app = make_app(client=client, server=LEGACY_SERVER)
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(2)
    assert "does not implement `fit`" in app.observer.failures[0].reason


@pytest.mark.parametrize("has_own_fit", [False, True])
def test_legacy_server_that_stops_early_keeps_its_weights(make_app, has_own_fit):
    main = f"""
    from flwr.server import Server, ServerConfig, SimpleClientManager, strategy
    from flwr.server.compat import start_grid

    class OwnFit(Server):
        def fit(self, num_rounds, timeout):
            self.parameters = self._get_initial_parameters(0, timeout)
            for number in range(1, num_rounds + 1):
                self.parameters = self.fit_round(number, timeout)[0]
                self.strategy.evaluate(number, self.parameters)

    fedavg = strategy.FedAvg(evaluate_fn=lambda number, *_: sys.exit() if number == 2 else None)
    kind = OwnFit if {has_own_fit} else Server
    server = kind(client_manager=SimpleClientManager(), strategy=fedavg)
    start_grid(grid=grid, server=server, config=ServerConfig(9))
    """
    result = make_app(client=LEGACY_CLIENT % ([], []), main=main).simulate(5)
    np.testing.assert_allclose(*result.weights().values(), [0.4] * 3)
    assert [finished.round for finished in result.rounds] == [1, 2]


def test_strategy_that_the_server_sets_meanwhile_sees_the_managers_clients(make_app):
    main = """
    from flwr.server import Server, ServerConfig, SimpleClientManager, strategy
    from flwr.server.compat import start_grid

    manager = SimpleClientManager()
    second = strategy.FedAvg(evaluate_fn=lambda number, *_: note("seen", [number, len(manager)]))

    class Swapping(Server):
        def fit_round(self, server_round, timeout):
            server_round == 2 and self.set_strategy(second)
            return super().fit_round(server_round, timeout)

    start_grid(grid=grid, server=Swapping(client_manager=manager), config=ServerConfig(3))
    """
    (app := make_app(client=LEGACY_CLIENT % ([], []), main=main)).simulate(4)
    assert app.notes("seen") == [[2, 4], [3, 4]]
