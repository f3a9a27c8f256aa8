"""Voters are replaced and renewed on real etcd, while another is dead."""

import shutil

import pytest

import umbel
from tests.cluster.kv.test_etcd_supervisor import etcd_members
from tests.cluster.lab import stateful_app
from tests.cluster.rpc_calls import speaks_to
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder


def test_voter_is_added_while_another_is_dead_and_then_renewed(make_app, make_lab, tmp_path):
    lab = make_lab(stateful_app(make_app, needs=1), ledger="etcd", rounds=4, flags=["--linger", 0])
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    lab.kill("c")
    a = NodeFolder(lab.directory / "a")
    with pytest.raises(umbel.InputError, match="would not be a majority; first start c"):
        umbel.revoke_node(lab.directory, "b")
    with pytest.raises(umbel.InputError, match="first run `umbel cluster revoke DIR c`"):
        umbel.add_node(lab.directory, "d", str(a.roster.named("c").address), voter=True)

    umbel.add_node(lab.directory, "d", f"127.0.0.1:{next(free_ports())}", voter=True)
    lab.names.append("d")
    lab.start_nodes("d")
    lab.wait_until(lambda: etcd_members(a) == ["a", "b", "c", "d"])
    umbel.revoke_node(lab.directory, "c")
    lab.wait_until(lambda: etcd_members(a) == ["a", "b", "d"])
    lab.run_to(2)

    (old := tmp_path / "old").mkdir()
    for name in LEDGER_FILES:
        shutil.copy(lab.directory / "d" / name, old)
    assert speaks_to(a.me.address.port + 2, old, LEDGER_FILES)
    umbel.renew_node(lab.directory, "d")
    assert lab.wait_for_exit("d") == {"d": 1}
    lab.wait_until(lambda: not speaks_to(a.me.address.port + 2, old, LEDGER_FILES))
    lab.kill("b")  # so nothing is committed unless d is a full member with its new keys
    lab.start_nodes("d")
    lab.finish()
