"""A client that raises, or whose worker dies, is retried or becomes an error reply."""

import pytest
from flwr.common.constant import ErrorCode

import umbel
from tests.apps import profiles
from umbel.flower.patches.versions import CLIENT_APP_CRASHED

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
    (failure,) = app.observer.failures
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
    assert len(broken.observer.failures) == 1


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("os._exit(7)", "exited with status 7"),
        ("__import__('ctypes').string_at(0)", "was killed by SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL"),
    ],
)
def test_client_that_always_kills_its_worker_becomes_an_error_reply(make_app, death, message):
    app = make_app(train=f"note('calls', client)\nif client == 2: {death}", main=ASK_ONCE)
    result = app.simulate(5)
    (replies,) = app.notes("replies")
    assert [reply.get("client") for reply in replies] == [0, 1, None, 3, 4]
    assert replies[2]["code"] == CLIENT_APP_CRASHED
    assert f"client 2 lost its worker, which {message}" in replies[2]["reason"]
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
    assert [failure.cause for failure in app.observer.failures] == ["crashed"]


def test_killed_fork_server_is_replaced(make_app):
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
