"""`umbel.run`, on scripts that call `start_simulation` or `run_simulation`."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import umbel
from benchmarks.isolation import loopback_only, quiet_environment
from tests.apps import command, events, fleet_file, restore_default_signals, run_umbel, wait_until
from tests.scripts import run_script
from tests.simulation.test_against_flower import ONE_RAY_WORKER


def test_script_gets_its_history_and_its_strategy_back_and_needs_no_ray(make_script):
    app = make_script("""
    sys.modules["ray"] = None
    from flwr.simulation.legacy_app import start_simulation

    assert start_simulation is fl.simulation.start_simulation
    strategy = Strategy()
    resources = {"num_cpus": 64}
    history = simulate(lambda cid: Site(lambda: int(cid)), strategy, client_resources=resources)
    note("end", [history.losses_centralized, strategy.seen, sys.argv[1:], __name__, os.getcwd()])
    """)
    (result,) = run_script(app, "--lr", 0.5, out="run")
    losses = [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert app.notes("end") == [
        [losses, [0, 1, 2, 3], ["--lr", "0.5"], "__main__", str(Path.cwd())]
    ]
    assert [array.tolist() for array in result.weights().values()] == [[3, 3]]
    assert [finished.metrics["server"]["loss"] for finished in result.rounds] == [1, 2, 3]
    assert "ignores the script's client_resources," in app.observer.notices
    assert app.observer.output.count("`NumpyClient` was returned") <= result.workers
    assert umbel.write_report("run").runs[0].rounds == 3


def test_run_simulation_gives_the_weights_of_the_same_app_in_a_folder(make_app):
    app = make_app(train="weights = weights + np.random.rand()")
    (app.path / "main.py").write_text(
        "import client, server\nfrom flwr.simulation import run_simulation\n"
        "run_simulation(server.app, client.app, 4, backend_config={'init_args': {'num_cpus': 1}})"
    )
    (result,) = run_script(app, run_config="rounds=2 fraction=0.5 timeout=60", seed=5)
    assert 'backend_config["init_args"]' in app.observer.notices
    assert (
        result.weights_sha256 == app.simulate(4, seed=5, run_config="fraction=0.5").weights_sha256
    )


# The clients spoil all that they share, and the server changes a list and an array between rounds.
SHARING = """
    scratch, table, rates, calls = [0], np.zeros(5000), [1], 0

    def client_fn(context):
        def step():
            global calls
            calls += 1
            scratch[0] += 1
            return calls + scratch[-1] + table[-1] + rates[-1] + len(partition)

        partition = context.node_config["partition-id"]
        return Site(step).to_client()

    class Changing(Strategy):
        def configure_fit(self, server_round, parameters, client_manager):
            note("partitions", sorted(p.partition_id for p in client_manager.all().values()))
            rates.append(10 * server_round)
            table[-1] = 1000 * (server_round == 2)
            return super().configure_fit(server_round, parameters, client_manager)

    history = simulate(client_fn, Changing())
    note("losses", [loss for _, loss in history.losses_centralized])
"""


def test_calls_see_a_scripts_variables_as_they_do_under_stock_flower(make_script):
    app = make_script(SHARING)
    run_script(app, workers=1)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        subprocess.run(
            [*loopback_only(), sys.executable, app.path / "main.py"],
            env={**quiet_environment(Path(home)), **ONE_RAY_WORKER, "TMPDIR": home},
            check=True,
        )
    ours, flowers = app.notes("losses")
    assert ours == pytest.approx(flowers) == [0, 13, 1036, 1069]
    assert app.notes("partitions") == [[0, 1, 2]] * 6


def test_server_knows_a_client_by_the_cid_that_its_function_gets(make_script):
    app = make_script("""
    class Listing(fl.server.SimpleClientManager):
        def register(self, client):
            note("cids", client.cid)
            return super().register(client)

    manager = Listing()
    for clients in (3, 2):
        simulate(clients=clients, client_manager=manager, rounds=1)
    """)
    first, second = run_script(app)
    assert sorted(app.notes("cids")) == ["0", "0", "1", "1", "2"]
    assert [len(result.rounds[0].clients) for result in (first, second)] == [3, 2]


def test_scripts_own_seeds_decide_what_its_clients_draw(make_script):
    app = make_script("""
    for seed in (1, 2, 1):
        random.seed(seed)
        simulate(rounds=1)
    """)
    first, other, again = run_script(app, out="run")
    assert first.weights_sha256 == again.weights_sha256 != other.weights_sha256
    assert [other.folder, again.folder] == [first.folder / f"simulation-{n}" for n in (2, 3)]


def test_flags_apply_to_each_simulation_and_the_scripts_clock_runs_on(make_script):
    app = make_script("""
    from time import time

    began = time()
    for _ in range(2):
        simulate(lambda cid: Site(lambda: 1), rounds=50)
        note("seconds", time() - began)
    """)
    fleet = fleet_file('[[device]]\nname = "a"\ncount = 2\ncompute = "5s"\nlatency = "0ms"')
    results = run_script(app, fleet=fleet, clients=5, target="loss>=2")
    assert [(len(r.rounds), len(r.rounds[0].clients)) for r in results] == [(2, 5), (2, 5)]
    assert [r.simulated_seconds for r in results] == pytest.approx([10, 10], abs=0.1)
    assert app.notes("seconds") == pytest.approx([10, 20], abs=0.1)
    assert "--clients 5 replaces the script's 3" in app.observer.notices


def test_finished_simulations_are_freed_and_their_objects_can_be_copied(make_script):
    app = make_script("""
    import copy, pickle

    class Keeping(Strategy):
        def aggregate_fit(self, number, results, failures):
            self.results = results
            return super().aggregate_fit(number, results, failures)

    for _ in range(4):
        simulate(strategy=(strategy := Keeping()), rounds=1)
        copied = pickle.loads(pickle.dumps(copy.deepcopy(strategy)))
        note("cids", sorted(proxy.cid for proxy, _ in copied.results))
        note("descriptors", psutil.Process().num_fds())
    """)
    run_script(app, workers=1)
    assert app.notes("cids") == [["0", "1", "2"]] * 4
    assert len(set(app.notes("descriptors")[1:])) == 1


def test_function_for_a_new_actor_runs_once_in_each_worker(make_script):
    app = make_script('simulate(actor_kwargs={"on_actor_init_fn": lambda: note("started")})')
    run_script(app, workers=1)
    assert (app.notes("started"), app.observer.notices) == ([True], "")


TWO_SIMULATIONS = """
    {top}
    for name in ("first", "second"):
        strategy = Strategy(name, crash_in=3 if name == "second" else None)
        {change}
        history = simulate(strategy=strategy, rounds=4)
        note("ends", [name, history.losses_centralized, strategy.seen])
"""
HIDDEN_STATE = {
    "top": "import fractions; fractions.count = 0",
    "change": """
        def aggregate_fit(*arguments, stock=strategy.aggregate_fit):
            fractions.count += 1
            (weights,) = parameters_to_ndarrays(stock(*arguments)[0])
            return ndarrays_to_parameters([weights + fractions.count]), {}

        strategy.aggregate_fit = aggregate_fit
    """,
}


@pytest.mark.parametrize(
    "parts", [{"top": "", "change": ""}, HIDDEN_STATE], ids=["plain", "hidden"]
)
def test_script_that_is_killed_in_its_second_simulation_resumes_to_the_bit(make_script, parts):
    app = make_script(TWO_SIMULATIONS.format(**parts))
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        run_script(app, out="run")
    resumed = run_script(app, out="run", resume=True)
    assert ("computed again" in app.observer.notices) == bool(parts["top"])
    resumed_ends = app.notes("ends")[-2:]
    unbroken = run_script(app)
    assert [r.weights_sha256 for r in resumed] == [r.weights_sha256 for r in unbroken]
    assert resumed_ends == app.notes("ends")[-2:]
    for result in resumed:
        assert [event["round"] for event in events(result.folder, "round")] == [1, 2, 3, 4]


def test_resume_is_refused_if_the_arguments_or_an_imported_module_have_changed(make_script):
    app = make_script("simulate(rounds=1)")
    (first,) = run_script(app, "--lr", "0.1", out="run")
    (app.path / "client.py").write_text("this is not imported")
    with pytest.raises(umbel.InputError, match=r'--lr was "0.1" and is now "0.2"'):
        run_script(app, "--lr", "0.2", out="run", resume=True)
    (again,) = run_script(app, "--lr", "0.1", out="run", resume=True)
    assert again.weights_sha256 == first.weights_sha256
    with (app.path / "kit.py").open("a") as file:
        file.write("EPOCHS = 2\n")
    with pytest.raises(umbel.InputError, match=r"kit\.py has changed"):
        run_script(app, "--lr", "0.1", out="run", resume=True)
    assert events("run", "end")[-1]["weights_sha256"] == first.weights_sha256


def test_script_that_is_killed_before_its_first_simulation_can_be_started_again(make_script):
    Path("run").mkdir()
    Path("run/run.json").touch()
    Path("run/app.log").write_text("loading the data\n")
    assert len(run_script(make_script("simulate()"), out="run", resume=True)[0].rounds) == 3


def test_script_may_catch_a_failed_simulation_and_go_on_but_the_run_has_failed(make_script):
    app = make_script("""
    broken = Strategy()
    broken.aggregate_fit = lambda *_: 1 / 0
    try:
        simulate(strategy=broken)
    except RuntimeError as error:
        note("cause", repr(error.__cause__))
    simulate()
    """)
    with pytest.raises(umbel.RunError, match="ZeroDivisionError"):
        run_script(app, out="run")
    assert app.notes("cause") == ["ZeroDivisionError('division by zero')"]
    statuses = [events(folder, "end")[-1]["status"] for folder in ("run", "run/simulation-2")]
    assert statuses == ["failed", "done"]


MISTAKES = {
    "print('hello')": (umbel.InputError, "ended without calling"),
    "sys.exit(3)": (umbel.RunError, "exited with status 3"),
    "{}['key']": (umbel.RunError, r"(?s)script failed:\nTraceback[^\n]*\n  File \S*main.py.*'key'"),
    "simulate(clients=0)": (umbel.InputError, "the script's number of clients is 0"),
    "lock = threading.Lock(); simulate(lambda cid: lock)": (umbel.InputError, "_thread.lock"),
    "fl.server.Server(client_manager=fl.server.SimpleClientManager()).fit(1, None)": (
        umbel.InputError,
        "runs a server by itself",
    ),
}


@pytest.mark.parametrize("body", MISTAKES)
def test_script_that_simulates_nothing_is_told_why_and_leaves_no_folder(make_script, body):
    kind, message = MISTAKES[body]
    with pytest.raises(kind, match=message):
        run_script(make_script(body))
    assert not Path("umbel-runs").exists()


def test_wrong_name_is_refused(make_app):
    with pytest.raises(umbel.InputError, match="use `umbel simulate`"):
        umbel.run(make_app().path)
    with pytest.raises(umbel.InputError, match=r"there is no module nowhere\.main"):
        umbel.run("nowhere.main", is_module=True)


def test_command_leaves_what_follows_the_script_to_it_and_says_how_to_resume(make_script):
    app = make_script('note("words", sys.argv[1:]); simulate(strategy=Strategy(crash_in=2))')
    words = ["--seed", "7", "--resume", "--help"]
    killed = run_umbel("run", "--json", "--out", "run", "-m", "main", *words, cwd=app.path)
    advice = killed.stderr.splitlines()[-1].split()
    assert advice == ["umbel", "run", "--json", "--out", "run", "--resume", "-m", "main", *words]
    result = json.loads(run_umbel(*advice[1:], cwd=app.path).stdout)
    assert app.notes("words") == [words, words]
    assert (len(result["rounds"]), result["simulations"][0]["folder"]) == (3, result["folder"])


def test_script_ends_as_under_python(make_script):
    app = make_script("""
    import atexit, pickle

    log = open("log.txt", "w")
    if "--help" not in sys.argv:
        atexit.register(lambda: log.write(type(pickle.loads(pickle.dumps(Strategy()))).__name__))
        log.write(f"{len(simulate().losses_centralized)} ")
    """)
    assert (run_script(app, "--help"), Path("umbel-runs").exists()) == ((), False)
    run_script(app)
    assert Path("log.txt").read_text() == "4 Strategy"


def test_interrupted_script_may_save_its_results_and_can_be_resumed(make_script):
    app = make_script("""
    strategy = Strategy()
    strategy.on_fit_config_fn = lambda number: number == 2 and (note("waits"), hang()) or {}
    try:
        simulate(strategy=strategy)
    except KeyboardInterrupt:
        note("saved", len(strategy.seen))
        simulate()
    """)
    line = command("run", "--out", "run", app.path / "main.py")
    with subprocess.Popen(line, stderr=subprocess.PIPE, preexec_fn=restore_default_signals) as run:
        wait_until(lambda: app.notes("waits"))
        run.send_signal(signal.SIGINT)
        assert (b"--resume" in run.stderr.read(), run.wait()) == (True, 130)
    assert (app.notes("saved"), events("run", "end")[-1]["status"]) == ([2], "interrupted")
    assert not Path("run/simulation-2").exists()
