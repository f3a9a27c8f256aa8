"""A ServerApp that raises, dies or waits for ever ends the run with an error that says why."""

import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import is_running, read_lines, wait_until
from tests.internals import POLLING_PATIENCE_SECONDS, patch_in_app


def test_run_in_which_every_client_failed_is_an_error(make_app, tmp_path):
    app = make_app(train="raise ValueError(f'bad shard {client}')")
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(5, out="run")
    (traceback,) = [failure.traceback for failure in app.observer.failures if failure.traceback]
    assert traceback.splitlines()[1].startswith(f'  File "{app.path}/client.py"')
    assert read_lines(tmp_path / "run/events.jsonl")[-1]["status"] == "failed"


def test_server_error_shows_the_apps_own_traceback(make_app):
    with pytest.raises(umbel.RunError, match=r'(?s)failed:\n.*server\.py".*ZeroDivisionError'):
        make_app(main="1 / 0").simulate(1)


def test_weights_are_kept_when_the_server_fails_after_training(make_app, tmp_path):
    app = make_app(main="FedAvg(fraction_evaluate=0).start(grid, model()); open('/no/such', 'w')")
    with pytest.raises(umbel.RunError, match="FileNotFoundError"):
        app.simulate(3, out="run")
    assert load_file(tmp_path / "run/weights.safetensors")["w"].tolist() == [3, 3, 3]


def test_server_error_ends_the_run_though_a_thread_of_the_app_never_does(make_app):
    app = make_app(
        main="""
        threading.Thread(target=hang).start()
        __import__("atexit").register(note, "exited")
        1 / 0
        """
    )
    with pytest.raises(umbel.RunError, match="ZeroDivisionError"):
        app.simulate(1)
    assert app.notes("exited") == [True]


def test_killed_server_is_an_error_and_takes_its_workers_along(make_app):
    app = make_app(
        train="note('pids', os.getpid()); note('pids', os.getppid()); hang()",
        main="""
        grid.push_messages(ask(grid))
        wait_until(lambda: len(notes("pids")) == 2)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    with pytest.raises(umbel.RunError, match="ServerApp was killed by SIGKILL"):
        app.simulate(1)
    wait_until(lambda: not any(map(is_running, app.notes("pids"))))


WANTS_TEN = {
    "strategy": {"main": "FedAvg(min_available_nodes=10).start(grid, model())"},
    "sample": {"main": "FedAvg(min_train_nodes=10).start(grid, model())"},
    "legacy": {
        "server": """
        from flwr.server import ServerAppComponents, strategy
        fedavg = strategy.FedAvg(min_available_clients=10)
        app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=fedavg))
        """,
        "client": """
        from flwr.client import NumPyClient
        class Client(NumPyClient):
            def get_parameters(self, config):
                return [np.zeros(3)]
        app = ClientApp(client_fn=lambda context: Client().to_client())
        """,
    },
}


@pytest.mark.parametrize("parts", WANTS_TEN.values(), ids=WANTS_TEN)
def test_strategy_that_wants_more_nodes_than_there_are_is_an_error(make_app, parts):
    with pytest.raises(umbel.InputError, match="needs 10 nodes, but --clients is 4"):
        make_app(**parts).simulate(4)


def test_loop_that_polls_for_more_nodes_than_there_are_is_an_error(make_app):
    app = make_app(
        top=patch_in_app(POLLING_PATIENCE_SECONDS, 0.3),
        main="while len(grid.get_node_ids()) < 10: time.sleep(0.05)",
    )
    with pytest.raises(umbel.InputError, match="keeps waiting for more than its 4 nodes"):
        app.simulate(4)
