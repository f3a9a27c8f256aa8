"""Apps and flags of all kinds on real nodes. These use SQLite, which starts at once."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import run_umbel
from tests.cluster.labs import telltale
from umbel.cluster.demo.local_cluster import free_ports

LEGACY_CLIENT = """
    from flwr.client import NumPyClient

    class Adder(NumPyClient):
        def __init__(self, client):
            self.client = client

        def fit(self, parameters, config):
            return [parameters[0] + self.client + np.random.rand()], 1, {}

    app = ClientApp(lambda context: Adder(context.node_config["partition-id"]).to_client())
"""
LEGACY_SERVER = """
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerAppComponents, ServerConfig, strategy

    def components(context):
        first = ndarrays_to_parameters([np.zeros(3)])
        fedavg = strategy.FedAvg(fraction_evaluate=0, initial_parameters=first)
        return ServerAppComponents(strategy=fedavg, config=ServerConfig(3))

    app = ServerApp(server_fn=components)
"""


@pytest.fixture
def pair(make_lab):
    return lambda app, **options: make_lab(app, "a", "b", ledger="sqlite", **options)


def test_new_app_trains_and_is_seen_pulled_and_exported(pair, tmp_path):
    class Template:
        path = umbel.new(tmp_path / "my app")

    lab = pair(Template, flags=["--run-config", "fraction-train=1.0", "--json"])
    lab.up()
    assert lab.exits() == {"a": 0, "b": 0}
    expected = umbel.simulate(
        Template.path, 2, run_config="rounds=3 fraction-train=1.0"
    ).weights_sha256
    assert json.loads(lab.printed("b").splitlines()[-1])["weights_sha256"] == expected

    status = lab.status("b")
    assert (status["aggregator"], status["round"], status["state"]) == ("a", 3, "done")
    assert [(n["name"], n["role"], n["calls"]) for n in status["nodes"]] == [
        ("a", "aggregator", 3),
        ("b", "client", 3),
    ]
    assert "Complete" in run_umbel("cluster", "status", lab.directory / "a", "--watch").stdout
    pulled = run_umbel("cluster", "pull", lab.directory / "b", "--out", "m.safetensors", "--json")
    assert json.loads(pulled.stdout)["weights_sha256"] == expected
    assert run_umbel("cluster", "status", lab.directory / "b", "--export", "f.toml").returncode == 0
    assert umbel.describe_fleet("f.toml").nodes == ("a", "b")
    assert (
        umbel.simulate(Template.path, fleet="f.toml", run_config="rounds=1").simulated_seconds > 0
    )


def test_weights_are_pulled_by_a_client_in_the_middle_of_a_run(make_app, pair):
    app = telltale(make_app, needs=2)
    lab = pair(app, rounds=3)
    lab.allow(2)
    lab.up()
    lab.wait_until(lambda: lab.holds("a", 2))
    pulled = umbel.pull_weights(lab.directory / "b", "second.safetensors")
    lab.finish()
    assert pulled.round == 2
    assert pulled.weights_sha256 == app.simulate(2, run_config="rounds=2").weights_sha256


def test_legacy_app_runs_and_is_told_what_it_lacks(make_app, pair):
    lab = pair(make_app(client=LEGACY_CLIENT, server=LEGACY_SERVER))
    lab.up()
    assert lab.finish() == lab.simulated()
    assert "so it has no checkpoints" in lab.printed("a")
    assert lab.round == 3


def test_app_that_calls_start_twice_and_starts_threads_survives_a_kill(make_app, pair):
    top = "threading.Thread(target=hang, daemon=True).start()"
    train = """
        record = context.state.setdefault("calls", MetricRecord({"count": 0}))
        record["count"] += 1
        weights = weights * record["count"]
    """
    main = """
        grid.send_and_receive(ask(grid))
        first = FedAvg(1.0, 0.0).start(grid, model(), 2)
        crash = lambda round, arrays: crash_once("second") if round == 2 else None
        FedAvg(1.0, 0.0).start(grid, first.arrays, 3, evaluate_fn=crash)
    """
    lab = pair(make_app(top=top, train=train, main=main))
    lab.up()
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 2


def test_node_with_other_code_or_settings_is_turned_away(make_app, pair, tmp_path):
    lab = pair(make_app())
    other = shutil.copytree(lab.app.path, tmp_path / "other")
    (other / "client.py").write_text((other / "client.py").read_text() + "# changed\n")
    lab.up("a")
    lab.start("b", "--app", other, "--seed", 1, "--run-config", "rounds=3")
    assert lab.exits("b") == {"b": 2}
    assert "--seed is 1 here and 0 on a, client.py differs from the one on a" in lab.printed("b")
    lab.up("b")
    first = lab.finish()

    again = run_umbel("node", lab.directory / "a", *lab.arguments)
    assert (again.returncode, first[:16] in again.stdout) == (0, True)
    longer = run_umbel("node", lab.directory / "a", "--app", lab.app.path, "--seed", 0)
    assert longer.returncode == 2
    assert (
        "rounds is 2 here and 3 in that run; to train again, give every node --run" in longer.stderr
    )
    lab.up(flags=["--run", "second", "--run-config", "rounds=1"])
    assert lab.exits() == {"a": 0, "b": 0}
    assert umbel.cluster_status(lab.directory / "b").round == 1
    assert umbel.pull_weights(lab.directory / "b", "w", run="default").weights_sha256 == first


def test_deadline_cuts_off_a_client_which_then_keeps_its_old_state(make_app, pair):
    train = """
        record = context.state.setdefault("calls", MetricRecord({"count": 0}))
        record["count"] += 1
        note("calls", [client, round, record["count"], context.node_config.get("site")])
        if (client, round) == (1, 2): hang()
        if (client, round) == (1, 3): os.kill(os.getpid(), signal.SIGSEGV)
        if (client, round) == (1, 4): raise ValueError("no \\x1b[2J data")
    """
    lab = pair(make_app(train=train), rounds=5, flags=["--deadline", "2s"])
    lab.up("a")
    lab.up("b", flags=["--node-config", 'site="roof"'])
    lab.finish()
    counts = [call[1:] for call in lab.app.notes("calls") if call[0] == 1]
    assert counts == [[1, 1, "roof"]] + [[n, 2, "roof"] for n in (2, 3, 4, 5)]
    assert [event["late"] for event in lab.events("a", "round")] == [[], [1], [], [], []]
    assert "killed by SIGSEGV" in lab.printed("a")
    assert all(r"ValueError: no \x1b[2J data" in lab.printed(name) for name in "ab")


def test_aggregator_can_be_spared_the_training(make_app, pair):
    lab = pair(make_app(), flags=["--no-aggregator-training"])
    lab.up()
    lab.finish()
    assert lab.clients_by_round() == {1: [1], 2: [1], 3: [1]}


@pytest.mark.parametrize("kind", ["central", "local"])
def test_noise_for_privacy_comes_from_no_seed_even_if_one_is_given(make_app, pair, kind):
    main = """
        from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
        Private(FedAvg(1.0, 0.0), 1.0, 10.0, 2).start(grid, model(), 1)
    """
    top = """
        from functools import partial
        from flwr.clientapp.mod import LocalDpMod
        ClientApp = partial(ClientApp, mods=[LocalDpMod(10.0, 1.0, 1.0, 0.1)])
    """
    lab = pair(
        make_app(main=main, train="weights += 1") if kind == "central" else make_app(top=top),
        rounds=1,
    )
    weights = []
    for run in ("one", "two"):
        lab.up(flags=["--run", run])
        assert lab.exits() == {"a": 0, "b": 0}
        weights.append(load_file(lab.directory / "b" / "runs" / run / "weights.safetensors")["w"])
    assert not np.isclose(*weights).any()


def test_node_runs_from_python_and_returns_the_weights(make_app, tmp_path):
    app = make_app()
    (node,) = umbel.init_cluster(
        tmp_path / "c", {"a": f"localhost:{next(free_ports())}"}, ledger="sqlite"
    )
    weights = umbel.run_node(node.folder, app.path, observer=app.heard)
    assert "a aggregates" in app.heard.notices
    assert (weights.round, weights.weights_sha256) == (2, app.simulate(1).weights_sha256)


@pytest.mark.parametrize("way", ["opacus", "--no-seed"])
def test_worker_that_is_replaced_draws_no_noise_again(make_app, pair, way):
    train = """
        if context.run_config["fraction"] < 1:
            import opacus
        note("noise", np.random.rand() if "opacus" in sys.modules else NOISE.random())
        if round == 2: os.kill(os.getpid(), signal.SIGKILL)
    """
    app = make_app(top="NOISE = np.random.default_rng()", train=train)
    (app.path / "opacus.py").touch()
    flags, seed = (["--run-config", "fraction=0.99"], 0) if way == "opacus" else ([way], None)
    lab = pair(app, flags=flags, seed=seed)
    for run in ("one", "two"):
        lab.up(flags=["--run", run])
        assert lab.exits() == {"a": 0, "b": 0}
    assert len(set(app.notes("noise"))) == len(app.notes("noise")) >= 6


def test_own_loop_goes_on_to_a_new_round_with_calls_still_open(make_app, pair):
    main = """
        ids = [i for n in range(1, 30) for i in grid.push_messages(ask(grid, group_id=str(n)))]
        replies = []
        wait_until(lambda: replies.extend(grid.pull_messages(ids)) or len(replies) == len(ids))
        note("clients", sorted({reply["client"] for reply in describe(replies)}))
    """
    lab = pair(make_app(main=main))
    lab.up()
    assert lab.exits() == {"a": 0, "b": 0}
    assert lab.app.notes("clients") == [[0, 1]]


def test_failure_at_the_first_step_is_news_to_nodes_that_retry(make_app, pair):
    lab = pair(make_app(main="raise ValueError('at once')"), flags=["--retry"])
    lab.up()
    assert lab.exits() == {"a": 1, "b": 1}


def test_run_in_which_every_client_failed_says_which_and_how_to_go_on(make_app, pair):
    lab = pair(make_app(train='context.node_config["data"]'))
    lab.up()
    assert lab.exits() == {"a": 1, "b": 1}
    assert "round 1: b: client 1 raised KeyError: 'data'" in lab.printed("b")
    assert "start every node with a new --run" in lab.printed("b")
    lab.up("a", flags=["--run", "again", "--node-config", 'data="here"'])
    lab.up("b", flags=["--run", "again"])
    assert lab.exits() == {"a": 0, "b": 0}
    assert "never had a usable update from b" in lab.printed("a")


def test_clients_are_chosen_by_utility_with_the_apps_own_score(make_app, pair):
    top = "def only_b(candidate): return candidate.name == 'b' and candidate.predicted_seconds > 0"
    flags = ["--score", "client:only_b", "--run-config", "fraction=0.5"]
    lab = pair(make_app(top=top), rounds=5, flags=flags)
    lab.up()
    lab.finish()
    assert list(lab.clients_by_round().values()) == [[1]] * 5
