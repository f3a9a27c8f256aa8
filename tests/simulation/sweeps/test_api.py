import json
import os
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

import umbel
from tests.apps import command, events, is_running, restore_default_signals, run_umbel, wait_until

NOISY = "weights = weights + np.random.default_rng().random(3) + random.random() + SALT"
SALTED = "SALT = random.random() + np.random.rand()"
FEDAVG = """
    strategy = FedAvg(config["fraction"], 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, model(), config["rounds"], evaluate_fn=evaluate)
"""


@dataclass
class Recorder(umbel.SweepObserver):
    ended: list = field(default_factory=list)
    notices: str = ""

    def started(self, runs, kept, parallel):
        self.counts = runs, kept, parallel

    def run_ended(self, run):
        self.ended.append(run)

    def noticed(self, notice):
        self.notices += f"{notice.text}\n"


def alone(app, run, clients=4):
    config = {k: v for k, v in run.settings.items() if k != "select"}
    select = run.settings.get("select")
    return app.simulate(clients, seed=run.seed, run_config=config, select=select).weights_sha256


def test_each_combination_has_the_weights_that_it_has_alone(make_app):
    app = make_app(top=SALTED, train=NOISY)
    varied = {"vary": "fraction=0.5,1.0", "vary_flag": {"select": ["random", "utility"]}}
    runs = umbel.sweep(app.path, 4, seeds=2, out="sweep", **varied).runs
    assert [(*run.settings.values(), run.seed) for run in runs] == [
        (fraction, select, seed)
        for fraction in (0.5, 1.0)
        for select in ("random", "utility")
        for seed in (0, 1)
    ]
    assert runs[1].folder == Path("sweep/fraction=0.5,select=random/seed-1").absolute()
    assert [run.weights_sha256 for run in runs] == [alone(app, run) for run in runs]
    assert runs[0].weights_sha256 != runs[1].weights_sha256


def test_runs_go_at_the_same_time_and_divide_the_memory(make_app, pin_cores):
    pin_cores(2)
    main = 'note("here"); wait_until(lambda: (NOTES / "here").stat().st_size == 10)'
    result = umbel.sweep(make_app(main=main).path, 1, seeds=2, memory="3GB")
    assert [run.state for run in result.runs] == ["done"] * 2
    settings = [
        json.loads((run.folder / "run.json").read_text())["settings"] for run in result.runs
    ]
    assert [each["cores"] for each in settings] == [1, 1]
    assert 2e9 < sum(each["memory_bytes"] for each in settings) <= 3e9


def test_run_that_needs_more_than_its_share_gets_the_whole_budget(make_app):
    app = make_app(train="block = fill(500); wait_until(lambda: time.sleep(0.3) is None)")
    options = {"memory": "1GB", "run_config": "rounds=1", "seeds": 2, "parallel": 2}
    result = umbel.sweep(app.path, 1, **options)
    assert [run.state for run in result.runs] == ["done"] * 2
    notices = [event["text"] for run in result.runs for event in events(run.folder, "notice")]
    assert sum("resuming" in text for text in notices) == 2


def test_app_that_keeps_state_in_a_file_is_run_one_at_a_time(make_app, pin_cores):
    pin_cores(2)
    train = """
        if round == 1:
            Path("state").write_text(str(random.random()))
            with open(NOTES / "here", "a") as file:
                file.write(".")
            wait_until(lambda: (NOTES / "here").stat().st_size >= 2)
        else:
            weights = weights + float(Path("state").read_text())
    """
    app, observer = make_app(train=train), Recorder()
    result = umbel.sweep(app.path, 1, seeds=3, observer=observer)
    assert f"the app reads {app.path / 'state'}, which another run" in observer.notices
    assert [run.weights_sha256 for run in result.runs] == [alone(app, r, 1) for r in result.runs]
    assert sorted(observer.ended, key=lambda run: run.seed) == list(result.runs)


def test_failed_and_diverged_runs_are_shown_as_such_and_the_rest_go_on(make_app):
    train = """
        if context.run_config["timeout"] == 2 and round > 1:
            weights = weights * np.nan
        assert context.run_config["timeout"] != 3
    """
    main = f"""
    assert config["timeout"] != 1, "no such setting"
    evaluate = lambda round, arrays: MetricRecord({{"accuracy": 0.5}})
    {FEDAVG}"""
    app = make_app(train=train, main=main)
    done = run_umbel(
        "sweep", app.path, "--clients=2", "--vary=timeout=1,2,3,4", "--out=s", "--json"
    )
    result = json.loads(done.stdout)
    assert [run["state"] for run in result["runs"]] == ["failed", "diverged", "failed", "done"]
    assert [bool(run["weights_sha256"]) for run in result["runs"]] == [False, False, False, True]
    assert [bool(each["metrics"]) for each in result["summary"]] == [False, False, False, True]
    assert done.returncode == 1
    assert "AssertionError: no such setting" in done.stderr
    assert "1 run diverged: 1 of 1 with timeout=2. No mean includes them." in result["findings"]
    report = umbel.write_report("s")
    assert [run.state for run in report.runs] == ["failed", "diverged", "failed", "done"]
    assert list(report.findings) == result["findings"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_stopped_sweep_goes_on_and_leaves_no_process(make_app, number):
    train = f"""
        {NOISY}
        note("calls", [context.run_config["rounds"], round])
        if round == 4 and not (NOTES / "unbroken").exists():
            note("hanging")
            hang()
    """
    app = make_app(top=SALTED, train=train)
    arguments = ["sweep", app.path, "--clients=1", "--vary=rounds=1,4,2", "--parallel=1", "--out=s"]
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": restore_default_signals}
    with subprocess.Popen(command(*arguments), **options) as process:
        wait_until(lambda: app.notes("hanging"))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        output = process.stderr.read()
    wait_until(lambda: not any(is_running(each.pid) for each in family))
    stopped = "killed" if number == signal.SIGKILL else "interrupted"
    assert [run.state for run in umbel.write_report("s").runs] == ["done", stopped, "waiting"]
    assert ("To resume it" in output) == (number == signal.SIGINT)
    app.note("unbroken")
    before = len(app.notes("calls"))
    runs = json.loads(run_umbel(*arguments, "--json").stdout)["runs"]
    assert app.notes("calls")[before:] == [[4, 3], [4, 4], [2, 1], [2, 2]]  # round 3 is the check
    expected = [app.simulate(1, run_config=run["settings"]).weights_sha256 for run in runs]
    assert [run["weights_sha256"] for run in runs] == expected


@pytest.mark.parametrize("checkpoints", [True, False])
def test_new_values_and_seeds_are_added_and_nothing_is_run_twice(make_app, checkpoints):
    app, observer = make_app(main='note("runs", config["fraction"])'), Recorder()
    options = {"out": "s", "checkpoints": checkpoints, "observer": observer, "parallel": 1}
    umbel.sweep(app.path, 1, vary="fraction=0.5,1", **options)
    result = umbel.sweep(app.path, 1, vary={"fraction": [1.0, 0.25]}, seeds=2, **options)
    assert app.notes("runs") == [0.5, 1, 0.25, 1.0, 0.25]
    assert (len(result.runs), observer.counts) == (4, (4, 1, 1))
    assert [each.runs for each in umbel.write_report("s").summary] == [1, 2, 2]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"clients": 2}, "--clients was 1 and is now 2"),
        ({"run_config": "rounds=3"}, "rounds was 2 and is now 3"),
        ({"target": "a>=1"}, "--target was not given and is now a>=1"),
        ({"vary": "rounds=1"}, "it varies fraction, select, and this command rounds, select"),
    ],
)
def test_other_settings_are_not_added_to_a_sweep(make_app, change, expected):
    app = make_app(main="pass")
    options = {"clients": 1, "vary": "fraction=1", "vary_flag": "select=utility", "out": "s"}
    umbel.sweep(app.path, **options)
    record = Path("s/sweep.json").read_bytes()
    with pytest.raises(umbel.InputError, match=expected):
        umbel.sweep(app.path, **options | {"vary_flag": "select=random"} | change)
    assert Path("s/sweep.json").read_bytes() == record


def test_mended_app_needs_force_and_then_only_its_failed_runs_are_repeated(make_app):
    app = make_app(main='note("runs", config["rounds"]); assert config["rounds"] < 2')
    options = {"vary": "rounds=1,2", "out": "s"}
    umbel.sweep(app.path, 1, **options)
    server = app.path / "server.py"
    server.write_text(server.read_text().replace("< 2", "< 30"))
    with pytest.raises(umbel.InputError, match=r"server\.py has changed"):
        umbel.sweep(app.path, 1, **options)
    result = umbel.sweep(app.path, 1, force=True, **options)
    assert [run.state for run in result.runs] == ["done", "done"]
    assert app.notes("runs").count(1) == 1


def test_folder_of_other_files_or_of_a_running_sweep_is_refused(make_app):
    app = make_app(main="pass")
    with pytest.raises(umbel.InputError, match="holds no sweep"):
        umbel.sweep(app.path, 1, out=app.path)

    class Intruder(umbel.SweepObserver):
        def started(self, *_):
            umbel.sweep(app.path, 1, out="s")

    with pytest.raises(umbel.InputError, match="another process is running in s"):
        umbel.sweep(app.path, 1, out="s", observer=Intruder())


def test_app_that_cannot_be_imported_is_an_error_and_may_be_mended(make_app):
    app = make_app(top="import absent_library")
    with pytest.raises(umbel.InputError, match="absent_library"):
        umbel.sweep(app.path, 1, seeds=2, out="s")
    assert "absent_library" in umbel.write_report("s").runs[0].findings[0]
    (app.path / "absent_library.py").touch()
    assert umbel.sweep(app.path, 2, out="s").runs[0].state == "done"


def test_terminal_shows_the_time_to_the_target(make_app):
    main = f"""
    score = lambda arrays: float(arrays["w"].numpy()[0])
    evaluate = lambda round, arrays: MetricRecord({{"accuracy": score(arrays)}})
    {FEDAVG}"""
    app = make_app(main=main)
    Path("fleet.toml").write_text('device = [{name = "pi", count = 3, compute = "1s"}]')
    flags = ["--fleet=fleet.toml", "--run-config=rounds=9", "--target=accuracy>=3.9", "--seeds=2"]
    output = run_umbel("sweep", app.path, "--vary-flag=clients=3,5", *flags).stdout
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert rows[4].startswith("3 2 4.000 ± 0.000 2 of 2 4.0 ± 0.0 4.00 ± 0.00 s")
    assert rows[5].startswith("5 2 4.000 ± 0.000 2 of 2 2.0 ± 0.0 2.00 ± 0.00 s")
    assert "clients=5 (2.00 ± 0.00 s) has the shortest simulated time to accuracy >= 3.9" in output


def test_engine_ends_as_python_would(make_app):
    server = """
        import atexit
        log = open(NOTES / "log", "a")
        atexit.register(note, "ends", "handler")
        app = ServerApp()

        @app.main()
        def main(grid, context):
            log.write("1\\n")
            main_thread = threading.current_thread()
            threading.Thread(target=lambda: (main_thread.join(), note("ends", "thread"))).start()
    """
    app = make_app(server=server)
    umbel.sweep(app.path, 1)
    assert (app.notes("log"), app.notes("ends")) == ([1], ["thread", "handler"])


@pytest.mark.fresh_processes
@pytest.mark.parametrize(
    ("first", "is_preloaded"),
    [
        ("EARLY = random.random()", True),
        ("EARLY = np.random.default_rng().random()", False),
        ('EARLY = 0; os.environ["SCIPY_ARRAY_API"] = "0"', False),
    ],
)
def test_library_is_imported_once_unless_that_would_change_the_run(make_app, first, is_preloaded):
    top = f"""
        {first}
        HAD = "scipy.stats" in sys.modules
        import scipy.stats  # which makes an unseeded generator
        SALT = EARLY + random.random() + np.random.default_rng().random()
    """
    app = make_app(top=top, train=f'note("had", HAD); {NOISY}')
    (run,) = umbel.sweep(app.path, 1, run_config="rounds=2").runs
    assert app.notes("had") == [is_preloaded] * 2
    assert run.weights_sha256 == alone(app, run, 1)


@pytest.mark.fresh_processes
@pytest.mark.parametrize(
    "harm",
    ["random.random()", "threading.Thread(target=threading.Event().wait, daemon=True).start()"],
)
def test_library_whose_import_draws_or_starts_a_thread_is_left_to_each_run(
    make_app, harm, tmp_path, monkeypatch
):
    (tmp_path / "libraries").mkdir()
    source = f"import os, random, threading\nPID = os.getpid()\n{harm}"
    (tmp_path / "libraries" / "torchvision.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    main = f"""
    import torchvision
    assert torchvision.PID == os.getpid()
    evaluate = None
    {FEDAVG}"""
    app, observer = (
        make_app(top=f"import torchvision\n{SALTED}", train=NOISY, main=main),
        Recorder(),
    )
    (run,) = umbel.sweep(app.path, 1, observer=observer, verbose=True).runs
    assert "each run makes some imports again" in observer.notices
    assert run.weights_sha256 == alone(app, run, 1)


def test_sweep_goes_on_when_its_fork_server_is_killed(make_app):
    main = f"""
    if first_time("killed"):
        assert os.getppid() != {os.getpid()}
        os.kill(os.getppid(), signal.SIGKILL)
    """
    result = umbel.sweep(make_app(main=main).path, 1, seeds=2, parallel=1)
    assert [run.state for run in result.runs] == ["done", "done"]


def test_warning_is_passed_on_once_with_its_run(make_app):
    app, observer = make_app(train="assert client"), Recorder()
    umbel.sweep(app.path, 2, seeds=2, parallel=1, observer=observer)
    assert (
        observer.notices
        == "with seed 0: some calls to clients have failed; umbel report shows why\n"
    )


def test_run_whose_clients_keep_state_in_a_file_begins_again_with_a_warning(make_app):
    train = """
        file = Path(f"state-{context.run_config['rounds']}")
        count = int(file.read_text()) if round > 1 else 0
        file.write_text(str(count + 1))
        weights = weights + count
    """
    main = f"""
    evaluate = lambda round, _: crash_once("crash") if round == 3 else None
    {FEDAVG}"""
    app, observer = make_app(train=train, main=main), Recorder()
    result = umbel.sweep(app.path, 1, vary="rounds=2,4", observer=observer)
    assert [run.weights_sha256 for run in result.runs] == [alone(app, r, 1) for r in result.runs]
    assert "clients keep state in files, such as" in observer.notices
