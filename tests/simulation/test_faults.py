"""Clients and servers that die, hang, leak or raise, in real processes."""

import pytest
from flwr.common.constant import ErrorCode
from safetensors.numpy import load_file

import umbel
from tests.apps import is_running, profiles, read_lines, wait_until

ASK_ONCE = "note('replies', describe(grid.send_and_receive(ask(grid))))"


def test_killed_worker_loses_no_client(make_app):
    app = make_app(
        train="""
        if client == 3 and first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    result = app.simulate(8)
    assert [r.failed for r in result.rounds] == [0, 0]
    assert result.weights()["w"].tolist() == [7, 7, 7]
    (failure,) = app.heard.failures
    assert (failure.client, failure.cause, failure.retried) == (3, "crashed", True)


def test_retried_client_draws_the_same_numbers_and_has_the_same_state(make_app):
    train = """
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        calls["count"] += 1
        weights = weights + np.random.rand() * calls["count"]
        if KILLS and (client, round) == (1, 2) and first_time("kill"):
            os._exit(1)
    """
    broken, unbroken = (make_app(top=f"KILLS = {kills}", train=train) for kills in (True, False))
    assert broken.simulate(3).weights_sha256 == unbroken.simulate(3).weights_sha256
    assert len(broken.heard.failures) == 1


@pytest.mark.parametrize(
    ("death", "told"),
    [
        ("os._exit(7)", "exited with status 7"),
        ("__import__('ctypes').string_at(0)", "was killed by SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL"),
    ],
)
def test_client_that_always_kills_its_worker_becomes_an_error_reply(make_app, death, told):
    app = make_app(train=f"note('calls', client)\nif client == 2: {death}", main=ASK_ONCE)
    result = app.simulate(5)
    (replies,) = app.notes("replies")
    assert [reply.get("client") for reply in replies] == [0, 1, None, 3, 4]
    assert replies[2]["code"] == ErrorCode.CLIENT_APP_CRASHED
    assert f"client 2 lost its worker, which {told}" in replies[2]["reason"]
    assert sorted(app.notes("calls")) == [0, 1, 2, 2, 2, 3, 4]
    assert result.rounds[0].failed == 1


def test_workers_that_cannot_start_end_the_run_and_are_no_clients_failure(make_app):
    app = make_app(
        top="""
        threading.Thread(target=hang, daemon=True).start()  # so each worker imports the app
        assert not notes("broken")
        """,
        train="if round == 2: note('broken'); os._exit(1)",
    )
    with pytest.raises(umbel.RunError, match="while it imported the app"):
        app.simulate(1)


def test_crash_among_short_calls_repeats_none_of_the_others(make_app):
    app = make_app(
        train="""
        note("calls", [round, client])
        if (round, client) == (2, 150):
            os._exit(1)
        """
    )
    result = app.simulate(300)
    assert app.final_failures() == [(2, 150, "crashed")]
    assert [r.failed for r in result.rounds] == [0, 1]
    others = [call for call in app.notes("calls") if call != [2, 150]]
    assert len(others) == len({tuple(call) for call in others}) == 599


def test_call_that_stalls_among_short_calls_holds_up_none_of_the_others(make_app):
    app = make_app(
        train="""
        if round == 2:
            if first_time("stall"):
                wait_until(lambda: len(notes("done")) == 299)
            note("done")
        """
    )
    assert [r.failed for r in app.simulate(300).rounds] == [0, 0]


@pytest.mark.parametrize("stuck", ["hang()", "__import__('re').match('(a*)*b', 'a' * 99)"])
def test_hanging_client_is_stopped_at_the_senders_timeout_and_gives_no_reply(make_app, stuck):
    app = make_app(
        train=f"if client == 1: note('pid', os.getpid()); {stuck}",
        main="""
        note("replies", describe(grid.send_and_receive(ask(grid), timeout=1)))
        note("lives", psutil.pid_exists(notes("pid")[0]))
        """,
    )
    app.simulate(3)
    assert [reply["client"] for reply in app.notes("replies")[0]] == [0, 2]
    assert app.final_failures() == [(1, 1, "timeout")]
    assert app.notes("lives") == [False]


def test_expired_ttl_gives_an_error_reply(make_app):
    app = make_app(
        train="if client == 1: hang()",
        main="note('replies', describe(grid.send_and_receive(ask(grid, ttl=1))))",
    )
    app.simulate(2)
    error = app.notes("replies")[0][1]
    assert error["code"] == ErrorCode.MESSAGE_UNAVAILABLE
    assert error["reason"].startswith("client 1 was stopped at its timeout of 1 s")


def test_time_in_the_queue_does_not_count_against_a_timeout(make_app):
    app = make_app(train="if client < 2: hang()")
    result = app.simulate(4, workers=1, run_config={"rounds": 1, "timeout": 1})
    assert result.rounds[0].failed == 2
    assert result.weights()["w"].tolist() == [2.5] * 3


def test_processes_that_a_stopped_client_started_are_stopped_too(make_app):
    app = make_app(
        train="if client: note('helper', subprocess.Popen(['sleep', '999']).pid); hang()"
    )
    app.simulate(2, run_config={"rounds": 1, "timeout": 1})
    (helper,) = app.notes("helper")
    wait_until(lambda: not is_running(helper))


def test_worker_that_dies_while_its_child_lives_on_is_noticed(make_app):
    app = make_app(
        train="""
        if first_time("kill"):
            if not os.fork():
                hang()
            os._exit(1)
        """
    )
    assert app.simulate(2).rounds[0].failed == 0
    assert [failure.cause for failure in app.heard.failures] == ["crashed"]


def test_killed_nursery_is_replaced(make_app):
    app = make_app(
        train="""
        if (round, client) == (2, 0) and first_time("kill"):
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(1)
        """
    )
    result = app.simulate(3, workers=1)
    assert [r.failed for r in result.rounds] == [0, 0]
    assert result.weights()["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("clients", "options"),
    [(2, {}), (2, {"profiling": False}), (20, {"memory": "1GB", "run_config": "rounds=1"})],
)
def test_leaking_worker_is_recycled(make_app, clients, options):
    app = make_app(top="hoard = []", train="hoard.append(fill(50)); note('held', len(hoard))")
    app.simulate(clients, **{"workers": 1, "run_config": "rounds=10", **options})
    assert len(app.notes("held")) == 20
    assert 3 <= max(app.notes("held")) <= 9
    assert app.heard.failures == []


def test_cache_of_each_clients_data_is_no_leak_while_memory_is_plentiful(make_app):
    app = make_app(
        top="load = __import__('functools').cache(lambda client: note('loads') or fill(40))",
        train="load(client)",
    )
    app.simulate(10, workers=1, memory="2GB")
    assert len(app.notes("loads")) == 10


def test_data_that_a_worker_loads_once_is_no_leak(make_app):
    app = make_app(top="data = []", train="data or data.append(fill(400))")
    assert {call["worker"] for call in profiles(app.simulate(10, workers=1))} == {1}


def test_exception_becomes_an_error_reply_and_keeps_the_worker(make_app):
    app = make_app(
        train="""
        if client == 0:
            raise KeyError("no such shard")
        if client == 1:
            sys.exit(3)
        if client == 2:
            return None
        """,
        main=ASK_ONCE,
    )
    result = app.simulate(4, workers=1)
    *errors, good = app.notes("replies")[0]
    assert {error["code"] for error in errors} == {ErrorCode.CLIENT_APP_RAISED_EXCEPTION}
    assert errors[0]["reason"] == "client 0 raised KeyError: 'no such shard'"
    assert errors[1]["reason"] == "client 1 raised SystemExit: 3"
    assert "the ClientApp returned NoneType" in errors[2]["reason"]
    assert good["client"] == 3
    assert {call["worker"] for call in profiles(result)} == {1}


def test_run_in_which_every_client_failed_is_an_error(make_app, tmp_path):
    app = make_app(train="raise ValueError(f'bad shard {client}')")
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(5, out="run")
    (traceback,) = [failure.traceback for failure in app.heard.failures if failure.traceback]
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
    app = make_app(main="while len(grid.get_node_ids()) < 10: time.sleep(0.5)")
    with pytest.raises(umbel.InputError, match="keeps waiting for more than its 4 nodes"):
        app.simulate(4)
