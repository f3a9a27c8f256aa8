from types import SimpleNamespace

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from umbel.rounds import checkpointer as module
from umbel.rounds.client_states import ClientStates
from umbel.rounds.message_api import StrategyAdapter
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints
from umbel.runs.events import Round

ROUNDS = 100


def open_loop(directory):
    events, grid = [], SimpleNamespace(open_calls=0)
    tracker = RoundTracker(events.append)
    adapter = StrategyAdapter(tracker, FedAvg(), grid, ArrayRecord())
    parts = {}, {}, ClientStates(), grid, tracker
    checkpointer = module.Checkpointer(
        Checkpoints(directory), 1, adapter, *parts, keeps_last=False, collector=None
    )
    checkpointer.restore(ROUNDS)
    return checkpointer, adapter.result.evaluate_metrics_clientapp, events


def finished(number):
    return Round(
        round=number, clients=(0,), failed=0, failed_evaluations=0, wall_seconds=1, metrics={}
    )


def test_long_history_is_never_written_whole_and_is_restored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_SEALED_ROUNDS", 4)
    monkeypatch.setattr(module, "_HELD_ROUNDS", 16)
    checkpointer, history, _ = open_loop(tmp_path)
    for number in range(1, ROUNDS + 1):
        if number == 50:
            checkpointer, history, _ = open_loop(tmp_path)
        if number == 80:  # an evaluation that has taken very long
            history[2] = MetricRecord({"of": -2})
            checkpointer.amend(2)
        checkpointer.commit_training(number)
        history[number] = MetricRecord({"of": number})
        checkpointer.commit_round(number, finished(number))

    layers = Checkpoints(tmp_path).load(1).tables["rounds-1"]
    assert max(len(layer.keys) for layer in layers) <= 12
    assert len(checkpointer._rounds) == 16
    _, restored, (replay,) = open_loop(tmp_path)
    assert list(restored.items()) == list(history.items())
    assert replay.rounds == tuple(map(finished, range(1, ROUNDS + 1)))
