import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from umbel.flower.calls import ClientState
from umbel.flower.codec.packing import pack, unpack
from umbel.rounds.client_states import ClientStates
from umbel.runs.attachments import Attachments


def state(value, size_bytes=300_000):
    arrays = ArrayRecord({"w": Array(np.full(size_bytes // 8, value, float))})
    records = RecordDict({"own": arrays, "notes": ConfigRecord({"model": b"\n", "rate": np.inf})})
    return ClientState(pack(records), {"partition-id": 0})


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("rows/*")}


def test_state_is_written_only_when_it_changes_and_its_old_file_goes(tmp_path):
    states = ClientStates(Attachments(tmp_path))
    for client, size_bytes in enumerate((300_000, 80)):
        states.put(client, state(1, size_bytes))
    first = files(tmp_path)
    assert (len(first), states.take_changed()) == (1, {0, 1})
    for client in (0, 1):
        states.put(client, states.get(client))
    assert (files(tmp_path), states.take_changed()) == (first, set())
    for value in range(2, 10):
        states.put(0, state(value))
    assert len(files(tmp_path)) == 2
    assert unpack(states.get(0).state) == unpack(state(9).state)


def test_state_that_is_held_can_be_put_back_although_another_client_has_left_an_equal_one(tmp_path):
    states = ClientStates(Attachments(tmp_path))
    states.put(0, state(1))
    states.put(1, state(1))
    before = states.held(0)
    for value in (2, 3, 4):
        states.put(0, state(value))
        states.put(1, None)
    states.put(0, before)
    assert (unpack(states.get(0).state), states.get(1)) == (unpack(state(1).state), None)


def test_middling_states_go_to_disk_once_many_are_in_memory(tmp_path):
    states = ClientStates(Attachments(tmp_path))
    for client in range(100):
        states.put(client, state(client, 200_000))
    assert set(states.on_disk(range(100))) == set(range(79, 100))
