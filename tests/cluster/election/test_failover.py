"""Another voter takes over when the aggregator dies, freezes or is cut off."""

import random
import resource
import signal

import pytest

import umbel
from tests.apps import is_running
from tests.cluster.lab import stateful_app
from umbel.cluster.demo.proxy import LinkDelay

DOWN = LinkDelay(loss=1)


@pytest.mark.parametrize(("ledger", "kills"), [("etcd", 3), ("sqlite", 1)])
def test_killing_the_aggregator_at_any_moment_gives_the_simulators_weights(
    make_app, make_lab, ledger, kills
):
    app = stateful_app(make_app, needs=4)
    lab = make_lab(app, "abc", "d", ledger=ledger, rounds=8 * kills + 5)
    chance = random.Random(kills)
    lab.allow(0)
    lab.start_nodes()
    for kills_left in range(kills, 0, -1):
        last_allowed = lab.rounds - kills_left  # so that each later aggregator has a round to do
        goal = min(lab.round + chance.randint(2, 7), last_allowed)
        lab.allow(last_allowed)
        lab.wait_until(lambda goal=goal: lab.round >= goal)
        lab.kill(victim := lab.aggregator)
        lab.start_nodes(victim)
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) > kills
    assert lab.clients_by_round() == {n: [0, 1, 2, 3] for n in range(1, lab.rounds + 1)}


def test_all_nodes_are_killed_and_one_comes_back_late(make_app, make_lab):
    lab = make_lab(
        stateful_app(make_app, needs=1, aggregate='note("aggregated", round)'),
        rounds=9,
        ledger="etcd",
    )
    lab.allow(3)
    lab.start_nodes()
    lab.run_to(3)
    late = lab.aggregator
    lab.wait_until(lambda: lab.holds(late, 3))
    for name in lab.names:
        lab.kill(name)
    others = [name for name in lab.names if name != late]
    stopped = umbel.cluster_status(lab.directory / late)
    assert (stopped.state, stopped.round, stopped.aggregator) == ("stopped", 3, late)
    assert umbel.pull_weights(lab.directory / late, "third.safetensors").round == 3

    lab.start_nodes(*others)
    lab.run_to(6)
    lab.wait_until(lambda: late not in lab.view(lab.aggregator).table.online)
    lab.start_nodes(late)
    lab.wait_until(lambda: late in lab.view(lab.aggregator).table.online)
    lab.finish()
    assert [n for n in lab.app.notes("aggregated") if n != 4] == [1, 2, 3, 5, 6, 7, 8, 9]
    assert lab.clients_by_round()[5] == [1, 2]
    assert lab.clients_by_round()[9] == [0, 1, 2]


@pytest.mark.parametrize("by_proxy", [False, True], ids=["namespaces if allowed", "proxy"])
def test_aggregator_that_is_cut_off_commits_nothing_and_says_why(make_app, make_lab, by_proxy):
    lab = make_lab(
        stateful_app(make_app, needs=1), rounds=8, ledger="etcd", shaped=True, by_proxy=by_proxy
    )
    lab.allow(2)
    lab.start_nodes()
    lab.run_to(2)
    lab.shape_links(DOWN, "a")
    lab.run_to(5)
    lab.wait_for_line("a", "waiting for a majority: 2 of the 3 voters are needed")
    assert [commit["round"] for commit in lab.events("a", "commit")] == [1, 2]
    assert "for a majority" in lab.status("a")["nodes"][0]["waiting"]
    assert lab.status("b")["aggregator"] == lab.aggregator != "a"

    lab.shape_links(LinkDelay())
    lab.wait_until(lambda: "a" in lab.view(lab.aggregator).table.online)
    lab.finish()
    assert len(lab.terms()) == 2
    assert (lab.clients_by_round()[4], lab.clients_by_round()[8]) == ([1, 2], [0, 1, 2])


@pytest.mark.parametrize("ledger", ["etcd", "sqlite"])
def test_aggregator_that_thaws_with_a_round_in_hand_is_fenced(make_app, make_lab, ledger):
    lab = make_lab(
        stateful_app(make_app, needs=3, aggregate='note("aggregated", round)'),
        rounds=6,
        ledger=ledger,
    )
    lab.allow(2)
    lab.start_nodes()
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


def test_server_that_crashes_everywhere_ends_the_run(make_app, make_lab):
    app = stateful_app(
        make_app, needs=3, aggregate="round == 2 and os.kill(os.getpid(), signal.SIGKILL)"
    )
    lab = make_lab(app)
    lab.start_nodes()
    assert lab.wait_for_exit() == dict.fromkeys("abc", 1)
    assert len(lab.terms()) == 3
    assert "3 aggregators in a row have failed in the same round" in lab.output_of("c")
    assert "killed by SIGKILL" in lab.output_of("c")


@pytest.mark.fresh_processes
def test_stopped_aggregator_gives_up_its_role_at_once_and_leaves_no_process(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=1), lease="5min", flags=["--linger", 0])
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    family = lab.family("a")
    lab.processes["a"].terminate()
    assert lab.wait_for_exit("a") == {"a": 130}
    lab.wait_until(lambda: not any(is_running(process.pid) for process in family))
    lab.run_to(3)
    assert "give the same command" in lab.output_of("a")


def test_aggregator_that_cannot_store_a_reply_gives_the_role_to_another(make_app, make_lab):
    app = make_app(
        main="FedAvg(1.0, 0.0, min_available_nodes=2).start(grid, model(), 1)",
        train="weights = np.zeros(3 * MB)",
    )
    lab = make_lab(app, flags=["--no-aggregator-training", "--linger", 0])
    lab.start_nodes("a")
    resource.prlimit(lab.processes["a"].pid, resource.RLIMIT_FSIZE, (10**7, 10**7))  # a full disk
    lab.start_nodes("b", "c")
    lab.wait_until(lambda: len(lab.terms()) > 1)
    assert "this node gives up the role: cannot write" in lab.output_of("a")
