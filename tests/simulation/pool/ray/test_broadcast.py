import pickle

import ray

from umbel.simulation.pool.ray.broadcast import BroadcastReceiver, BroadcastSender


def test_shared_arrays_go_to_each_machine_once(monkeypatch):
    # As with Ray's object store, each `get` makes a new copy.
    monkeypatch.setattr(ray, "put", pickle.dumps)
    monkeypatch.setattr(ray, "get", lambda references: list(map(pickle.loads, references)))
    sender, receiver, held, model = BroadcastSender(), BroadcastReceiver(), set(), bytes(10**6)
    calls = [sender.put([model, bytes([client])]) for client in range(3)]
    sent = [sender.update_for([refs], held) for refs in calls]
    assert [len(update.new) for update in sent] == [1, 0, 0]
    receiver.apply(sent[0])
    assert receiver.blobs(calls[2]) == (model, bytes([2]))
    assert receiver.blobs(calls[0])[0] is receiver.blobs(calls[1])[0]

    for refs in calls:
        sender.release(refs)
    again = sender.put([model])
    sender.sweep()
    assert sender.update_for([again], held) == ({}, [])
    sender.release(again)
    sender.sweep()
    assert sender.update_for([], held).gone == list(sent[0].new)

    own = sender.put([bytes(10**6)])
    sent = sender.update_for([own], held)
    sender.release(own)
    assert sender.update_for([], held).gone == list(sent.new)
