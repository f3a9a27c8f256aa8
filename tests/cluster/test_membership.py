"""Setting a cluster up, and what is said of a slip. No node runs here."""

import json
import shutil
import socket
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

import umbel
from tests.apps import run_umbel
from umbel.cli.main import app
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.addresses import Address, read_address
from umbel.cluster.membership.node_folder import NodeFolder


def local(count):
    return {
        f"n{index}": f"127.0.0.1:{port}"
        for index, port in zip(range(count), free_ports(), strict=False)
    }


def test_each_node_gets_its_own_private_key_and_none_the_authoritys():
    nodes = umbel.init_cluster("c", local(3) | {"phone": None})
    assert [(node.partition, node.is_voter) for node in nodes] == [(0, 1), (1, 1), (2, 1), (3, 0)]
    keys = {path: path.read_bytes() for path in Path("c").rglob("*") if path.suffix == ".key"}
    assert len(set(keys.values())) == len(keys) == 2 + 3 * 2 + 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    assert sorted(path.name for path in Path("c/phone").iterdir()) == [
        "ca.crt", "node.crt", "node.key", "node.toml", "roster.json",
    ]  # fmt: skip


@pytest.mark.parametrize(("nodes", "voters"), [(1, 1), (2, 1), (3, 3), (4, 3), (5, 5), (9, 5)])
def test_an_odd_number_of_nodes_votes(nodes, voters):
    assert sum(node.is_voter for node in umbel.init_cluster("c", local(nodes))) == voters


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
    umbel.init_cluster("c", local(1))
    with pytest.raises(umbel.InputError, match="exists already"):
        umbel.init_cluster("c", local(1))


@pytest.mark.parametrize("text", ["10.0.0.1:7100", "pi-1.local:1", "[fd00::1]:7100"])
def test_address_is_written_as_it_is_read(text):
    assert str(read_address(text, "it")) == text


def test_node_listens_beyond_loopback_only_if_its_address_lies_there():
    assert Address("localhost", 1).to_listen_on() == Address("127.0.0.1", 1)
    assert Address("pi.invalid", 1).to_listen_on().ip.is_unspecified


def test_revoked_node_keeps_its_partition_and_may_come_back_with_new_keys():
    umbel.init_cluster("c", local(1) | {"phone": None, "watch": None}, ledger="sqlite")
    old = NodeFolder(Path("c/phone")).me
    refused = run_umbel("cluster", "revoke", "c", "phone")
    assert (refused.returncode, "no voter has heard of that" in refused.stderr) == (1, True)
    assert NodeFolder(Path("c/phone")).is_revoked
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


def replace(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (
            replace("c/n0/node.toml", "message_limit", "message_limt"),
            'did you mean "message_limit"',
        ),
        (replace("c/n0/node.toml", "format = 1", "format = 2"), "upgrade Umbel"),
        (replace("c/n0/node.toml", '"etcd"', '"/nowhere/etcd"'), "apt-get install etcd-server"),
        (replace("c/n0/node.toml", '"etcd"', '"true"'), "is not etcd 3.4, 3.5 or 3.6"),
        (replace("c/n0/roster.json", "false", "true"), "authority has not signed it"),
        (replace("c/n0/roster.json", "{", ""), "is damaged; copy it"),
        (lambda: shutil.copy("c/n1/node.key", "c/n0"), "do not belong together"),
        (lambda: Path("c/n0/ca.crt").unlink(), "cannot read c/n0/ca.crt"),
    ],
)
def test_node_names_what_is_wrong_with_its_folder(make_app, spoil, said):
    umbel.init_cluster("c", local(2))
    spoil()
    with pytest.raises(umbel.InputError, match=said):
        umbel.run_node("c/n0", make_app().path)


def test_node_names_a_port_that_is_taken_and_a_folder_that_is_not_its_own(make_app):
    (node,) = umbel.init_cluster("c", local(1), ledger="sqlite")
    path = make_app().path
    with socket.create_server(read_address(node.address, "it")):  # noqa: SIM117
        with pytest.raises(umbel.InputError, match="Address already in use"):
            umbel.run_node("c/n0", path)
    with pytest.raises(umbel.InputError, match="give one of c/n0"):
        umbel.run_node("c", path)
    with pytest.raises(umbel.InputError, match="the voters share the ledger"):
        umbel.run_node(shutil.copytree("c/n0", "moved"), path)


def test_app_that_cannot_be_imported_stops_the_node_before_it_joins(make_app):
    umbel.init_cluster("c", local(1), ledger="sqlite")
    with pytest.raises(umbel.InputError, match="No module named 'absent'"):
        umbel.run_node("c/n0", make_app(server="import absent").path)


def test_folder_as_windows_saves_it_opens_the_same():
    umbel.init_cluster("c", local(1))
    clean = NodeFolder(Path("c/n0"))
    for file in Path("c/n0").iterdir():
        mark = b"\xef\xbb\xbf" * (file.suffix in (".toml", ".json"))
        file.write_bytes(mark + file.read_bytes().replace(b"\n", b"\r\n"))
    saved = NodeFolder(Path("c/n0"))
    assert (saved.settings, saved.roster, saved.me) == (clean.settings, clean.roster, clean.me)


def test_cluster_that_has_never_run_has_a_status_but_nothing_to_give():
    umbel.init_cluster("c", local(2))
    status = json.loads(run_umbel("cluster", "status", "c/n1", "--json").stdout)
    assert (status["aggregator"], status["round"], len(status["nodes"])) == (None, 0, 2)
    with pytest.raises(umbel.RunError, match="no weights to pull"):
        umbel.pull_weights("c/n0", "w.safetensors")
    with pytest.raises(umbel.RunError, match="no latency has been measured"):
        umbel.cluster_status("c/n0").fleet_file()
