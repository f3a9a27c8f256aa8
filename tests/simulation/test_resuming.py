"""Real runs are killed and resumed, and must end as unbroken ones do."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from flwr.serverapp import strategy as strategies

import umbel
from tests.apps import (
    command,
    events,
    fleet_file,
    restore_default_signals,
    run_umbel,
    wait_until,
)
from tests.simulation.resumes import crash, outcome, unbroken

STATEFUL_CLIENT = """
    memory = context.state.setdefault("memory", model())
    weights = weights + 0.5 * memory["w"].numpy() + np.random.rand(3)
    context.state["memory"] = model(np.sin(weights))
    metrics["train_loss"] = float(np.abs(weights).mean())
"""
NOTE_RESULT = """
    def note_result(result):
        arrays = {name: array.data.hex() for name, array in result.arrays.items()}
        note("results", repr({**vars(result), "arrays": arrays}))
"""
STATEFUL_SERVER = f"""{NOTE_RESULT}
    from flwr.serverapp.strategy import FedAdam

    class Restless(FedAdam):
        def configure_train(self, number, arrays, config, grid):
            config["steps"] = config.get("steps", 0) + int(self.source.integers(9))
            self.log.append((config["steps"], random.random(), np.random.default_rng().random()))
            if number == 3:
                crash_once("round 3")
            return super().configure_train(number, arrays, config, grid)

    def evaluate(number, arrays):
        context.state.setdefault("seen", MetricRecord({{"sum": 0}}))["sum"] += 1
        return MetricRecord({{"norm": float(np.abs(arrays["w"].numpy()).sum() + np.random.rand())}})

    strategy = Restless(fraction_train=0.5, fraction_evaluate=0)
    strategy.source, strategy.log = np.random.default_rng(1), (log := [])
    note_result(strategy.start(grid, model(), config["rounds"], evaluate_fn=evaluate))
    note("afterwards", [log, random.random(), context.state["seen"]["sum"]])
"""
FIVE_ROUNDS = {"run_config": {"rounds": 5}}


@pytest.fixture
def stateful(make_app):
    return make_app(train=STATEFUL_CLIENT, main=STATEFUL_SERVER)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(stateful):
    fleet = fleet_file("""
        [[device]]
        name = "phone"
        count = 12
        compute = "1s"
        compute_spread = 1
        latency = "80ms"
        jitter = "30ms"
        loss = 0.1
        availability = 0.8
        dropout = 0.1
    """)
    rules = {"fleet": fleet, "select": "utility", "deadline": "auto", "run_config": "rounds=150"}
    expected = unbroken(stateful, 12, **rules)
    (stateful.path / "notes" / "unbroken").touch()
    flags = [word for key, value in rules.items() for word in (f"--{key.replace('_', '-')}", value)]
    chance, log, kills = random.Random(0), Path("run/events.jsonl"), 0
    for lines in [None, 0, *sorted(chance.sample(range(1, 140), 8))]:
        process = subprocess.Popen(
            command("simulate", stateful.path, *flags, "--out", "run", "--resume"),
            stderr=subprocess.DEVNULL,
        )
        if lines is None:
            wait_until(Path("run").exists)
        else:
            size = log.stat().st_size if log.exists() else -1
            wait_until(lambda: log.exists() and log.stat().st_size != size)  # noqa: B023
            wait_until(lambda: log.read_bytes().count(b'"event": "round"') >= lines)  # noqa: B023
        process.kill()
        kills += process.wait() == -signal.SIGKILL
    assert kills >= 8
    assert outcome(stateful, stateful.simulate(12, out="run", resume=True, **rules)) == expected
    assert [event["round"] for event in events("run", "round")] == list(range(1, 151))
    assert len(events("run", "end")) == 1


EVERY_STRATEGY = f"""{NOTE_RESULT}
    import flwr.serverapp.strategy as s

    arguments = {{
        "FedAvgM": {{"server_momentum": 0.9}},
        "FedProx": {{"proximal_mu": 0.1}},
        "QFedAvg": {{"client_learning_rate": 0.1}},
        "Bulyan": {{"num_malicious_nodes": 1}},
    }}
    for name in notes("strategies")[0]:
        first = model()
        if "Privacy" in name:
            options = {{"clipping_norm": 1}} if "Fixed" in name else {{"clipped_count_stddev": 1}}
            inner = s.FedYogi(fraction_train=0.5, fraction_evaluate=0)
            strategy = getattr(s, name)(inner, 0.5, num_sampled_clients=7, **options)
        elif "Xgb" in name:
            strategy, first = getattr(s, name)(1, 0), ArrayRecord([np.empty(0, "u1")])
        else:
            options = arguments.get(name, {{}})
            strategy = getattr(s, name)(fraction_train=0.5, fraction_evaluate=0, **options)

        def evaluate(number, arrays):
            if number == 3:
                crash_once(name)
            return MetricRecord({{"chance": random.random()}})

        result = strategy.start(grid, first, 4, evaluate_fn=evaluate)
        assert len(result.train_metrics_clientapp) == 4
        note_result(result)
"""
ANY_CLIENT = """
    app = ClientApp()

    @app.train()
    def train(message, context):
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        calls["count"] += 1
        arrays = message.content["arrays"]
        if "w" in arrays:
            arrays = model(arrays["w"].numpy() + np.random.rand(3) / calls["count"])
        else:
            trees = {
                "gbtree_model_param": {"num_trees": "1", "num_parallel_tree": "1"},
                "iteration_indptr": [0, 1],
                "tree_info": [0],
                "trees": [{"leaf": random.random() * calls["count"]}],
            }
            text = json.dumps({"learner": {"gradient_booster": {"model": trees}}})
            arrays = ArrayRecord([np.frombuffer(text.encode(), "u1")])
        metrics = {"num-examples": 1, "train_loss": random.random(), "norm_bit": calls["count"] % 2}
        return Message(RecordDict({"arrays": arrays, "m": MetricRecord(metrics)}), reply_to=message)
"""


def test_every_built_in_strategy_resumes_to_the_same_result(make_app):
    names = [name for name in strategies.__all__ if name not in ("Result", "Strategy")]
    app, same = (make_app(client=ANY_CLIENT, main=EVERY_STRATEGY) for _ in range(2))
    for each in (app, same):
        each.note("strategies", names)
    (same.path / "notes" / "unbroken").touch()
    expected = outcome(same, same.simulate(14))
    for _ in names:
        crash(app, 14, resume=True)
    assert outcome(app, app.simulate(14, out="run", resume=True)) == expected
    assert app.notes("results")[-len(names) :] == same.notes("results")
    assert len(names) == 18


def test_resumed_run_repeats_no_committed_round_and_may_use_other_workers(stateful):
    expected = unbroken(stateful, 6, **FIVE_ROUNDS)
    crash(stateful, 6, **FIVE_ROUNDS)
    shutil.move("run", "moved")
    result = stateful.simulate(6, out="moved", resume=True, workers=1, **FIVE_ROUNDS)
    assert outcome(stateful, result) == expected
    assert stateful.observer.notices == "resuming after round 2\n"
    assert result.calls[0].calls == 5 * 3


def test_complete_run_is_recalled_and_its_app_is_not_run_again(stateful):
    first = stateful.simulate(6, out="run")
    before = contents("run")
    again = stateful.simulate(6, out="run", resume=True)
    assert replace(again, wall_seconds=0, workers=0) == replace(first, wall_seconds=0, workers=0)
    assert (contents("run"), len(stateful.notes("results"))) == (before, 1)
    Path("run/weights.safetensors").unlink()
    mended = stateful.simulate(6, out="run", resume=True)
    assert (mended.weights_sha256, mended.calls) == (first.weights_sha256, first.calls)


def test_variables_of_the_module_and_the_class_and_late_imports_are_restored(make_app):
    app = make_app(
        server="""
        BEST = 0

        class Remembering(FedAvg):
            past = []

            def aggregate_train(self, number, replies):
                from stats import Stat

                self.past.append(Stat(number))
                return super().aggregate_train(number, replies)

        def evaluate(number, arrays):
            global BEST
            BEST += number
            if number == 3:
                crash_once("once")

        app = ServerApp()

        @app.main()
        def main(grid, context):
            Remembering(fraction_evaluate=0).start(grid, model(), 4, evaluate_fn=evaluate)
            note("afterwards", [BEST, [stat.number for stat in Remembering.past]])
        """
    )
    (app.path / "stats.py").write_text("class Stat:\n def __init__(self, n): self.number = n")
    crash(app, 2)
    app.simulate(2, out="run", resume=True)
    assert app.notes("afterwards") == [[10, [1, 2, 3, 4]]]


def test_apps_own_messages_between_two_starts_see_the_same_clients(make_app):
    main = f"""{NOTE_RESULT}
    for call in range(2):
        note("afterwards", describe(grid.send_and_receive(ask(grid))))
        evaluate = lambda number, _: crash_once("once") if (call, number) == (1, 2) else None
        note_result(FedAvg(fraction_evaluate=0).start(grid, model(), 3, evaluate_fn=evaluate))
    """
    app = make_app(train=STATEFUL_CLIENT, main=main)
    expected = unbroken(app, 3)
    crash(app, 3)
    assert outcome(app, app.simulate(3, out="run", resume=True)) == expected
    assert [event["round"] for event in events("run", "round")] == list(range(1, 9))


@pytest.mark.parametrize(("rounds", "fallback"), [([2], "the one before"), ([1, 2], "its start")])
def test_damaged_checkpoint_falls_back_and_says_so(stateful, rounds, fallback):
    expected = unbroken(stateful, 6, **FIVE_ROUNDS)
    crash(stateful, 6, **FIVE_ROUNDS)
    for number in rounds:
        head = json.loads(Path(f"run/checkpoints/call-1-round-{number}.json").read_text())
        os.truncate(f"run/checkpoints/{head['state']}.blob", 100)
    result = stateful.simulate(6, out="run", resume=True, **FIVE_ROUNDS)
    assert outcome(stateful, result) == expected
    assert "checkpoint is damaged" in stateful.observer.notices
    assert f"falls back to {fallback}" in stateful.observer.notices
    assert [event["round"] for event in events("run", "round")] == [1, 2, 3, 4, 5]


def test_full_disk_ends_the_run_with_the_command_that_resumes_it(stateful):
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", "."], check=False).returncode:
        pytest.skip("needs to mount a small disk")
    expected = unbroken(stateful, 6, run_config={"rounds": 80})
    (stateful.path / "notes" / "unbroken").touch()
    simulate = command("simulate", stateful.path, "--clients", 6, "--run-config", "rounds=80")
    script = (
        'mount -t tmpfs -o size=160k x disk; "$@" --out disk/run; s=$?; cp -r disk/run .; exit $s'
    )
    Path("disk").mkdir()
    full = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *simulate], capture_output=True, text=True
    )
    assert full.returncode == 1
    assert "No space left on device" in full.stderr
    assert full.stderr.endswith("--out disk/run --resume\n")
    assert "Traceback" not in full.stderr
    result = stateful.simulate(6, out="run", resume=True, run_config={"rounds": 80})
    assert outcome(stateful, result) == expected
    assert "resuming after round" in stateful.observer.notices


def test_interrupt_prints_a_command_that_finishes_the_run(make_app):
    app = make_app(train='if round == 2 and first_time("hangs"): hang()')
    simulate = command("simulate", app.path, "--clients", 2, "--run-config", "rounds=3 timeout=99")
    process = subprocess.Popen(
        simulate, stderr=subprocess.PIPE, text=True, preexec_fn=restore_default_signals
    )
    wait_until((app.path / "notes" / "hangs").exists)
    process.send_signal(signal.SIGINT)
    program, *arguments = shlex.split(process.communicate()[1].splitlines()[-1])
    assert (process.returncode, program) == (130, "umbel")
    resumed = run_umbel(*arguments, "--json")
    assert "resuming after round 1" in resumed.stderr
    assert [finished["round"] for finished in json.loads(resumed.stdout)["rounds"]] == [1, 2, 3]


def test_other_settings_are_refused_by_name_and_change_nothing(stateful):
    fleet = fleet_file('device = [{name = "pi", count = 6, compute = 1, uplink = 5000}]')
    usual = {"clients": 6, "fleet": fleet, **FIVE_ROUNDS}
    crash(stateful, **usual)
    before = contents("run")
    Path("other.toml").write_text(Path(fleet).read_text().replace("5000", "6000"))
    for change, message in [
        ({"clients": 7}, "--clients was 6 and is now 7"),
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"run_config": "rounds=4"}, "the run config's rounds was 5 and is now 4"),
        ({"select": "utility"}, '--select was "random" and is now "utility"'),
        ({"deadline": "2s"}, "--deadline was not given and is now 2.0"),
        ({"fleet": None}, '--fleet was "fleet.toml" and is now not given'),
        ({"fleet": "other.toml"}, "device pi uplink_bps was 5000.0 and is now 6000.0"),
    ]:
        with pytest.raises(umbel.InputError, match=message):
            stateful.simulate(out="run", resume=True, force=True, **usual | change)
    with pytest.raises(umbel.InputError, match=r"exists already.*--resume"):
        stateful.simulate(out="run", **usual)
    assert contents("run") == before


def test_changed_code_is_refused_by_name_unless_the_user_insists(stateful):
    expected = unbroken(stateful, 6, **FIVE_ROUNDS)
    crash(stateful, 6, **FIVE_ROUNDS)
    (stateful.path / "plot.py").write_text("# a new file, which the app does not import")
    with (stateful.path / "client.py").open("a") as file:
        file.write("# mended\n")
    with pytest.raises(umbel.InputError, match=r"app's client\.py has changed.*--force"):
        stateful.simulate(6, out="run", resume=True, **FIVE_ROUNDS)
    result = stateful.simulate(6, out="run", resume=True, force=True, **FIVE_ROUNDS)
    assert outcome(stateful, result) == expected


def test_two_processes_cannot_write_to_one_run(make_app):
    app = make_app(train='note("began"); wait_until(lambda: notes("go on"))')
    first = subprocess.Popen(command("simulate", app.path, "--clients", 1, "--out", "run"))
    wait_until(lambda: app.notes("began"))
    with pytest.raises(umbel.InputError, match="another process is running in run"):
        app.simulate(1, out="run", resume=True)
    app.note("go on")
    assert first.wait() == 0
    assert len(events("run", "round")) == 2


def test_run_without_checkpoints_is_not_started_over(make_app):
    app = make_app()
    app.simulate(2, out="run", checkpoints=False)
    before = contents("run")
    with pytest.raises(umbel.InputError, match="--no-checkpoints"):
        app.simulate(2, out="run", resume=True)
    assert contents("run") == before
