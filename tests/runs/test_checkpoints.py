import json
import math

import pytest

from umbel import InputError
from umbel.runs.blobs import Document
from umbel.runs.checkpoints import ChangedRows, Checkpoints, Position, Snapshot, plan_recovery


class Run:
    """Commits a state that names its round, and a table in which each row names its last change."""

    def __init__(self, directory):
        self.directory = directory
        self.store = Checkpoints(directory)
        self.table = {}
        self.rows_written = 0

    def commit(self, number, changed=(), call=1):
        self.table |= dict.fromkeys(changed, number)
        state = Document({"call": call, "round": number}, [b"\n" * number])
        tables = {"rows": ChangedRows(set(changed), self._encode)}
        self.store.commit(
            Snapshot(Position(call, number), 100 * (call - 1) + number, state, list), tables
        )

    def _encode(self, keys):
        self.rows_written += len(keys)
        return Document([self.table[key] for key in keys])

    def heads(self):
        return sorted(path.stem for path in self.directory.glob("*.json"))


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "checkpoints")


def loaded(run, call=1):
    checkpoint = Checkpoints(run.directory).load(call)
    layers = checkpoint.tables["rows"]
    table = {k: row for keys, rows, _ in layers for k, row in zip(keys, rows.tree, strict=True)}
    return checkpoint.snapshot.state, table


def test_commit_writes_little_more_than_what_changed_and_loads_whole(run):
    for number in range(1, 201):
        run.commit(number, [(7 * number + step) % 900 for step in range(5)])
    assert loaded(run) == (Document({"call": 1, "round": 200}, [b"\n" * 200]), run.table)
    assert run.rows_written < 1000 * math.log2(200)
    assert len(list(run.directory.iterdir())) < 16


def test_two_checkpoints_of_the_current_call_are_kept_and_one_of_each_earlier(run):
    for call in (1, 2):
        for number in (1, 2, 3):
            run.commit(number, call=call)
    assert run.heads() == ["call-1-round-3", "call-2-round-2", "call-2-round-3"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("part", ["head", "state", "table"])
def test_damaged_checkpoint_is_skipped_and_named(run, part, damage):
    for number in (1, 2, 3):
        run.commit(number, [0])
    head = run.directory / "call-1-round-3.json"
    names = json.loads(head.read_text())
    blob = {"state": names["state"], "table": names["tables"]["rows"][-1]}.get(part)
    damage(victim := run.directory / f"{blob}.blob" if blob else head)
    assert plan_recovery(run.directory)[:5] == (2, [], [victim.name], [head], False)


def test_damage_in_an_earlier_call_gives_up_the_later_ones(run):
    for call in (1, 2, 3):
        run.commit(1, call=call)
    flip_a_bit(run.directory / "call-2-round-1.json")
    recovery = plan_recovery(run.directory)
    assert recovery.round == 1
    assert [path.stem for path in recovery.obsolete] == ["call-2-round-1", "call-3-round-1"]


def test_checkpoint_of_a_later_format_is_refused_and_not_taken_for_damaged(run, monkeypatch):
    run.commit(1)
    monkeypatch.setattr("umbel.runs.checkpoints.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match=r"has format 1.*upgrade"):
        plan_recovery(run.directory)
