"""`umbel cluster local`. tests/test_tutorial.py runs it with etcd."""

import json
from pathlib import Path

import pytest

import umbel
from tests.apps import Recorder, fleet_file, run_umbel
from umbel.cluster.demo.local_run import fleet_delays
from umbel.cluster.demo.proxy import LinkDelay


def test_run_has_its_flags_its_delay_and_the_simulators_weights(make_app):
    app = make_app(main='FedAvg(1, 0, 2, 0, 2).start(grid, model(), config["rounds"])')
    flags = ["--nodes", 2, "--latency", "40ms", "--ledger", "sqlite", "--run-config", "rounds=3"]
    done = run_umbel("cluster", "local", "my lab", "--app", app.path, *flags, "--seed", 7, "--json")
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert [finished["participants"] for finished in run["rounds"]] == [[0, 1]] * 3
    assert len(run["round_seconds"]) == 3
    assert run["status"]["latency_ms"][1][0] >= 40
    assert run["status"]["weights_sha256"] == app.simulate(2, run_config="rounds=3").weights_sha256
    view = json.loads(Path("my lab/node-1/runs/default/status.json").read_text())
    assert view["manifest"]["shared"]["--seed"] == "7"


def test_without_etcd_the_ledger_is_a_file_and_the_user_is_told(make_app, monkeypatch):
    monkeypatch.setenv("PATH", "")
    app = make_app(train='raise ValueError("no data")')
    with pytest.raises(umbel.RunError, match="every client failed") as caught:
        umbel.run_local_cluster("lab", app.path, nodes=1, observer=(heard := Recorder()))
    assert "etcd is not installed" in heard.notices
    assert "no data" in heard.failures[0].traceback
    assert "--retry" not in str(caught.value)
    assert "node-0.log" in caught.value.__notes__[0]


def test_app_that_cannot_be_imported_is_bad_input(make_app):
    with pytest.raises(umbel.InputError, match="No module named 'absent'"):
        umbel.run_local_cluster("lab", make_app(server="import absent").path, ledger="sqlite")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"latency": 80}, 'with its unit, as in "80ms"'),
        ({"latency": "soon"}, "--latency"),
        ({"nodes": 0}, "--nodes"),
        ({"nodes": 51}, "--nodes"),
        ({"voters": 5}, "--voters is 5"),
        ({"fleet": "phones"}, "give --nodes, up to 50"),
        ({"fleet": "four-pis", "latency": "1ms"}, "--latency has no use with --fleet"),
        ({"unit": "ms"}, "--unit has no use without --fleet"),
        ({"select": "quickest"}, "--select"),
        ({"ledger": "zookeeper"}, "--ledger"),
        ({"run_config": "ronds=3"}, '"ronds" is not in'),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_written(make_app, options, said):
    with pytest.raises(umbel.InputError, match=said):
        umbel.run_local_cluster("lab", make_app().path, **options)
    assert not Path("lab").exists()


def test_fleet_gives_the_links_and_what_is_left_out_is_told():
    text = 'device = [{name = "a", latency = "10ms"}, {name = "b", latency = "30ms", loss = %s}]'
    delays = fleet_delays(fleet_file(text % "0.5"), None, None, heard := Recorder())
    assert delays == {"a": {"b": LinkDelay(0.04, 0, 0.5)}, "b": {"a": LinkDelay(0.04, 0, 0.5)}}
    assert not heard.notices
    fleet_delays(fleet_file(text % '0, uplink = "1Mbit/s"'), None, None, heard)
    assert "only the names and the first round trips" in heard.notices
    with pytest.raises(umbel.InputError, match="from a to b is down"):
        fleet_delays(fleet_file(text % "1"), None, None, heard)
