"""Nodes are upgraded one at a time, to a copy of the source with a new version and new fields."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import umbel
from tests.cluster.lab import stateful_app
from umbel.cluster.app.checkpoints import ReplicatedCheckpoints
from umbel.cluster.app.ipc import TermStart
from umbel.cluster.kv.run_store import RunSnapshot
from umbel.cluster.kv.store import KvEntry, KvSnapshot
from umbel.cluster.rpc import protocol
from umbel.cluster.state.manifest import PROTOCOL, ClusterManifest
from umbel.cluster.state.records import CheckpointRecord, RunEnding
from umbel.cluster.versions import NodeVersion, own_version
from umbel.runs.checkpoints import Head, Position
from umbel.runs.target import Reached

OURS = own_version()
NEXT = OURS.protocol + 1
CHANGES = {
    "cluster/versions.py": {
        "protocol=PROTOCOL_VERSION,": f"protocol={NEXT},",
        "=OLDEST_PROTOCOL_VERSION,": "=int(__import__('os').getenv('OLDEST', 2)),",
    },
    # Every message and record gets a field, and a checkpoint one whose value must not be lost.
    "cluster/schema.py": {"    def encode(self)": "    added: int = 1\n\n    def encode(self)"},
    "cluster/app/checkpoints.py": {
        'fields["own_sends"] =': 'fields["added"] = 77; fields["own_sends"] =',
    },
    "runs/checkpoints.py": {"    lenders: Seq": "    added: int = 1\n    lenders: Seq"},
}


def next_release():
    """The PYTHONPATH of Umbel 9.0.0."""
    site = Path("next").absolute()
    shutil.copytree(Path(umbel.__file__).parent, site / "umbel")
    (info := site / "umbel-9.0.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: umbel\nVersion: 9.0.0\n")
    for name, changes in CHANGES.items():
        text = (file := site / "umbel" / name).read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new, 1)
        file.write_text(text)
    return os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def test_nodes_are_upgraded_in_turn_and_one_that_does_not_fit_is_told(make_app, make_pair):
    def upgrade(name, *settings):
        lab.start(name, *lab.arguments, prefix=["env", f"PYTHONPATH={path}", *settings])

    def versions():
        return [node.umbel_version for node in umbel.cluster_status(lab.directory / "b").nodes]

    lab, path = make_pair(stateful_app(make_app, needs=2), rounds=5), next_release()
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    upgrade("b", f"OLDEST={NEXT}")
    assert lab.wait_for_exit("b") == {"b": 2}
    assert (
        f"this node has Umbel 9.0.0, which needs protocol {NEXT} or later, and a has Umbel "
        f"{OURS.umbel} with protocol {OURS.protocol}; install Umbel {OURS.umbel} here"
    ) in lab.output_of("b")
    upgrade("b")
    lab.run_to(3)
    lab.wait_until(lambda: versions() == [OURS.umbel, "9.0.0"])
    assert len(lab.terms()) == 1

    upgrade("a")
    lab.run_to(4)
    lab.start_nodes("a")  # as when the role passes to a voter that has not been upgraded yet
    assert lab.finish() == lab.simulated()
    assert last_commit(lab).checkpoint.round == 5
    assert last_commit(lab).checkpoint.added == 77


def last_commit(lab):
    with closing(sqlite3.connect(lab.directory / "_ledger.sqlite")) as ledger:
        entries = {
            key: KvEntry(v, 1) for key, v in ledger.execute("SELECT key, value FROM entries")
        }
    return RunSnapshot(KvSnapshot(1, entries), "default").commit


def test_voter_refuses_a_ledger_that_an_aggregator_too_new_for_it_has_written():
    def open_ledger_of(version):
        stored = ours.model_copy(update={"version": version}).encode()
        return RunSnapshot(KvSnapshot(1, {"runs/r/manifest": KvEntry(stored, 1)}), "r", ours)

    shared = {PROTOCOL: ""}
    ours = ClusterManifest(run="r", sources={}, shared=shared, rules={}, version=OURS)
    for version in (NodeVersion(), NodeVersion(protocol=NEXT, oldest_protocol=OURS.protocol)):
        assert open_ledger_of(version).manifest.digest == ours.digest
    with pytest.raises(umbel.InputError, match=r"or later, .*; upgrade this node to Umbel 9\.0"):
        open_ledger_of(NodeVersion(umbel="9.0", protocol=NEXT, oldest_protocol=NEXT))


def test_unknown_fields_are_kept_in_the_ledgers_records_and_dropped_from_a_clients_report():
    ending = {"epoch": 1, "node": "a", "round": 2, "added": [1]}
    reached = dict.fromkeys([*Reached.__dataclass_fields__, "added"], 1) | {"metric": "loss"}
    again = RunEnding.model_validate_json(json.dumps(ending | {"reached": reached})).encode()
    assert json.loads(again).items() >= ending.items()
    report = {"links": {"a": {"added": 1}}, "profile": {"added": 1}, "added": 1}
    assert b"added" not in protocol.TelemetryReport.model_validate(report).encode()


def test_head_of_an_earlier_loop_keeps_its_unknown_fields():
    head = {"run_round": 1, "state": "0" * 64, "tables": {}, "unsaved": []}
    last, commits = CheckpointRecord(heads=(((1, 1, True), head | {"added": 1}),)), []
    checkpoints = ReplicatedCheckpoints(
        TermStart(2, last, None, 1, False), lambda record, _: commits.append(record)
    )
    checkpoints.add(Position(2, 0), Head(**head), None)
    assert [fields.get("added") for _, fields in commits[0].heads] == [1, None]
