"""Flower apps of different kinds, and the flags that choose their clients, on real nodes."""

from safetensors.numpy import load_file

import umbel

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


def test_legacy_app_gives_the_simulators_weights(make_app, make_pair):
    lab = make_pair(make_app(client=LEGACY_CLIENT, server=LEGACY_SERVER))
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    assert lab.round == 3


def test_app_that_calls_start_twice_and_starts_threads_survives_a_kill(make_app, make_pair):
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
    lab = make_pair(make_app(top=top, train=train, main=main))
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 2


def test_own_loop_goes_on_to_a_new_round_with_calls_still_open(make_app, make_pair):
    main = """
        ids = [i for n in range(1, 30) for i in grid.push_messages(ask(grid, group_id=str(n)))]
        replies = []
        wait_until(lambda: replies.extend(grid.pull_messages(ids)) or len(replies) == len(ids))
        note("clients", sorted({reply["client"] for reply in describe(replies)}))
    """
    lab = make_pair(make_app(main=main))
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert lab.app.notes("clients") == [[0, 1]]


def test_clients_are_chosen_by_utility_with_the_apps_own_score(make_app, make_pair):
    top = "def only_b(candidate): return candidate.name == 'b' and candidate.predicted_seconds > 0"
    flags = ["--score", "client:only_b", "--run-config", "fraction=0.5"]
    lab = make_pair(make_app(top=top), rounds=5, flags=flags)
    lab.start_nodes()
    lab.finish()
    assert list(lab.clients_by_round().values()) == [[1]] * 5


def test_clients_are_drawn_as_in_the_simulator(make_app, make_lab):
    app = make_app(train='metrics["loss"] = 100.0 ** client')
    flags = ["--run-config", "fraction=0.34"]
    lab = make_lab(app, "a", "bc", rounds=8, flags=flags)
    lab.start_nodes()
    lab.finish()
    simulated = app.simulate(3, run_config="rounds=8 fraction=0.34").rounds
    assert lab.clients_by_round() == {r.round: list(r.participants) for r in simulated}


def test_ruined_run_fails_on_every_node_and_leaves_the_last_good_model(make_app, make_pair):
    main = """
        class Careless(FedAvg):
            def aggregate_train(self, round, replies):
                return model(np.full(3, round) / np.float64(round != 3)), None

        Careless(1, 0).start(grid, model(), 5)
    """
    lab = make_pair(make_app(main=main), seed=None)
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}
    path = lab.directory / "b" / "runs" / "default" / "weights.safetensors"
    assert "round 3 has ruined the model" in lab.output_of("b")
    assert f"The last good model is in {path}" in lab.output_of("b")
    assert load_file(path)["w"].tolist() == [2] * 3


def test_app_runs_in_its_own_folder(make_app):
    app = make_app(train='weights += float(Path("step.txt").read_text())')
    (app.path / "step.txt").write_text("2")
    run = umbel.run_local_cluster("lab", app.path.name, nodes=1, ledger="sqlite")
    assert load_file(umbel.pull_weights(run.folder / "node-0", "w").path)["w"].tolist() == [4] * 3


def test_app_that_is_mended_in_its_first_round_begins_with_its_new_model(make_app, make_pair):
    app = make_app(train='del metrics["num-examples"]')
    lab = make_pair(app, rounds=1, seed=None)
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}
    for name, old, new in ("client", "del metrics", "metrics"), ("server", "l()", "l(np.ones(2))"):
        file = app.path / f"{name}.py"
        file.write_text(file.read_text().replace(old, new))
    lab.start_nodes(flags=["--retry"])
    lab.finish()
    assert (
        load_file(lab.directory / "b/runs/default/weights.safetensors")["w"].tolist() == [1.5] * 2
    )
