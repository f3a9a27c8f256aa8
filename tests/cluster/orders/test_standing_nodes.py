"""Nodes with --stay, and the orders that extend their run or start another."""

import os
import pty
import shutil
import subprocess

import httpx
import pytest

import umbel
from tests.apps import command, is_running
from tests.cluster.lab import stateful_app
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.kv.sqlite import SqliteStore
from umbel.cluster.tasks import run_blocking


def wait_for_end(lab, name, run, rounds):
    lab.wait_for_line(name, f'the run "{run}" is complete after {rounds} round')
    return lab.weights_of(name, run)


def runs_in_ledger(lab):
    async def read():
        store = SqliteStore(lab.directory / "_ledger.sqlite", 2)
        try:
            return (await store.read()).entries
        finally:
            await store.close()

    return {key.split("/")[1] for key in run_blocking(read()) if key.startswith("runs/")}


def test_extended_run_ends_with_the_weights_of_a_longer_one(make_app, make_pair):
    app = stateful_app(make_app, needs=2, train='note("pids", [os.getpid(), os.getppid()])')
    lab = make_pair(app, rounds=2, flags=["--stay"])
    with pytest.raises(umbel.RunError, match=r"a: nothing listens there.*--stay"):
        umbel.start_run(lab.directory, "early")
    lab.allow(1)
    lab.start_nodes()
    lab.wait_until(lambda: lab.round == 1)
    with pytest.raises(umbel.InputError, match="it is still going"):
        umbel.extend_run(lab.directory, "rounds=4")
    with pytest.raises(umbel.InputError, match=r"still going.*--force"):
        umbel.start_run(lab.directory, "second")
    lab.allow(3)
    assert wait_for_end(lab, "a", "default", 2) == wait_for_end(lab, "b", "default", 2)
    assert not any(is_running(pid) for pids in app.notes("pids") for pid in pids)

    for config, cause in {
        "round=4": '"round" is not in',
        "rounds=2": "that is the run config that it has",
        "rounds=1": "goes from 2 to 1",
        "rounds=4 timeout=4000": "the one key",
        "timeout=4000": "asks for 2 rounds, which is no more",
    }.items():
        with pytest.raises(umbel.InputError, match=cause):
            umbel.extend_run(lab.directory, config)
    for name, cause in {"default": "has had a run", "../up": "use up to 64"}.items():
        with pytest.raises(umbel.InputError, match=cause):
            umbel.start_run(lab.directory, name)

    order = umbel.extend_run(lab.directory, "rounds=4")
    assert (order.number, order.rounds, order.told, order.absent) == (1, 4, ("a",), ())
    lab.wait_until(lambda: lab.round == 3)
    lab.start_nodes("a")  # with the command line of the shorter run
    lab.allow(4)
    longer = app.simulate(2, run_config="rounds=4").weights_sha256
    assert wait_for_end(lab, "a", "default", 4) == wait_for_end(lab, "b", "default", 4) == longer


SLEEPY_SERVER = """
    note("imported", "MARK" in globals())
    globals()["MARK"] = 1 / config["timeout"]
    strategy = FedAvg(1.0, 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, model(), config["rounds"])
    wait_until(lambda: notes("asleep"))
"""
COUNTING_CLIENT = """
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    note("calls", [round, calls["count"]])
"""


def test_sleepers_get_the_model_and_catch_up_across_orders(make_app, make_lab):
    app = make_app(main=SLEEPY_SERVER, train=COUNTING_CLIENT)
    lab = make_lab(app, "a", "bc", rounds=1, seed=None)
    lab.start_nodes("a", "b", flags=["--stay"])
    lab.start_nodes("c")
    lab.wait_until(lambda: all(lab.view(name).round == 1 for name in "bc"))
    for name in "bc":
        lab.kill(name)
    lab.start_nodes("a", flags=["--stay", "--wait-for-all", "0s"])
    app.note("asleep")
    first = wait_for_end(lab, "a", "default", 1)

    umbel.start_run(lab.directory, "failing", run_config="timeout=0")
    lab.wait_for_line("a", "ZeroDivisionError")
    with pytest.raises(umbel.InputError, match="it has failed"):
        umbel.extend_run(lab.directory, "rounds=4")
    # The operator's folder holds no count of the orders, so a copy gives the next one.
    shutil.copytree(lab.directory / "_authority", "copy/_authority")
    order = umbel.start_run("copy", "third", run_config="fraction=0.5")
    assert (order.number, order.run_config) == (2, {"rounds": 1, "fraction": 0.5})
    third = wait_for_end(lab, "a", "third", 1)
    assert runs_in_ledger(lab) == {"failing", "third"}

    lab.start_nodes("c")
    lab.start_nodes("b", flags=["--stay"])
    assert wait_for_end(lab, "b", "third", 1) == third
    lab.wait_for_line("b", 'the run "default" has ended')
    assert lab.wait_for_exit("c") == {"c": 0}
    assert lab.weights_of("b") == lab.weights_of("c") == first != third
    assert umbel.pull_weights(lab.directory / "c", "w", run="default").weights_sha256 == first
    assert umbel.cluster_status(lab.directory / "c", run="failing").state == "failed"
    assert umbel.cluster_status(lab.directory / "c").run == "third"
    shutil.rmtree(lab.directory / "a/runs/default")  # the clients still have theirs
    with pytest.raises(umbel.InputError, match="has had a run"):
        umbel.start_run(lab.directory, "default")
    assert not any(app.notes("imported"))
    assert app.notes("calls") == [[1, 1]] * 4  # each run begins with an empty Context.state


PRIVATE_CLIENT = """
    app = ClientApp()

    @app.train()
    def train(message, context):
        if context.node_config["partition-id"]:  # no voter ever sees this
            from flwr.clientapp.mod import LocalDpMod
            LocalDpMod(10.0, 1.0, 1.0, 0.1)
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": model(), "metrics": metrics}), reply_to=message)

    @app.query()
    def query(message, context):
        note("answered", context.node_config["partition-id"])
        content = RecordDict({"noisy": MetricRecord({"count": random.random()})})
        return Message(content, reply_to=message)
"""
PRIVATE_SERVER = """
    class Noisy(FedAvg):
        def aggregate_train(self, round, replies):
            note("noise", self.noise.random())
            self.walk += 1
            return super().aggregate_train(round, replies)

    strategy = Noisy(1.0, 0.0, min_available_nodes=2)
    strategy.noise = np.random.default_rng()
    strategy.walk = np.random.rand(2)  # begins otherwise each time, whatever the config
    strategy.start(grid, model(), config["rounds"])
    note("noise", strategy.noise.random())
    queries = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    replies = grid.send_and_receive(queries)
    note("replies", sorted(reply.content["noisy"]["count"] for reply in replies))
"""


def test_private_run_is_extended_only_if_confirmed_and_repeats_no_noise(make_app, make_pair):
    app = make_app(client=PRIVATE_CLIENT, main=PRIVATE_SERVER)
    lab = make_pair(app, rounds=1, flags=["--stay"], seed=None)
    lab.start_nodes()
    wait_for_end(lab, "b", "default", 2)  # the queries count as a round
    with pytest.raises(umbel.PrivacyError, match="privacy budget"):
        umbel.extend_run(lab.directory, "rounds=2")

    ours, terminal = pty.openpty()
    os.write(ours, b"y\n")
    extend = command("cluster", "extend", lab.directory, "--run-config", "rounds=2")
    done = subprocess.run(extend, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE)
    os.close(terminal)
    shown = os.read(ours, 10_000).decode()
    os.close(ours)
    assert ("Extend it?" in shown, done.returncode) == (True, 0), shown
    assert done.stdout.startswith(b'Order 1 extends the run "default" to 2 rounds')
    wait_for_end(lab, "b", "default", 3)
    assert len(set(app.notes("noise"))) == 4
    first, second = app.notes("replies")
    assert (first, sorted(app.notes("answered"))) == (second, [0, 1])


SCHEDULED_SERVER = """
    class Scheduled(FedAvg):
        def configure_train(self, round, arrays, train_config, grid):
            rate = ConfigRecord({"rate": round / config["rounds"]})
            return super().configure_train(round, arrays, rate, grid)

    strategy = Scheduled(1.0, 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, model(), config["rounds"])
"""


def test_schedule_needs_force_and_a_node_stands_through_a_broken_app(make_app, make_lab):
    app = make_app(main=SCHEDULED_SERVER)
    address = f"127.0.0.1:{next(free_ports())}"
    lab = make_lab(app, "a", rounds=1, flags=["--stay", "--metrics", address], seed=None)
    lab.start_nodes()
    wait_for_end(lab, "a", "default", 1)
    with pytest.raises(umbel.InputError, match=r"depends on the number of rounds.*--force"):
        umbel.extend_run(lab.directory, "rounds=3")
    assert umbel.extend_run(lab.directory, "rounds=3", force=True).rounds == 3
    wait_for_end(lab, "a", "default", 3)

    server = app.path / "server.py"
    good = server.read_text()
    server.write_text(f"{good}import absent")
    with pytest.raises(umbel.InputError, match=r"server\.py differs"):
        umbel.extend_run(lab.directory, "rounds=4")
    with pytest.raises(umbel.InputError, match="No module named 'absent'"):
        umbel.start_run(lab.directory, "second")
    server.write_text(f"{good}assert first_time('imported')")  # so only the trial passes
    order = umbel.start_run(lab.directory, "second")
    assert (order.told, "AssertionError" in order.faults["a"]) == ((), True)
    metrics = httpx.get(f"http://{address}/metrics", trust_env=False, timeout=60).text
    assert 'umbel_state{state="cannot_take_part"} 1' in metrics
    server.write_text(good)
    assert umbel.start_run(lab.directory, "third").told == ("a",)
    wait_for_end(lab, "a", "third", 1)
