"""`umbel cluster status` and `pull`, before, during and after a run."""

import json

import pytest

import umbel
from tests.apps import run_umbel
from tests.cluster.lab import loopback_nodes, stateful_app


def test_cluster_that_has_never_run_has_a_status_but_nothing_to_give():
    umbel.init_cluster("c", loopback_nodes(2))
    status = json.loads(run_umbel("cluster", "status", "c/n1", "--json").stdout)
    assert (status["aggregator"], status["round"], len(status["nodes"])) == (None, 0, 2)
    with pytest.raises(umbel.RunError, match="no weights to pull"):
        umbel.pull_weights("c/n0", "w.safetensors")
    with pytest.raises(umbel.RunError, match="no latency has been measured"):
        umbel.cluster_status("c/n0").fleet_file()


def test_weights_are_pulled_by_a_client_in_the_middle_of_a_run(make_app, make_pair):
    app = stateful_app(make_app, needs=2)
    lab = make_pair(app, rounds=3)
    lab.allow(2)
    lab.start_nodes()
    lab.wait_until(lambda: lab.holds("a", 2))
    pulled = umbel.pull_weights(lab.directory / "b", "second.safetensors")
    lab.finish()
    assert pulled.round == 2
    assert pulled.weights_sha256 == app.simulate(2, run_config="rounds=2").weights_sha256


def test_new_app_trains_and_is_seen_pulled_and_exported(make_pair, tmp_path):
    class Template:
        path = umbel.new(tmp_path / "my app")

    lab = make_pair(Template, flags=["--run-config", "fraction-train=1.0", "--json"])
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    expected = umbel.simulate(
        Template.path, 2, run_config="rounds=3 fraction-train=1.0"
    ).weights_sha256
    assert json.loads(lab.output_of("b").splitlines()[-1])["weights_sha256"] == expected

    status = lab.status("b")
    assert (status["aggregator"], status["round"], status["state"]) == ("a", 3, "done")
    assert [(n["name"], n["role"], n["calls"]) for n in status["nodes"]] == [
        ("a", "aggregator", 3),
        ("b", "client", 3),
    ]
    assert "Complete" in run_umbel("cluster", "status", lab.directory / "a", "--watch").stdout
    pulled = run_umbel("cluster", "pull", lab.directory / "b", "--out", "m.safetensors", "--json")
    assert json.loads(pulled.stdout)["weights_sha256"] == expected
    assert run_umbel("cluster", "status", lab.directory / "b", "--export", "f.toml").returncode == 0
    assert umbel.describe_fleet("f.toml").nodes == ("a", "b")
    assert (
        umbel.simulate(Template.path, fleet="f.toml", run_config="rounds=1").simulated_seconds > 0
    )
