"""Screening and differential privacy, on real runs."""

import numpy as np
import pytest

import umbel
from tests.apps import fleet_file, profiles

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
    assert "client 1 sent NaN or infinity" in app.heard.failures[0].reason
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
    assert not app.heard.failures
    assert result.rounds[-1].metrics["train"]["loss"] < 0.1
    assert result.weights()["0.num_batches_tracked"] == 60
    np.testing.assert_allclose(result.weights()["0.running_mean"], 5, atol=0.1)


def private(*, wanted=4, accountant="None", start="strategy.start(grid, model(), 2)"):
    return f"""
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private

    inner = FedAvg(1e-9, 0, min_train_nodes={wanted})
    strategy = Private(inner, 1e-6, 100, {wanted})
    strategy.accountant = {accountant}
    {start}
    """


SLOW_ONE = """device = [
    {name = "slow", compute = 1, latency = {"0s" = "99s", "5s" = "0s"}},
    {name = "pi", count = 3, compute = 1},
]"""


@pytest.mark.parametrize(
    ("train", "options"),
    [("weights[0] *= np.nan if (round, client) == (1, 0) else 1", {}), ("", {"deadline": 5})],
    ids=["screened", "late"],
)
def test_round_with_a_dropped_reply_is_not_released_with_too_little_noise(make_app, train, options):
    app = make_app(train=f"weights += 1; {train}", main=private())
    result = app.simulate(
        fleet=fleet_file(SLOW_ONE if options else SLOW_ONE.replace("99", "0")), **options
    )
    np.testing.assert_allclose(result.weights()["w"], 2.5, atol=1e-3)  # round 2 alone
    assert "privacy discards the round, since only 3 of the 4 replies" in app.heard.notices
    assert ("amplification" in app.heard.notices) == bool(options)


def test_over_selection_gives_the_wrapper_exactly_the_replies_that_it_counts_on(make_app):
    app = make_app(main=private(wanted=3, start="strategy.start(grid, model(), 1)"))
    result = app.simulate(fleet=fleet_file(SLOW_ONE), over_select=0.3)
    np.testing.assert_allclose(result.weights()["w"], 2, atol=1e-3)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"main": private()}, {"select": "utility"}, "differential privacy.*would leak"),
        (
            {"top": "from flwr.clientapp.mod import LocalDpMod\nmod = LocalDpMod(1, 1, 1, 0.1)"},
            {"select": "utility"},
            r"differential privacy \(LocalDpMod\)",
        ),
        ({"main": private(accountant="True")}, {"over_select": 0.5}, "accountant"),
    ],
)
def test_rule_that_would_weaken_privacy_is_refused(make_app, parts, options, message):
    with pytest.raises(umbel.InputError, match=message):
        make_app(**parts).simulate(8, fleet="phones", **options)


def test_noisy_model_is_committed_before_it_is_evaluated_and_is_never_made_twice(make_app):
    start = (
        "strategy.start(grid, model(), 3, evaluate_fn=lambda n, arrays: "
        'note("sent", arrays["w"].data.hex()) or (crash_once("x") if n == 2 else None))'
    )
    app = make_app(
        train='note("trained", round); weights += os.getpid()', main=private(start=start)
    )
    with pytest.raises(umbel.RunError):
        app.simulate(4, out="run")
    result = app.simulate(4, out="run", resume=True)
    _, _, before, after, _ = app.notes("sent")
    assert before == after
    assert app.notes("trained") == [1] * 4 + [2] * 4 + [3] * 4
    assert [finished.participants for finished in result.rounds] == [(0, 1, 2, 3)] * 3
    assert [call["round"] for call in profiles(result)] == app.notes("trained")
    assert (result.folder / "checkpoints").stat().st_mode & 0o77 == 0


def test_biased_selection_under_qfedavg_is_warned_of(make_app):
    app = make_app(
        train='metrics["train_loss"] = 1.0',
        main="""
        from flwr.serverapp.strategy import QFedAvg

        QFedAvg(0.1, fraction_train=0.5, fraction_evaluate=0).start(grid, model(), 1)
        """,
    )
    app.simulate(fleet="four-pis", select="latency")
    assert "QFedAvg is meant to be fair" in app.heard.notices


def test_nodes_that_are_offline_do_not_leave_the_noise_too_small(make_app):
    main = private().replace("FedAvg(1e-9, 0, min_train_nodes=4)", "FedAvg(1, 0)")
    app = make_app(train="weights += 1", main=main)
    fleet = """device = [
        {name = "on", count = 3, compute = 1}, {name = "off", compute = 1, availability = 0}
    ]"""
    with pytest.raises(umbel.RunError, match=r"nothing was trained.*Clipping discarded the round"):
        app.simulate(fleet=fleet_file(fleet))
    assert "discards the round, since only 3 of the 4" in app.heard.notices
