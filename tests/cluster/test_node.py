"""A node from its start to its exit: what it refuses to run, and how a run ends."""

import shutil
import socket

import pytest

import umbel
from tests.apps import run_umbel
from tests.cluster.lab import loopback_nodes, stateful_app
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.addresses import read_address


def test_node_runs_from_python_and_returns_the_weights(make_app, tmp_path):
    app = make_app()
    (node,) = umbel.init_cluster(
        tmp_path / "c", {"a": f"localhost:{next(free_ports())}"}, ledger="sqlite"
    )
    weights = umbel.run_node(node.folder, app.path, observer=app.observer)
    assert "a aggregates" in app.observer.notices
    assert (weights.round, weights.weights_sha256) == (2, app.simulate(1).weights_sha256)


def test_node_with_other_code_or_settings_is_turned_away(make_app, make_pair, tmp_path):
    lab = make_pair(make_app())
    other = shutil.copytree(lab.app.path, tmp_path / "other")
    (other / "client.py").write_text((other / "client.py").read_text() + "# changed\n")
    lab.start_nodes("a")
    lab.start("b", "--app", other, "--seed", 1, "--run-config", "rounds=3")
    assert lab.wait_for_exit("b") == {"b": 2}
    assert "--seed is 1 here and 0 on a, client.py differs from the one on a" in lab.output_of("b")
    lab.start_nodes("b")
    first = lab.finish()

    again = run_umbel("node", lab.directory / "a", *lab.arguments)
    assert (again.returncode, first[:16] in again.stdout) == (0, True)
    longer = run_umbel("node", lab.directory / "a", "--app", lab.app.path, "--seed", 0)
    assert longer.returncode == 2
    assert (
        "rounds is 2 here and 3 in that run; to train again, give every node --run" in longer.stderr
    )
    lab.start_nodes(flags=["--run", "second", "--run-config", "rounds=1"])
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert umbel.cluster_status(lab.directory / "b").round == 1
    assert umbel.pull_weights(lab.directory / "b", "w", run="default").weights_sha256 == first


def test_node_names_a_port_that_is_taken_and_a_folder_that_is_not_its_own(make_app):
    (node,) = umbel.init_cluster("c", loopback_nodes(1), ledger="sqlite")
    path = make_app().path
    with socket.create_server(read_address(node.address, "it")):  # noqa: SIM117
        with pytest.raises(umbel.InputError, match="Address already in use"):
            umbel.run_node("c/n0", path)
    with pytest.raises(umbel.InputError, match="give one of c/n0"):
        umbel.run_node("c", path)
    with pytest.raises(umbel.InputError, match="the voters share the ledger"):
        umbel.run_node(shutil.copytree("c/n0", "moved"), path)


def test_app_that_cannot_be_imported_stops_the_node_before_it_joins(make_app):
    umbel.init_cluster("c", loopback_nodes(1), ledger="sqlite")
    with pytest.raises(umbel.InputError, match="No module named 'absent'"):
        umbel.run_node("c/n0", make_app(server="import absent").path)


@pytest.mark.fresh_processes
def test_failure_at_the_first_step_is_news_to_nodes_that_retry(make_app, make_pair):
    lab = make_pair(make_app(main="raise ValueError('at once')"), flags=["--retry"])
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}


def test_error_in_the_app_stops_every_node_until_it_is_retried(make_app, make_lab):
    app = stateful_app(make_app, needs=4, aggregate="1 / (round - 3)")
    lab = make_lab(app, "abc", "d", ledger="etcd", rounds=5)
    lab.start_nodes()
    assert lab.wait_for_exit() == dict.fromkeys("abcd", 1)
    for name in lab.names:
        assert "error: on a, the ServerApp failed" in lab.output_of(name)
        assert "ZeroDivisionError" in lab.output_of(name)
    assert len(lab.terms()) == 1
    assert umbel.cluster_status(lab.directory / "d").state == "failed"
    lab.start_nodes("b")  # as systemd might
    assert lab.wait_for_exit("b") == {"b": 1}

    server = app.path / "server.py"
    server.write_text(server.read_text().replace("1 / (round - 3)", "note('mended', round)"))
    lab.start_nodes(flags=["--retry"])
    digest = lab.finish()
    assert app.notes("mended") == [3, 4, 5]
    assert digest == lab.simulated()


def test_run_in_which_every_client_failed_says_which_and_how_to_go_on(make_app, make_pair):
    lab = make_pair(make_app(train='context.node_config["data"]'))
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}
    assert "round 1: b: client 1 raised KeyError: 'data'" in lab.output_of("b")
    assert "start every node with a new --run" in lab.output_of("b")
    lab.start_nodes("a", flags=["--run", "again", "--node-config", 'data="here"'])
    lab.start_nodes("b", flags=["--run", "again"])
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert "never had a usable update from b" in lab.output_of("a")


@pytest.mark.parametrize("command", [["node"], ["cluster", "local"]])
@pytest.mark.fresh_processes
def test_seed_and_no_seed_exclude_each_other(command):
    done = run_umbel(*command, "lab", "--app", "app", "--seed", 0, "--no-seed")
    assert (done.returncode, "leave out one of them" in done.stderr) == (2, True)
