"""What must hold on every supported Flower. `make test` runs these on old versions too."""

import re
import tomllib
from pathlib import Path

import pytest
from flwr.cli.config_utils import load_and_validate

import umbel
from tests.servers import app_with
from tests.simulation.resumes import assert_resumes
from umbel.flower.patches.versions import NEWEST_TESTED, OLDEST, format_minor, installed, minor_of

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("version", "minor"),
    [
        ("1.26.1", (1, 26)),
        ("1.100.0", (1, 100)),
        ("1.43.0.dev20270101", (1, 43)),
        ("2.0rc1", (2, 0)),
    ],
)
def test_version_is_compared_by_its_first_two_numbers(version, minor):
    assert minor_of(version) == minor


def test_stated_versions_are_those_that_are_tested():
    oldest, newest = format_minor(OLDEST), format_minor(NEWEST_TESTED)
    for file in [ROOT / "pyproject.toml", *ROOT.glob("src/umbel/scaffold/templates/*/*.toml")]:
        assert f"flwr>={oldest}" in tomllib.loads(file.read_text())["project"]["dependencies"]
    assert f"\nflwr=={newest}." in (ROOT / "constraints.txt").read_text()
    assert f"OLD_FLOWERS ?= {oldest}." in (ROOT / "Makefile").read_text()
    assert f"{oldest} to {newest}" in (ROOT / "docs/flower.md").read_text()


@pytest.mark.parametrize("server", ["start", "legacy", "workflow", "resumable"])
def test_killed_run_goes_on_from_its_checkpoint(make_app, server):
    app = app_with(make_app, server, trip="round == 3 and crash_once('crash')")
    notices = assert_resumes(app, 4, run_config="rounds=3")
    assert "resuming after round 2" in notices
    assert "computed again" not in notices


def test_messages_name_their_run_and_their_sender_and_so_do_errors(make_app):
    app = make_app(
        train="""
        note("asked", [message.metadata.run_id, message.metadata.src_node_id])
        if client:
            os._exit(1)
        """,
        main="""
        replies = grid.send_and_receive(ask(grid))
        note("server", [grid.run.run_id, context.node_id])
        note("answered", [[r.metadata.run_id, r.metadata.dst_node_id] for r in replies])
        note("code", replies[1].error.code)
        note("nodes", [[node.node_id, node.status] for node in grid.get_nodes()])
        """,
    )
    app.simulate(2)
    (server,) = app.notes("server")
    assert {tuple(pair) for pair in app.notes("asked")} == {tuple(server)}
    assert app.notes("answered") == [[server, server]]
    assert app.notes("code") == [8]
    assert app.notes("nodes") == [[[1_000_000_000, "online"], [1_000_000_001, "online"]]]


SCRIPT = """
import flwr as fl, numpy as np

class Client(fl.client.NumPyClient):
    def __init__(self, step):
        self.step = step

    def get_parameters(self, config):
        return [np.zeros(1)]

    def fit(self, parameters, config):
        return [parameters[0] + self.step], 1, {}

def client_fn(context):
    return Client(int(context.node_config["partition-id"])).to_client()

config, strategy = fl.server.ServerConfig(2), fl.server.strategy.FedAvg(fraction_evaluate=0)
fl.simulation.start_simulation(client_fn=client_fn, num_clients=3, config=config, strategy=strategy)
parts = fl.server.ServerAppComponents(config=config, strategy=strategy)
server = fl.server.ServerApp(server_fn=lambda context: parts)
fl.simulation.run_simulation(server, fl.client.ClientApp(client_fn), num_supernodes=5)
"""


def test_script_runs_both_of_flowers_functions_on_umbel():
    Path("script.py").write_text(SCRIPT)
    results = umbel.run("script.py")
    assert [result.weights()["0"].item() for result in results] == pytest.approx([2, 4])


def test_package_that_the_app_lacks_is_named(make_app):
    with pytest.raises(umbel.InputError, match=re.escape("No module named 'absent'. Install")):
        make_app(top="import absent").simulate(2)


def test_new_app_suits_the_installed_flwr_run():
    config, *_ = load_and_validate(umbel.new("my-app") / "pyproject.toml")
    assert config["project"]["name"] == "my-app"
    assert ("federations" in config["tool"]["flwr"]) == (installed() < (1, 26))
