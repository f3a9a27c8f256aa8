"""Each voter runs a member of etcd, and keeps etcd's leader and members in line with its own."""

import asyncio
import shutil
import ssl

import httpx
import pytest

import umbel
from tests.cluster.lab import stateful_app
from tests.cluster.rpc_calls import refusal, speaks_to
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_members import raft_leader
from umbel.cluster.kv.etcd_process import client_address
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.protocol import EmptyMessage


def test_etcd_that_dies_is_started_again_but_never_without_its_data(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=1), "a", ledger="etcd")
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    (etcd,) = (process for process in lab.family("a") if process.name() == "etcd")
    etcd.kill()
    lab.run_to(2)
    lab.wait_until(lambda: lab.holds("a", 2))
    assert "etcd was killed by SIGKILL, and is started again" in lab.output_of("a")
    umbel.add_node(lab.directory, "typo", "127.0.0.1:1", voter=True)
    assert umbel.revoke_node(lab.directory, "typo").told == ("a",)

    lab.kill("a")
    shutil.rmtree(lab.directory / "a" / "etcd")
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 2}
    assert "etcd is lost" in lab.output_of("a")
    assert umbel.pull_weights(lab.directory / "a", "saved.safetensors").round == 2


def test_each_aggregators_member_comes_to_lead_etcd(make_app, make_lab):
    async def leader(folder):
        tls = ssl.create_default_context(cafile=folder.path / LEDGER_FILES[0])
        tls.load_cert_chain(*(folder.path / name for name in LEDGER_FILES[1:]))
        ledger = EtcdStore([f"https://{client_address(folder.listen)}"], tls, "/", 20)
        try:
            return (await raft_leader(ledger, folder.roster)).name
        finally:
            await ledger.close()

    lab = make_lab(stateful_app(make_app, needs=2), "abcde", ledger="etcd", rounds=4)
    lab.allow(0)
    lab.start_nodes()
    for number in (1, 2, 3):
        lab.run_to(number)
        name = lab.aggregator
        assert asyncio.run(leader(NodeFolder(lab.directory / name))) == name
        if number < 3:
            lab.kill(name)
    assert len(lab.terms()) >= 3


def test_nodes_are_added_and_revoked_while_training_runs(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=1), ledger="etcd", rounds=12, flags=["--linger", 0])
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    added = umbel.add_node(lab.directory, "v", f"127.0.0.1:{next(free_ports())}", voter=True)
    assert (added.node.partition, added.told) == (3, ("a", "b", "c"))
    umbel.add_node(lab.directory, "phone")
    lab.run_to(2)  # a voter that has never run costs no majority
    lab.names += ["v", "phone"]
    lab.start_nodes("v", "phone")
    lab.wait_until(lambda: len(lab.view("a").table.online) == 5 and lab.view("v").model)
    lab.run_to(5)
    assert lab.clients_by_round()[5] == [0, 1, 2, 3, 4]

    old = NodeFolder(lab.directory / "a")
    for name in ("phone", "a"):
        umbel.revoke_node(lab.directory, name)
        assert lab.wait_for_exit(name) == {name: 1}
        assert "error: this node has been revoked" in lab.output_of(name)
        lab.kill(name)
    b = NodeFolder(lab.directory / "b")
    assert "revoked" in str(refusal(b.me, old.credentials, protocol.VIEW, EmptyMessage()))
    with pytest.raises(umbel.RunError, match="phone has been revoked"):
        umbel.cluster_status(lab.directory / "phone")
    lab.wait_until(lambda: not speaks_to(b.me.address.port + 2, old.path, LEDGER_FILES))
    lab.run_to(8)
    assert lab.clients_by_round()[8] == [1, 2, 3]

    # The newcomer is a full member in a's place: with one more gone, there is still a majority.
    lab.wait_until(lambda: etcd_members(b) == ["b", "c", "v"])
    lab.kill("c")
    lab.finish()


def etcd_members(folder):
    tls = ssl.create_default_context(cafile=folder.path / "ledger-ca.crt")
    tls.load_cert_chain(folder.path / "ledger.crt", folder.path / "ledger.key")
    url = f"https://127.0.0.1:{folder.listen.port + 1}/v3/cluster/member/list"
    members = httpx.post(url, json={}, verify=tls, trust_env=False).json()["members"]
    return sorted(m["name"].partition("-")[0] for m in members if not m.get("isLearner"))
