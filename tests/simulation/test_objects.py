"""`umbel.simulate` with a ServerApp and a ClientApp that are objects."""

import sys
import textwrap
import threading
import types
from pathlib import Path

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import umbel
from tests.apps import Recorder

APPS = """
import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, Result

client, server = ClientApp(), ServerApp()
data, seen, ROUNDS, momentum = np.arange(4000.0), [], 3, np.zeros(2)

@client.train()
def train(message, context):
    data[:] += 1
    weights = message.content["arrays"]["w"].numpy() + data[context.node_config["partition-id"]]
    metrics = MetricRecord({"num-examples": 1, "loss": np.random.rand()})
    arrays = ArrayRecord({"w": Array(weights)})
    return Message(RecordDict({"arrays": arrays, "m": metrics}), reply_to=message)

class WithMomentum(FedAvg):
    def aggregate_train(self, number, replies):
        arrays, metrics = super().aggregate_train(number, replies)
        momentum[:] += 1
        seen.append(number)
        return ArrayRecord({"w": Array(arrays["w"].numpy() + momentum)}), metrics

@server.main()
def main(grid, context):
    global final
    result = WithMomentum(1.0, 0.0).start(grid, ArrayRecord({"w": Array(np.zeros(2))}), ROUNDS)
    final = result.arrays["w"].numpy()
"""


@pytest.fixture
def run_cell(monkeypatch):
    """Runs code as `__main__`, and returns its variables."""
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))

    def run(code):
        exec(textwrap.dedent(code), vars(main))
        return main

    return run


def simulate(main, **options):
    return umbel.simulate(server_app=main.server, client_app=main.client, clients=3, **options)


def test_caller_gets_the_servers_changes_to_its_variables_and_not_the_clients(run_cell):
    main = run_cell(APPS)
    seen = main.seen
    result = simulate(main, workers=1)
    assert result.weights()["w"].tolist() == main.final.tolist() == [12, 12]
    assert (seen, main.momentum.tolist(), main.data[0]) == ([1, 2, 3], [3, 3], 0)
    again = simulate(run_cell(APPS), workers=2)
    assert [r.metrics for r in again.rounds] == [r.metrics for r in result.rounds]


def test_resume_goes_on_with_more_rounds_and_refuses_other_code(run_cell):
    simulate(run_cell(APPS), out="run")
    main = run_cell("\n\n" + APPS + "ROUNDS = 4")
    assert simulate(main, out="run", resume=True).weights()["w"].tolist() == [18, 18]
    assert main.seen == [1, 2, 3, 4]
    with pytest.raises(umbel.InputError, match=r"function train .*has changed"):
        simulate(run_cell(APPS.replace("+= 1", "+= 2") + "ROUNDS = 4"), out="run", resume=True)


def test_strategy_with_a_start_of_its_own_gives_its_weights(run_cell):
    main = run_cell(APPS)
    run_cell("""
    class WithMomentum(FedAvg):
        def start(self, grid, arrays, rounds):
            return Result(ArrayRecord({"w": Array(np.ones(2))}))
    """)
    assert simulate(main).weights()["w"].tolist() == [1, 1]


def test_local_privacy_is_noticed_although_the_mod_was_made_in_the_caller(run_cell):
    mod = "from flwr.clientapp.mod import LocalDpMod\nmods = [LocalDpMod(1, 1, 1, 0.5)]\n"
    main, observer = run_cell(mod + APPS.replace("ClientApp()", "ClientApp(mods=mods)")), Recorder()
    simulate(main, observer=observer)
    assert "differential privacy" in observer.notices


def test_setting_that_the_caller_has_changed_in_a_module_is_named(run_cell, monkeypatch):
    Path("own_settings.py").write_text("CFG = {'rounds': 1}")
    monkeypatch.syspath_prepend(Path.cwd())
    main = run_cell(
        "import own_settings" + APPS.replace(", ROUNDS)", ", own_settings.CFG['rounds'])")
    )
    main.own_settings.CFG["rounds"], observer = 2, Recorder()
    assert len(simulate(main, observer=observer).rounds) == 1
    assert 'own_settings.CFG is {"rounds": 2} in the caller' in observer.notices


def test_views_share_memory_and_what_cannot_come_back_is_left_as_it_was(run_cell):
    main, observer = run_cell(APPS), Recorder()
    run_cell("""
    import pandas, torch
    net, frame, hook = torch.nn.Linear(1, 1), pandas.DataFrame({"loss": [9.0]}), print
    state, row, flat = net.state_dict(), data[10:20:2], torch.from_numpy(data)
    bias = net.bias.detach().numpy()

    def WithMomentum(*arguments):
        global hook
        hook = lambda: None
        state["weight"][:], row[1], bias[0] = 2, -1, 5
        frame.loc[1] = net(flat[12:13].float()).item()
        return FedAvg(*arguments)
    """)
    simulate(main, observer=observer)
    assert (main.frame["loss"].tolist(), main.data[12], main.hook) == ([9, 3], -1, print)
    assert "changes to hook cannot be copied back" in observer.notices


def test_resume_is_refused_if_a_setting_in_a_variable_has_changed(run_cell):
    code = APPS.replace("data[:] += 1", "data[:] += STEP")
    simulate(run_cell(f"{code}STEP = 1"), out="run")
    with pytest.raises(umbel.InputError, match=r"STEP was 1 and is now 0\.5"):
        simulate(run_cell(f"{code}STEP = 0.5"), out="run", resume=True)


def test_wrong_objects_are_refused_before_there_is_a_folder():
    server, client, lock = ServerApp(), ClientApp(), threading.Lock()
    for message, arguments in {
        "either the folder of an app, or both": {"server_app": server},
        "server_app is a ClientApp; give a ServerApp": {"server_app": client, "client_app": server},
        "cannot pickle '_thread.lock'": {
            "server_app": server,
            "client_app": ClientApp(lambda context: lock),
        },
    }.items():
        with pytest.raises(umbel.InputError, match=message):
            umbel.simulate(clients=2, **arguments)
    assert not Path("umbel-runs").exists()
