"""`--debug`. It patches Flower in its caller, so each test gives it a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.apps import command, events, fleet_file, run_umbel
from tests.servers import app_with

pytestmark = pytest.mark.fresh_processes

# The client has all that a worker keeps from the server, and the server uses the same things.
TOP = """
    SHARED, CACHE, SOURCE = [1.0], {}, np.random.default_rng(1)

    def cached():
        if not CACHE:
            CACHE["size"] = len(np.random.rand(3))
        return CACHE["size"]
"""
TRAIN = """
    import torch

    note("pids", os.getpid())
    assert time.time() > 1.75e9 and time.sleep(0.001) is None
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    order = [len(word) for word in {"a", "bb", "ccc", "dddd", "eeeee"}][:3]
    weights += cached() + SHARED[0] + SOURCE.random() + np.random.rand(3) + order
    weights += torch.rand(1).item()
"""
MAIN = """
    import client

    client.SHARED[0] = 7.0

    class Drawing(FedAvg):
        def aggregate_train(self, round, replies):
            import torch

            torch.set_grad_enabled(False)
            mean, _ = super().aggregate_train(round, replies)
            noise = random.random() + client.SOURCE.random() + torch.rand(1).item()
            return model(mean["w"].numpy() + noise + time.time() % 1000), None

    Drawing(0.7, 0).start(grid, model(), 3)
"""
SCRIPT = """
import random, sys
import flwr, numpy as np
from flwr.server.strategy import FedAvg

calls = []

class Client(flwr.client.NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        calls.append(1)
        assert "fail" not in sys.argv, "asked to"
        return [parameters[0] + np.random.rand(3) + len(calls)], 1, {}

strategy = FedAvg(fraction_fit=0.5, fraction_evaluate=0)
config = flwr.server.ServerConfig(int(sys.argv[1]))
for seed in range(2):
    random.seed(seed), np.random.seed(seed)
    flwr.simulation.start_simulation(
        client_fn=lambda cid: Client().to_client(), num_clients=4, config=config, strategy=strategy
    )
"""


def debug(app, *flags, typed=""):
    return run_umbel("simulate", app.path, "--clients", 3, "--debug", *flags, input=typed)


def weights_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["weights_sha256"]


def test_clients_run_in_the_commands_process_and_give_the_weights_of_workers(make_app, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    app = make_app(top=TOP, train=TRAIN + "    print('from a client')", main=MAIN)
    fleet = fleet_file('device = [{name = "pi", count = 4, compute = 1}]')
    arguments = command("simulate", app.path, "--fleet", fleet, "--debug", "--json")
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE)
    result = json.loads(process.communicate()[0])
    assert set(app.notes("pids")) == {process.pid}
    expected = app.simulate(fleet=fleet)
    assert result["weights_sha256"] == expected.weights_sha256
    assert result["simulated_seconds"] == expected.simulated_seconds


@pytest.mark.parametrize("server", ["subclass", "resumable"])
def test_run_is_extended_with_it_and_without_it_alike(make_app, server):
    app = app_with(make_app, server)
    app.simulate(3, out="run")
    done = debug(app, "--out", "run", "--resume", "--run-config", "rounds=4", "--json")
    assert weights_of(done) == app.simulate(3, run_config="rounds=4").weights_sha256


def test_breakpoint_stops_in_the_client_and_quitting_interrupts_the_run(make_app):
    app = make_app(top="CACHE = {}", train="CACHE; breakpoint()\nweights += 1")
    done = debug(app, "--out", "run", typed="p 40 + round\nc\np 40 + round\nq\n")
    assert done.stdout.count("-> weights += 1\n(Pdb) 41\n") == 2
    assert (done.returncode, events("run", "end")[0]["status"]) == (130, "interrupted")


def test_exception_opens_the_debugger_there_and_ends_the_run_though_the_app_goes_on(make_app):
    main = """
        for _ in range(2):
            try:
                FedAvg(1, 0).start(grid, model(), 3)
            except Exception:
                pass
    """
    app = make_app(train="note('calls'); 1 / (round - 2)", main=main)
    done = debug(app, "--out", "run", typed="p 'round', round\nc\n")
    assert "(Pdb) ('round', 2)" in done.stdout
    assert (done.returncode, len(app.notes("calls"))) == (1, 4)
    assert "--debug stops at that" in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_caller_can_debug_changed_code_again_and_is_left_as_it_was(make_app):
    app = make_app(train="weights += 1")
    program = """if True:
        import os, random, sys, time, traceback, umbel
        from pathlib import Path

        def state():
            return os.getcwd(), dict(os.environ), list(sys.path), random.getstate()

        def run(old, new):
            client.write_text(client.read_text().replace(old, new))
            result = umbel.simulate(client.parent, fleet="fleet.toml", debug=True)
            return round(result.weights()["w"][0])

        client = Path(sys.argv[1], "client.py")
        assert run("", "") == 4
        before = state()
        assert run("+= 1", "+= 10") == 22
        assert state() == before and time.time() > 1.75e9 and "client" not in sys.modules
        try:
            run("+= 10", "+= 1 / 0")
        except umbel.RunError as error:
            print(traceback.extract_tb(error.__traceback__)[-1].line)
    """
    fleet_file('device = [{name = "pi", count = 3, compute = 1}]')
    done = subprocess.run([sys.executable, "-c", program, app.path], input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode().endswith("weights += 1 / 0\n")


def test_script_is_debugged_and_extended_to_the_same_weights():
    Path("main.py").write_text(SCRIPT)
    expected = weights_of(run_umbel("run", "--json", "main.py", 3))
    flags = "run", "--debug", "--json", "--out", "run", "--resume", "main.py"
    assert weights_of(run_umbel(*flags, 2)) != expected
    assert weights_of(run_umbel(*flags, 3)) == expected
    failed = run_umbel("run", "--debug", "main.py", 2, "fail", input="p calls\n")
    assert (failed.returncode, failed.stdout.count("(Pdb) [1]")) == (1, 1)


def test_ray_is_refused(make_app):
    with pytest.raises(umbel.InputError, match="no use with Ray"):
        make_app().simulate(2, debug=True, backend="ray")
