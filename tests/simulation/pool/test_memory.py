"""The memory budget, with real allocations."""

import re
from pathlib import Path

import pytest

import umbel
from tests.apps import events, max_concurrent, profiles, run_umbel
from tests.internals import EXIT_GRACE_SECONDS, VMSTAT_PATH, patch_in_app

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


@pytest.mark.fresh_processes
def test_budget_holds_for_the_whole_tree(make_app, pin_cores):
    pin_cores(2)
    app = make_app(
        top=TREE_BYTES,
        train="""
        data = fill(400 if client % 2 else 20)
        if round > 1:
            meet(f"round{round}", 2, compute_until)
        compute(0.1)
        note("tree", tree_bytes())
        """,
    )
    result = app.simulate(4, memory="750MB", run_config={"rounds": 3})
    assert [r.failed for r in result.rounds] == [0, 0, 0]
    assert 400e6 < max(app.notes("tree")) < 750e6
    known = [call for call in profiles(result) if call["round"] > 1]
    assert {call["outcome"] for call in known} == {"ok"}
    assert max_concurrent([call for call in known if call["client"] % 2]) == 1
    assert max_concurrent(known) == 2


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
                note("other workers", len(psutil.Process().parent().children()) - 1)
        """
    )
    result = app.simulate(2, memory="750MB")
    assert [r.failed for r in result.rounds] == [0, 0]
    assert [(f.cause, f.retried) for f in app.observer.failures] == [("memory", True)]
    assert app.notes("other workers") == [0]


def test_memory_error_is_tried_again_alone(make_app):
    app = make_app(train="if client == 1 and first_time('short'): raise MemoryError")
    assert app.simulate(3).rounds[0].failed == 0
    assert [(f.client, f.cause, f.retried) for f in app.observer.failures] == [(1, "memory", True)]


def test_memory_error_that_the_app_makes_up_stays_that_clients_failure(make_app):
    app = make_app(train="if client == 1: raise MemoryError('this device is too small')")
    assert app.simulate(3).weights()["w"].tolist() == [2, 2, 2]
    assert app.final_failures() == [(1, 1, "memory"), (2, 1, "memory")]


def test_client_too_big_for_the_budget_ends_the_run_with_what_it_needs_and_what_there_is(make_app):
    app = make_app(train="if client == 1: data = fill(2000); hang()")
    finished = run_umbel("simulate", app.path, "--clients", 3, "--memory", "500MB")
    assert finished.returncode == 1
    assert re.search(
        r"client 1 needs more memory than there is: even alone, it had asked for 2(\.\d+)? GB and "
        r"filled \d+ MB when it was stopped; the budget \(--memory\) is 500 MB, of which \d+ MB "
        r"is left for clients.*\n.*Raise --memory(?s:.*)--resume",
        finished.stderr,
    )


def test_clients_state_may_be_larger_than_the_budget(make_app):
    app = make_app(
        train="""
        context.state[f"round{round}"] = ArrayRecord([fill(1 if round == 1 else 20)])
        weights = weights + len(context.state) * np.random.rand()
        """
    )
    tight = app.simulate(20, memory="400MB")
    assert [r.failed for r in tight.rounds] == [0, 0]
    assert tight.weights_sha256 == app.simulate(20).weights_sha256


def test_round_is_not_committed_although_the_app_catches_the_error(make_app):
    app = make_app(
        train="if (round, client) == (2, 1): data = fill(600); wait_until(lambda: notes('more'))",
        main="""
        send = grid.send_and_receive

        def send_or_skip(messages, **options):
            try:
                return send(messages, **options)
            except Exception:
                note("caught")
                return []

        grid.send_and_receive = send_or_skip
        FedAvg(1.0, 0.0).start(grid, model(), 2)
        """,
    )
    with pytest.raises(umbel.RunError, match="client 1 needs more memory"):
        app.simulate(3, memory="400MB", out="run")
    assert app.notes("caught")
    assert not Path("run/weights.safetensors").exists()
    app.note("more")
    resumed = app.simulate(3, memory="3GB", out="run", resume=True)
    assert resumed.weights()["w"].tolist() == [2, 2, 2]


SERVERS = {
    "own loop": {"main": f"with __import__('contextlib').suppress(Exception): {ASK}"},
    "legacy": {
        "server": """
        from flwr.server import ServerAppComponents
        app = ServerApp(server_fn=lambda context: ServerAppComponents())
        """,
        "client": """
        from flwr.client import NumPyClient
        class Client(NumPyClient):
            def get_parameters(self, config):
                return [np.zeros(3)]
            def fit(self, weights, config):
                if self.number == 1:
                    data = fill(2000)
                return weights, 1, {}
        def make(context):
            client = Client()
            client.number = context.node_config["partition-id"]
            return client.to_client()
        app = ClientApp(client_fn=make)
        """,
    },
}


@pytest.mark.parametrize("parts", SERVERS.values(), ids=SERVERS)
def test_lack_of_memory_ends_the_run_of_any_kind_of_server(make_app, parts):
    app = make_app(train="if client == 1: data = fill(2000)", **parts)
    with pytest.raises(umbel.RunError, match="client 1 needs more memory"):
        app.simulate(3, memory="500MB", out="run")
    assert events("run", "round") == []


def test_app_that_catches_the_error_and_never_ends_is_stopped(make_app, monkeypatch):
    monkeypatch.setattr(EXIT_GRACE_SECONDS, 0.1)
    app = make_app(train="data = fill(2000)", main=SERVERS["own loop"]["main"] + "\nhang()")
    with pytest.raises(umbel.RunError, match="client 0 needs more memory"):
        app.simulate(1, memory="500MB")


# The kernel's count of its kills is a file of the test's, which `kill` raises.
OOM_KILLER = f"""
    vmstat = NOTES / "vmstat"
    {patch_in_app(VMSTAT_PATH, "vmstat")}
    vmstat.write_text("oom_kill 0")

    def kill(pid):
        vmstat.write_text(f"oom_kill {{time.monotonic_ns()}}")
        os.kill(pid, signal.SIGKILL)
"""
SHORTAGES = {
    "allocator refuses": "np.empty(1 << 60, np.uint8)",
    "kernel kills the worker": "kill(os.getpid())",
    "kernel kills a helper": "p = subprocess.Popen(['sleep', '99']); kill(p.pid); p.wait(); 1 / 0",
    "kernel keeps no count": "vmstat.write_text(''); os.kill(os.getpid(), signal.SIGKILL)",
    "no room for the reply": "__import__('pickle').dump = lambda *_: bytearray(1 << 60)",
}


@pytest.mark.parametrize("shortage", SHORTAGES.values(), ids=SHORTAGES)
def test_client_for_which_the_system_has_no_memory_ends_the_run(make_app, shortage):
    app = make_app(top=OOM_KILLER, train=f"if client == 1: {shortage}")
    with pytest.raises(umbel.RunError, match=r"(?s)^client 1 .*Raise --memory"):
        app.simulate(2)
    assert [(f.cause, f.retried) for f in app.observer.failures] == [
        ("memory", True),
        ("memory", False),
    ]


def test_kill_of_a_strangers_process_costs_a_failing_client_only_another_try(make_app):
    train = """
    if client == 1:
        vmstat.write_text("oom_kill 1")
        raise ValueError("no data")
    """
    app = make_app(top=OOM_KILLER, train=train)
    app.simulate(2)
    assert app.final_failures() == [(1, 1, "raised"), (2, 1, "raised")]


def test_memory_of_a_clients_own_processes_counts(make_app):
    app = make_app(
        train="""
        if client == 1:
            helper = "import time; data = b'1' * 600_000_000; time.sleep(99)"
            subprocess.run([sys.executable, "-c", helper])
        """
    )
    with pytest.raises(umbel.RunError, match="client 1 needs more memory"):
        app.simulate(2, memory="500MB")


def test_budget_that_the_server_alone_breaks_is_refused(make_app):
    with pytest.raises(umbel.InputError, match=r"budget is 40 MB, but the run needs [\d.]+ MB"):
        make_app().simulate(2, memory="40MB")


def test_budget_above_what_is_free_is_lowered(make_app):
    app = make_app()
    app.simulate(1, memory="900TB")
    assert "--memory is more than is free" in app.observer.output


def test_shared_memory_of_a_client_counts(make_app):
    app = make_app(
        train="""
        if client == 1:
            block = __import__("mmap").mmap(-1, 900 * MB)
            np.frombuffer(block, np.uint8)[:] = 1
            hang()
        """
    )
    with pytest.raises(umbel.RunError, match="client 1 needs more memory"):
        app.simulate(3, memory="500MB")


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
