"""The memory budget, with real allocations."""

import re

import pytest

import umbel
from tests.apps import most_at_once, profiles

ASK = "grid.send_and_receive(ask(grid))"

# The whole tree as the kernel counts it, from the server down. The caller is pytest here.
TREE_BYTES = """
    def tree_bytes():
        server = psutil.Process().parent().parent()
        total = 0
        for process in [server, *server.children(recursive=True)]:
            try:
                total += process.memory_full_info().pss
            except psutil.Error:
                pass
        return total
"""


def test_budget_holds_for_the_whole_tree(make_app, pin_cores):
    pin_cores(2)
    app = make_app(
        top=TREE_BYTES,
        train="data = fill(400 if client % 2 else 20); compute(0.1); note('tree', tree_bytes())",
    )
    result = app.simulate(6, memory="750MB", run_config={"rounds": 3})
    assert [r.failed for r in result.rounds] == [0, 0, 0]
    assert 400e6 < max(app.notes("tree")) < 750e6
    known = [call for call in profiles(result) if call["round"] > 1]
    assert {call["outcome"] for call in known} == {"ok"}
    assert most_at_once([call for call in known if call["client"] % 2]) == 1
    assert most_at_once(known) == 2


def test_client_stopped_for_memory_is_tried_again_alone(make_app, pin_cores):
    pin_cores(2)
    app = make_app(
        train="""
        if round == 2:  # they were small in round 1, so they start together
            meets = first_time(f"tried{client}")
            if meets:
                note("pids", os.getpid())
                wait_until(lambda: len(notes("pids")) == 2)
            data = fill(400)
            if meets:
                wait_until(lambda: not all(map(psutil.pid_exists, notes("pids"))))
            else:
                note("company", len(psutil.Process().parent().children()) - 1)
        """
    )
    result = app.simulate(2, memory="750MB")
    assert [r.failed for r in result.rounds] == [0, 0]
    assert [(f.cause, f.retried) for f in app.heard.failures] == [("memory", True)]
    assert app.notes("company") == [0]


def test_memory_error_is_tried_again_alone(make_app):
    app = make_app(train="if client == 1 and first_time('short'): raise MemoryError")
    assert app.simulate(3).rounds[0].failed == 0
    assert [(f.client, f.cause, f.retried) for f in app.heard.failures] == [(1, "memory", True)]


def test_client_too_big_for_the_budget_is_told_what_it_needs_and_what_there_is(make_app):
    app = make_app(train="if client == 1: data = fill(2000); hang()")
    result = app.simulate(3, memory="500MB")
    assert app.final_failures() == [(1, 1, "memory"), (2, 1, "memory")]
    assert result.weights()["w"].tolist() == [2, 2, 2]
    assert re.fullmatch(
        r"client 1 needs more memory than there is: even alone, it had asked for 2(\.\d+)? GB and "
        r"filled \d+ MB when it was stopped; the budget \(--memory\) is 500 MB, of which \d+ MB "
        r"is left for clients",
        app.heard.failures[-1].reason,
    )


def test_memory_of_a_clients_own_processes_counts(make_app):
    app = make_app(
        train="""
        if client == 1:
            helper = "import time; data = b'1' * 600_000_000; time.sleep(99)"
            subprocess.run([sys.executable, "-c", helper])
        """
    )
    app.simulate(2, memory="500MB", run_config={"rounds": 1})
    assert app.final_failures() == [(1, 1, "memory")]


def test_budget_that_the_server_alone_breaks_is_refused(make_app):
    with pytest.raises(umbel.InputError, match=r"budget is 40 MB, but the run needs [\d.]+ MB"):
        make_app().simulate(2, memory="40MB")


def test_budget_above_what_is_free_is_lowered(make_app):
    app = make_app()
    app.simulate(1, memory="900TB")
    assert "--memory is more than is free" in app.heard.output


def test_shared_memory_of_a_client_counts(make_app):
    app = make_app(
        train="""
        if client == 1:
            block = __import__("mmap").mmap(-1, 900 * MB)
            np.frombuffer(block, np.uint8)[:] = 1
            hang()
        """
    )
    app.simulate(3, memory="500MB", run_config={"rounds": 1})
    assert app.final_failures() == [(1, 1, "memory")]


def test_replies_that_would_fill_the_budget_go_to_disk_and_cost_no_client_its_place(make_app):
    app = make_app(train="weights = fill(20); data = fill(60); time.sleep(0.02)", main=ASK)
    assert len(app.simulate(30, memory="500MB").rounds[0].participants) == 30


def test_server_that_passes_the_budget_ends_the_run(make_app):
    app = make_app(
        main=f"""
        {ASK}
        data = fill(500)
        wait_until(lambda: not psutil.Process().children())  # the pool has stopped
        """
    )
    with pytest.raises(umbel.RunError, match=r"budget is 400 MB, but the run needs \d+ MB"):
        app.simulate(2, memory="400MB")
