"""`umbel cluster renew`: a node gets new keys, and keeps all else."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

import umbel
from tests.cluster.lab import loopback_nodes, stateful_app
from tests.cluster.rpc_calls import refusal
from umbel.cli.main import app
from umbel.cluster.kv.connect import open_store
from umbel.cluster.membership import cluster_folder
from umbel.cluster.membership.node_folder import LEDGER_FILES, NODE_FILES, NodeFolder
from umbel.cluster.membership.roster import RENEWED, REVOKED
from umbel.cluster.rpc.protocol import VIEW, ViewRequest


@pytest.fixture
def device():
    """The folder of the voter n0 on its device, as it was before any renewal."""
    umbel.init_cluster("c", loopback_nodes(1) | {"phone": None})
    return Path(shutil.copytree("c/n0", "device"))


def test_files_to_copy_are_private_and_hold_no_settings_and_no_state(device):
    done = CliRunner().invoke(app, ["cluster", "renew", "c", "n0", "--json"])
    assert "no voter answers (n0), so the old key works until" in done.stderr
    files = list(Path(json.loads(done.stdout)["files"]).iterdir())
    assert {file.name for file in files} == {*NODE_FILES, *LEDGER_FILES, "roster.json"}
    assert {stat.S_IMODE(f.stat().st_mode) for f in [*files, *Path("c/n0").glob("*.key")]} == {
        0o600
    }
    old, new = NodeFolder(device), NodeFolder(Path("c/n0"))
    assert (new.me.partition, new.me.first_serial, new.why_shut_out) == (0, old.me.serial, None)
    assert new.roster.why_shut_out(old.me) == RENEWED


@pytest.mark.parametrize(
    "missing", ["node.crt", "node.key", "ledger.crt", "ledger.key", "roster.json"]
)
def test_copy_that_breaks_off_is_noticed(device, missing):
    files = umbel.renew_node("c", "n0").files
    shutil.copytree(files, device, dirs_exist_ok=True, ignore=shutil.ignore_patterns(missing))
    with pytest.raises(umbel.InputError, match=r"copy (all files|the folder) again"):
        open_store(NodeFolder(device))


@pytest.mark.parametrize("step", ["write_private", "replace_private"])
def test_interrupted_renewal_is_mended_by_another(device, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(cluster_folder, step, interrupt)
        umbel.renew_node("c", "n0")
    shutil.copytree(umbel.renew_node("c", "n0").files, device, dirs_exist_ok=True)
    (folder := NodeFolder(device)).check_etcd_key()
    assert (folder.why_shut_out, len(folder.me.former_serials)) == (None, 2)


def test_revocation_shuts_out_every_key_and_no_renewal_undoes_it(device):
    first = NodeFolder(Path("c/phone")).me
    files = umbel.renew_node("c", "phone").files
    umbel.revoke_node("c", "phone")
    folder = NodeFolder(Path("c/phone"))
    assert {folder.roster.why_shut_out(node) for node in (first, folder.me)} == {REVOKED}
    assert not files.exists()
    with pytest.raises(umbel.InputError, match="phone has been revoked"):
        umbel.renew_node("c", "phone")
    with pytest.raises(umbel.InputError, match='no node "phoen"; it has n0'):
        umbel.renew_node("c", "phoen")


def test_run_goes_on_with_all_state_also_for_a_client_that_missed_the_renewal(make_app, make_pair):
    lab = make_pair(stateful_app(make_app, needs=2))
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    old = NodeFolder(lab.directory / "b")
    assert umbel.renew_node(lab.directory, "b").told == ("a",)
    assert lab.wait_for_exit("b") == {"b": 1}
    assert RENEWED in lab.output_of("b")
    voter = NodeFolder(lab.directory / "a").me
    assert str(refusal(voter, old.credentials, VIEW, ViewRequest())) == RENEWED

    roster = (file := lab.directory / "b" / "roster.json").read_bytes()
    assert umbel.renew_node(lab.directory, "a").told == ("a",)
    assert lab.wait_for_exit("a") == {"a": 1}
    file.write_bytes(roster)  # b was off, and knows its only voter by the old key
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
