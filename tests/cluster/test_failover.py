"""What must hold when nodes die, freeze or are cut off. The processes and etcd are real."""

import random
import shutil
import signal
import socket
import threading
from contextlib import suppress

import pytest

import umbel
from tests.apps import is_running
from tests.cluster.labs import telltale
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.membership.node_folder import NodeFolder

DOWN = LinkDelay(loss=1)


@pytest.mark.parametrize(("ledger", "kills"), [("etcd", 3), ("sqlite", 1)])
def test_killing_the_aggregator_at_any_moment_gives_the_simulators_weights(
    make_app, make_lab, ledger, kills
):
    app = telltale(make_app, needs=4)
    lab = make_lab(app, "abc", "d", ledger=ledger, rounds=20 * kills + 5)
    chance = random.Random(kills)
    lab.allow(0)
    lab.up()
    for kill in range(kills):
        lab.run_to(20 * kill + 1)
        victim, goal = lab.aggregator, lab.round + chance.randint(1, 6)
        lab.allow(20 * kill + 20)
        lab.wait_until(lambda goal=goal: lab.round >= goal)
        lab.kill(victim)
        lab.up(victim)
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) > kills
    assert lab.clients_by_round() == {n: [0, 1, 2, 3] for n in range(1, lab.rounds + 1)}


def test_all_nodes_are_killed_and_one_comes_back_late(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=1, aggregate='note("aggregated", round)'), rounds=9)
    lab.allow(3)
    lab.up()
    lab.run_to(3)
    late = lab.aggregator
    lab.wait_until(lambda: lab.holds(late, 3))
    for name in lab.names:
        lab.kill(name)
    others = [name for name in lab.names if name != late]
    stopped = umbel.cluster_status(lab.directory / late)
    assert (stopped.state, stopped.round, stopped.aggregator) == ("stopped", 3, late)
    assert umbel.pull_weights(lab.directory / late, "third.safetensors").round == 3

    lab.up(*others)
    lab.run_to(6)
    lab.wait_until(lambda: late not in lab.view(lab.aggregator).table.online)
    lab.up(late)
    lab.wait_until(lambda: late in lab.view(lab.aggregator).table.online)
    lab.finish()
    assert [n for n in lab.app.notes("aggregated") if n != 4] == [1, 2, 3, 5, 6, 7, 8, 9]
    assert lab.clients_by_round()[5] == [1, 2]
    assert lab.clients_by_round()[9] == [0, 1, 2]


@pytest.mark.parametrize("by_proxy", [False, True], ids=["namespaces if allowed", "proxy"])
def test_aggregator_that_is_cut_off_commits_nothing_and_says_why(make_app, make_lab, by_proxy):
    lab = make_lab(telltale(make_app, needs=1), rounds=8, shaped=True, by_proxy=by_proxy)
    lab.allow(2)
    lab.up()
    lab.run_to(2)
    lab.shape(DOWN, "a")
    lab.run_to(5)
    lab.wait_for_line("a", "waiting for a majority: 2 of the 3 voters are needed")
    assert [commit["round"] for commit in lab.events("a", "commit")] == [1, 2]
    assert "for a majority" in lab.status("a")["nodes"][0]["waiting"]
    assert lab.status("b")["aggregator"] == lab.aggregator != "a"

    lab.shape(LinkDelay())
    lab.wait_until(lambda: "a" in lab.view(lab.aggregator).table.online)
    lab.finish()
    assert len(lab.terms()) == 2
    assert (lab.clients_by_round()[4], lab.clients_by_round()[8]) == ([1, 2], [0, 1, 2])


@pytest.mark.parametrize("ledger", ["etcd", "sqlite"])
def test_aggregator_that_thaws_with_a_round_in_hand_is_fenced(make_app, make_lab, ledger):
    lab = make_lab(
        telltale(make_app, needs=3, aggregate='note("aggregated", round)'), rounds=6, ledger=ledger
    )
    lab.allow(2)
    lab.up()
    lab.wait_until(lambda: 3 in lab.app.notes("aggregated"))
    while True:
        lab.signal("a", signal.SIGSTOP)
        if ledger == "etcd" or lab.is_sqlite_unlocked():
            break
        lab.signal("a", signal.SIGCONT)
    lab.wait_until(lambda: lab.aggregator != "a")
    lab.allow(6)
    lab.signal("a", signal.SIGCONT)
    assert lab.finish() == lab.simulated()
    assert [commit["round"] for commit in lab.events("a", "commit")] == [1, 2]


def test_client_dies_and_rejoins_and_a_slow_one_is_waited_for(make_app, make_lab):
    train = (
        'if (client, round) == (2, 2): note("dying"); hang()\n'
        "        if (client, round) == (1, 2): wait_until(lambda: notes('slow enough'))"
    )
    lab = make_lab(telltale(make_app, needs=1, train=train), "a", "bc", rounds=6, ledger="sqlite")
    lab.allow(3)
    lab.up()
    lab.wait_until(lambda: lab.app.notes("dying"))
    lab.kill("c")
    # By then, b has trained for longer than it takes to give up a silent node.
    lab.wait_for_line("a", "client 2 is offline")
    lab.app.note("slow enough")
    lab.run_to(3)
    lab.up("c")
    lab.wait_until(lambda: "c" in lab.view("a").table.online)
    lab.finish()
    clients = lab.clients_by_round()
    assert [clients[n] for n in (1, 2, 3, 6)] == [[0, 1, 2], [0, 1], [0, 1], [0, 1, 2]]


def test_client_that_comes_back_in_time_still_gets_its_call(make_app, make_lab):
    train = 'if (client, round) == (1, 2) and first_time("dying"): hang()'
    lab = make_lab(telltale(make_app, needs=2, train=train), "a", "b", ledger="sqlite")
    lab.up()
    lab.wait_until((lab.app.path / "notes" / "dying").exists)
    lab.up("b")
    assert lab.finish() == lab.simulated()


def test_error_in_the_app_stops_every_node_until_it_is_retried(make_app, make_lab):
    app = telltale(make_app, needs=4, aggregate="1 / (round - 3)")
    lab = make_lab(app, "abc", "d", rounds=5)
    lab.up()
    assert lab.exits() == dict.fromkeys("abcd", 1)
    for name in lab.names:
        assert "error: on a, the ServerApp failed" in lab.printed(name)
        assert "ZeroDivisionError" in lab.printed(name)
    assert len(lab.terms()) == 1
    assert umbel.cluster_status(lab.directory / "d").state == "failed"
    lab.up("b")  # as systemd might
    assert lab.exits("b") == {"b": 1}

    server = app.path / "server.py"
    server.write_text(server.read_text().replace("1 / (round - 3)", "note('mended', round)"))
    lab.up(flags=["--retry"])
    digest = lab.finish()
    assert app.notes("mended") == [3, 4, 5]
    assert digest == lab.simulated()


def test_server_that_crashes_everywhere_ends_the_run(make_app, make_lab):
    app = telltale(
        make_app, needs=3, aggregate="round == 2 and os.kill(os.getpid(), signal.SIGKILL)"
    )
    lab = make_lab(app, ledger="sqlite")
    lab.up()
    assert lab.exits() == dict.fromkeys("abc", 1)
    assert len(lab.terms()) == 3
    assert "3 aggregators in a row have failed in the same round" in lab.printed("c")
    assert "killed by SIGKILL" in lab.printed("c")


def test_damaged_checkpoint_is_fetched_again(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=3), rounds=5)
    lab.allow(3)
    lab.up()
    lab.wait_until(lambda: all(lab.holds(name, 3) for name in "abc"))
    originals = {name: lab.damage(name) for name in "bc"}
    lab.kill("a")
    lab.wait_for_line("b", "waiting for an intact copy of round 3")
    lab.up("a")
    lab.wait_until(
        lambda: all(p.exists() and p.read_bytes() == b for p, b in [originals[lab.aggregator]])
    )
    assert "is damaged, and is fetched again" in lab.printed(lab.aggregator)
    assert lab.finish() == lab.simulated()


def test_etcd_that_dies_is_started_again_but_never_without_its_data(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=1), "a")
    lab.allow(1)
    lab.up()
    lab.run_to(1)
    (etcd,) = (process for process in lab.family("a") if process.name() == "etcd")
    etcd.kill()
    lab.run_to(2)
    lab.wait_until(lambda: lab.holds("a", 2))
    assert "etcd was killed by SIGKILL, and is started again" in lab.printed("a")
    umbel.add_node(lab.directory, "typo", "127.0.0.1:1", voter=True)
    assert umbel.revoke_node(lab.directory, "typo").told == ("a",)

    lab.kill("a")
    shutil.rmtree(lab.directory / "a" / "etcd")
    lab.up()
    assert lab.exits() == {"a": 2}
    assert "etcd is lost" in lab.printed("a")
    assert umbel.pull_weights(lab.directory / "a", "saved.safetensors").round == 2


@pytest.mark.parametrize(
    ("lost", "status", "said"),
    [
        ("_ledger.sqlite*", 2, "the ledger no longer has it"),
        ("a/runs/*/check*/*", 1, "a new --run"),
    ],
)
def test_run_that_is_lost_is_not_silently_begun_again(make_app, make_lab, lost, status, said):
    lab = make_lab(telltale(make_app, needs=1), "a", ledger="sqlite")
    lab.allow(2)
    lab.up()
    lab.wait_until(lambda: lab.holds("a", 2))
    lab.kill("a")
    for file in lab.directory.glob(lost):
        file.write_bytes(b"")
    lab.up()
    assert lab.exits() == {"a": status}
    assert said in lab.printed("a")


def test_stopped_aggregator_gives_up_its_role_at_once_and_leaves_no_process(make_app, make_lab):
    lab = make_lab(
        telltale(make_app, needs=1), ledger="sqlite", lease="5min", flags=["--linger", 0]
    )
    lab.allow(1)
    lab.up()
    lab.run_to(1)
    family = lab.family("a")
    lab.processes["a"].terminate()
    assert lab.exits("a") == {"a": 130}
    lab.wait_until(lambda: not any(is_running(process.pid) for process in family))
    lab.run_to(3)
    assert "give the same command" in lab.printed("a")


def test_aggregator_that_cannot_store_a_reply_gives_the_role_to_another(make_app, make_lab):
    app = make_app(
        main="FedAvg(1.0, 0.0, min_available_nodes=2).start(grid, model(), 1)",
        train="weights = np.zeros(3 * MB)",
    )
    lab = make_lab(app, ledger="sqlite", flags=["--no-aggregator-training", "--linger", 0])
    lab.start("a", *lab.arguments, prefix=["prlimit", "--fsize=10000000"])  # as a full disk
    lab.up("b", "c")
    lab.wait_until(lambda: len(lab.terms()) > 1)
    assert "this node gives up the role: cannot write" in lab.printed("a")


def test_client_whose_connection_was_forgotten_by_a_router_dials_again(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=2), "a", "b", ledger="sqlite")
    # A router that forgets drops its far side, and resets the near one when that next sends.
    with Router(NodeFolder(lab.directory / "a")) as router:
        lab.allow(1)
        lab.up()
        lab.run_to(1)
        router.forget()
        assert lab.finish() == lab.simulated()


class Router:
    def __init__(self, folder):
        self._target = ("127.0.0.1", next(free_ports()))
        with (folder.path / "node.toml").open("a") as settings:
            settings.write(f'listen = "127.0.0.1:{self._target[1]}"\n')
        self._listener = socket.create_server(folder.me.address)
        self._far_sides = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def forget(self):
        for far in list(self._far_sides):
            with suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            self._far_sides.append(far)
            threading.Thread(target=self._copy, args=[far, near], daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
