"""`umbel cluster init`, `add` and `revoke`. No node runs here."""

import shutil
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

import umbel
from tests.apps import run_umbel
from tests.cluster.lab import loopback_nodes
from umbel.cli.main import app
from umbel.cluster.membership.node_folder import NodeFolder


def test_each_node_gets_its_own_private_key_and_none_the_authoritys():
    nodes = umbel.init_cluster("c", loopback_nodes(3) | {"phone": None})
    assert [(node.partition, node.is_voter) for node in nodes] == [(0, 1), (1, 1), (2, 1), (3, 0)]
    keys = {path: path.read_bytes() for path in Path("c").rglob("*") if path.suffix == ".key"}
    assert len(set(keys.values())) == len(keys) == 2 + 3 * 2 + 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    assert sorted(path.name for path in Path("c/phone").iterdir()) == [
        "ca.crt", "node.crt", "node.key", "node.toml", "roster.json",
    ]  # fmt: skip


@pytest.mark.parametrize(("nodes", "voters"), [(1, 1), (2, 1), (3, 3), (4, 3), (5, 5), (9, 5)])
def test_an_odd_number_of_nodes_votes(nodes, voters):
    assert sum(node.is_voter for node in umbel.init_cluster("c", loopback_nodes(nodes))) == voters


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--node a", "no node has an address"),
        ("--node 10.0.0.1:7000", "write NAME=HOST:PORT"),
        ("--node a=10.0.0.1", "give HOST:PORT"),
        ("--node a=10.0.0.300:7000", "give HOST:PORT"),
        ("--node a=10.0.0.1:70000", "with a port from 1 to 65533"),
        ("--node a=0.0.0.0:7000", "one that the others can dial"),
        ("--node ../a=10.0.0.1:7000", 'name is "../a"'),
        ("--node a=h:1 --node A=i:1", 'there is a node "a" already'),
        ("--node a=localhost:1 --node b=127.0.0.1:3", "also takes the two ports after its own"),
        ("--node a=localhost:1 --node b=h:1 --node c=i:1", "a has a loopback address"),
        ("--node a=g:1 --node b=h:1 --node c=i:1 --ledger sqlite", "must be on one machine"),
        ("--node a=h:1 --ledger etdc", "choose etcd or sqlite"),
        ("--node a=h:1 --voters 3", "an address is given for only 1 node"),
        ("--node a=h:1 --lease 1s", "from 2s to 10min"),
        ("--node a=h:1 --etcd http://h:2379", "only allowed on loopback"),
        ("--node a=h:1 --etcd https://h:2379", "needs --etcd-ca, --etcd-cert and --etcd-key"),
    ],
)
def test_init_refuses_a_slip_and_writes_nothing(flags, said):
    done = CliRunner().invoke(app, ["cluster", "init", "c", *flags.split()])
    assert (done.exit_code, said in done.output) == (2, True), done.output
    assert not Path("c").exists()


def test_init_overwrites_no_cluster():
    umbel.init_cluster("c", loopback_nodes(1))
    with pytest.raises(umbel.InputError, match="exists already"):
        umbel.init_cluster("c", loopback_nodes(1))


def test_revoked_node_keeps_its_partition_and_may_come_back_with_new_keys():
    umbel.init_cluster("c", loopback_nodes(1) | {"phone": None, "watch": None}, ledger="sqlite")
    old = NodeFolder(Path("c/phone")).me
    refused = run_umbel("cluster", "revoke", "c", "phone")
    assert (refused.returncode, "no voter has heard of that" in refused.stderr) == (1, True)
    assert NodeFolder(Path("c/phone")).why_shut_out == "this node has been revoked"
    assert umbel.add_node("c", "tablet").node.partition == 3
    with pytest.raises(umbel.InputError, match="exists already; move it away"):
        umbel.add_node("c", "phone")
    shutil.rmtree("c/phone")
    assert umbel.add_node("c", "phone").node.partition == 1
    assert NodeFolder(Path("c/phone")).me.serial != old.serial
    with pytest.raises(umbel.InputError, match="would not be a majority"):
        umbel.revoke_node("c", "n0")
    umbel.add_node("c", "v", "127.0.0.1:1", voter=True)  # which has not run, so it does not count
    with pytest.raises(umbel.InputError, match="would not be a majority"):
        umbel.revoke_node("c", "n0")
    with pytest.raises(umbel.InputError, match='did you mean "watch"'):
        umbel.revoke_node("c", "wach")
