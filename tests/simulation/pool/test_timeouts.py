"""A client that hangs is stopped at its timeout, and holds up no other client."""

import pytest
from flwr.common.constant import ErrorCode

from tests.apps import is_running, wait_until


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
