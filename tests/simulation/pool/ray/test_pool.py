"""`--backend ray`, on real Ray clusters."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from benchmarks.isolation import loopback_only
from tests.apps import (
    App,
    command,
    events,
    fleet_file,
    is_running,
    read_lines,
    restore_default_signals,
    wait_until,
)
from tests.gpus import gpu, gpu_environment
from tests.ray_cluster import RayCluster, finish
from tests.scripts import run_script, write_script
from tests.simulation.time.loops import ERRATIC, LOOPS, UNEVEN

# Each update depends on the client's seeds, on its state and on a file beside the app.
TRAIN = """
    calls = context.state.setdefault("calls", ConfigRecord({"n": 0}))
    calls["n"] += 1
    weights = weights * float(Path(__file__).with_name("rate.txt").read_text())
    weights += calls["n"] * np.random.rand(len(weights)) + random.random()
"""
MAIN = """
    FedAvg(0.75, 0.0).start(grid, model(np.random.rand(20_000)), 3)
"""


@pytest.fixture(scope="module")
def head():
    cluster = RayCluster()
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(head):
    yield head
    head.remove_machines()


def stateful_app(path, train=""):
    app = App(path / "app", train=TRAIN + train, main=MAIN)
    (app.path / "rate.txt").write_text("0.9")
    return app


def read_until(run, text):
    said = ""
    while text not in said:
        line = run.stderr.readline()
        assert line, said
        said += line


def test_asynchronous_loop_gives_the_local_weights(cluster, tmp_path):
    app = App(tmp_path / "app", train=ERRATIC, main=LOOPS["spinning"])
    cluster.add("only", cores=2)
    result, _ = finish(cluster.simulate(app, "--fleet", fleet := fleet_file(UNEVEN)))
    assert result["weights_sha256"] == app.simulate(fleet=fleet).weights_sha256


def test_machines_give_the_local_weights_even_one_that_lacks_the_app(cluster, tmp_path):
    (apps := tmp_path / "apps").mkdir()
    (busy := tmp_path / "busy").mkdir()  # the far machine cannot see the app's notes
    train = f"""
    if machine := os.environ.get("MACHINE"):
        Path("{busy}", machine).touch()
        wait_until(lambda: len(os.listdir("{busy}")) == 2)
    print("on", os.environ.get("MACHINE"), "umbel-app-" in __file__)
    """
    app = stateful_app(apps, train)
    cluster.add("near")
    cluster.add("far", cores=2, without=apps)
    result, errors = finish(cluster.simulate(app, "--clients", 12, "--out", "run"))
    assert result["weights_sha256"] == app.simulate(12).weights_sha256
    assert "3 cores" in errors
    assert "in 2 machines" in errors
    assert {*Path("run/app.log").read_text().splitlines()} > {"on near False", "on far True"}
    calls = read_lines(Path("run/profiles.jsonl"))
    assert len({call["machine"] for call in calls}) == 2
    assert len(calls) == 3 * 9


def test_machine_that_joins_and_dies_in_a_round_loses_no_client(cluster, tmp_path):
    train = """
    if os.environ.get("MACHINE") == "doomed":
        note("doomed")
        hang()
    if round == 2 and "MACHINE" in os.environ:
        note("begun")
        wait_until(lambda: notes("killed"))
    """
    app = stateful_app(tmp_path, train)
    cluster.add("steady")
    run = cluster.simulate(app, "--clients", 8, "--client-cpus", 1, "--out", "run")
    wait_until(lambda: app.notes("begun"))
    doomed = cluster.add("doomed", cores=2)
    wait_until(lambda: app.notes("doomed"))
    cluster.kill(doomed)
    app.note("killed")
    result, errors = finish(run)
    assert result["weights_sha256"] == app.simulate(8).weights_sha256
    assert "has joined, with 2 cores" in errors
    assert "will run again" in errors
    assert events("run", "failure") == []


def test_replies_that_were_only_in_a_lost_machines_sum_are_made_again(cluster, tmp_path):
    train = """
    if os.environ.get("MACHINE") == "doomed":
        note("doomed")
        if len(notes("doomed")) > 2:
            hang()
    elif "MACHINE" in os.environ:
        wait_until(lambda: notes("killed"))
    if client == 5:
        weights *= 1e12  # screening then reads the others' arrays, and this one comes out
    """
    app = App(tmp_path / "app", train=TRAIN + train, main=MAIN.replace("0.75", "1.0"))
    (app.path / "rate.txt").write_text("0.9")
    cluster.add("steady")
    doomed = cluster.add("doomed")
    run = cluster.simulate(app, "--clients", 12, "--client-cpus", 1, "--out", "run")
    wait_until(lambda: len(app.notes("doomed")) > 2)
    cluster.kill(doomed)
    app.note("killed")
    result, errors = finish(run)
    assert result["weights_sha256"] == app.simulate(12).weights_sha256
    assert "will run again" in errors
    assert [(e["client"], e["cause"]) for e in events("run", "failure")] == [(5, "screened")] * 3


def test_machine_lost_with_a_reply_still_to_be_read_ends_a_run_that_resumes(cluster, tmp_path):
    main = """
    def read_one(replies, _weight):
        if first_time("summed"):
            note("summed")
            wait_until(lambda: notes("killed"))
        [array.numpy() for array in replies[0]["arrays"].values()]
        return MetricRecord()

    strategy = FedAvg(1.0, 0.0, train_metrics_aggr_fn=read_one)
    strategy.start(grid, model(np.random.rand(20_000)), 2)
    """
    app = App(tmp_path / "app", train=TRAIN, main=main)
    (app.path / "rate.txt").write_text("0.9")
    doomed = cluster.add("doomed")
    run = cluster.simulate(app, "--clients", 8, "--out", "run")
    wait_until(lambda: app.notes("summed"))
    cluster.kill(doomed)
    app.note("killed")
    assert "a reply that the server had yet to read" in finish(run, status=1)[1]
    resumed = app.simulate(8, out="run", resume=True)
    assert resumed.weights_sha256 == app.simulate(8).weights_sha256


def test_buffered_and_compressed_run_gives_the_local_weights(cluster, tmp_path):
    app = stateful_app(tmp_path)
    cluster.add("only", cores=2)
    device = 'name = "d", count = 12, compute = "1s", compute_spread = 1.0, dropout = "10%"'
    fleet = fleet_file(f"device = [{{ {device} }}]")
    flags = "--fleet", fleet, "--buffer", 3, "--compress", "top20%"
    result, _ = finish(cluster.simulate(app, *flags))
    local = app.simulate(fleet=fleet, buffer=3, compress="top20%")
    assert result["weights_sha256"] == local.weights_sha256


def test_clients_go_where_their_memory_and_their_vram_fit(cluster, tmp_path):
    app = App(
        tmp_path / "app",
        top="import cuda",
        train="""
        with cuda.tensor(6000 if client == 0 else 500):
            data = fill(900 if client == 1 else 1)
            compute(0.2)
            note(f"round{round}", [client, os.environ["MACHINE"]])
        """,
    )
    gpus_of = {
        name: gpu_environment(tmp_path / name, [gpu(name, megabytes)])
        for name, megabytes in {"large-gpu": 8000, "large-ram": 2000}.items()
    }
    cluster.add("large-gpu", megabytes=800, gpus=1, **gpus_of["large-gpu"])
    cluster.add("large-ram", gpus=1, **gpus_of["large-ram"])
    cluster.add("no-gpu", **gpu_environment(tmp_path / "none", []))
    finish(cluster.simulate(app, "--clients", 6, "--out", "run", variables=gpus_of["large-ram"]))
    for places in (dict(app.notes("round1")), dict(app.notes("round2"))):
        assert (places[0], places[1], len(places)) == ("large-gpu", "large-ram", 6)
        assert "no-gpu" not in places.values()
    assert {(f["round"], f["retried"]) for f in events("run", "failure")} <= {(1, True)}


def test_app_that_names_a_gpu_by_number_stays_on_the_machine_with_gpus(cluster, tmp_path):
    train = "with cuda.tensor(9, device=1): compute(0.05)"
    app = App(tmp_path / "app", top="import cuda", train=train)
    two_gpus = gpu_environment(tmp_path / "two", [gpu("a", 4000), gpu("b", 4000)])
    cluster.add("two-gpus", gpus=2, **two_gpus)
    cluster.add("no-gpu", **gpu_environment(tmp_path / "none", []))
    run = cluster.simulate(app, "--clients", 6, "--out", "run", variables=two_gpus)
    assert "names GPUs by number" in finish(run)[1]
    assert events("run", "failure") == []


@pytest.mark.parametrize("first", ["refusal", "loss"])
def test_run_waits_for_a_new_machine_although_another_is_unfit(cluster, tmp_path, first):
    top = """
    if os.environ.get("MACHINE") == "bare":
        wait_until(lambda: notes("fail"))
        import not_installed_there
    """
    train = """
    if os.environ["MACHINE"] == "doomed":
        note("doomed")
        hang()
    """
    app = App(tmp_path / "app", top=top, train=train)
    doomed = cluster.add("doomed")
    run = cluster.simulate(app, "--clients", 2)
    wait_until(lambda: app.notes("doomed"))
    cluster.add("bare")

    def refuse():
        app.note("fail")
        read_until(run, "not_installed_there")

    def lose():
        cluster.kill(doomed)
        read_until(run, "was lost")

    for happen in [refuse, lose] if first == "refusal" else [lose, refuse]:
        happen()
    read_until(run, "waiting for one")
    cluster.add("new")
    assert [finished["failed"] for finished in finish(run)[0]["rounds"]] == [0, 0]


def test_machine_that_cannot_import_the_app_is_named_with_the_cause(cluster, tmp_path):
    app = App(tmp_path / "app", top='if "MACHINE" in os.environ: import not_installed_there')
    cluster.add("bare")
    _, errors = finish(cluster.simulate(app, "--clients", 2), status=2)
    assert "No module named 'not_installed_there'" in errors
    assert f"on {os.uname().nodename}/" in errors


def test_interrupted_run_ends_its_clients_and_resumes_to_the_local_weights(cluster, tmp_path):
    train = """
    if round == 2 and "MACHINE" in os.environ and first_time("hung"):
        note("pid", os.getpid())
        hang()
    """
    app = stateful_app(tmp_path, train)
    cluster.add("only")
    run = cluster.simulate(app, "--clients", 4, "--out", "run", preexec_fn=restore_default_signals)
    wait_until(lambda: app.notes("pid"))
    run.send_signal(signal.SIGINT)
    finish(run, status=130)
    wait_until(lambda: not is_running(app.notes("pid")[0]))
    result, _ = finish(cluster.simulate(app, "--clients", 4, "--out", "run", "--resume"))
    assert result["weights_sha256"] == app.simulate(4).weights_sha256


def test_client_too_big_for_every_machine_ends_the_run_which_resumes_with_more(cluster, tmp_path):
    app = stateful_app(
        tmp_path, "    if round == 2: data = fill(700); wait_until(lambda: notes('more'))"
    )
    cluster.add("only")
    flags = ["--clients", 4, "--out", "run"]
    _, errors = finish(cluster.simulate(app, *flags, "--memory", "700MB"), status=1)
    assert "Raise --memory" in errors
    assert [event["round"] for event in events("run", "round")] == [1]
    app.note("more")
    result, _ = finish(cluster.simulate(app, *flags, "--resume"))
    assert result["weights_sha256"] == app.simulate(4).weights_sha256


def test_call_that_keeps_losing_its_machine_ends_the_run(cluster, tmp_path):
    train = "os.kill(psutil.Process().parent().ppid(), signal.SIGKILL); hang()"  # its Ray agent
    app = App(tmp_path / "app", train=train)
    cluster.add("first")
    cluster.add("second")
    _, errors = finish(cluster.simulate(app, "--clients", 1), status=1)
    assert "client 0 lost its machine 5 times" in errors
    assert "the run stops here" in errors


def test_data_that_only_the_servers_machine_has_ends_the_run(cluster, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "1.txt").write_text("1")
    app = App(tmp_path / "app", train=f"if client: Path(f'{data}/{{client}}.txt').read_text()")
    cluster.add("bare", without=data)
    _, errors = finish(cluster.simulate(app, "--clients", 2), status=1)
    assert "1.txt'; the server's machine has it, so put it on" in errors
    (data / "1.txt").unlink()  # then it is the client's own failure, as in a local run
    result, _ = finish(cluster.simulate(app, "--clients", 2))
    assert [finished["failed"] for finished in result["rounds"]] == [1, 1]


def test_apps_choice_of_gpus_holds_and_the_server_gets_its_share(cluster, tmp_path):
    app = App(
        tmp_path / "app",
        top="os.environ['CUDA_VISIBLE_DEVICES'] = '1'; import cuda",
        train="with cuda.tensor(3000) as name: note('on', name)",
        main="""
        import cuda

        def evaluate(round, arrays):
            if round:
                with cuda.tensor(3000) as name:
                    note("on", name)
                cuda.empty_cache()

        FedAvg(1.0, 0.0).start(grid, model(), 2, evaluate_fn=evaluate)
        """,
    )
    two_gpus = gpu_environment(tmp_path / "two", [gpu("a", 8000), gpu("b", 4000)])
    cluster.add("two-gpus", gpus=2, **two_gpus)
    finish(cluster.simulate(app, "--clients", 2, variables=two_gpus))
    assert app.notes("on") == ["b"] * 6


def test_run_below_uv_run_keeps_the_environment_that_it_has(cluster, tmp_path):
    """Ray looks for an ancestor called `uv run`, and would then start its workers through that."""
    app = App(tmp_path / "app")
    Path("uv").symlink_to("/bin/sh")
    Path("run").write_text(f'echo 1 >> "{app.path}/notes/launches"; "$@"; exit $?')
    cluster.add("only")
    line = command("simulate", app.path, "--clients", 2, "--ray-address", cluster.address, "--json")
    finish(cluster.start([tmp_path / "uv", "run", *line]))
    assert app.notes("launches") == [1]


def test_private_cluster_keeps_to_loopback_and_leaves_nothing(make_app, tmp_path):
    if not loopback_only():
        pytest.skip("needs a network namespace")
    app = make_app(
        main="""
        FedAvg(1.0, 0.0).start(grid, model(), 2)
        if "RAY_AUTH_TOKEN" in os.environ:
            processes = psutil.Process().children(recursive=True)
            note("processes", [process.pid for process in processes])
            note("hosts", [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"])
            counters = Path("/proc/net/snmp").read_text().splitlines()
            note("unrouted", dict(zip(*map(str.split, counters[:2])))["OutNoRoutes"])
            note("folder", sys.modules["ray"]._private.worker._global_node.get_temp_dir_path())
        """,
        train='note("home", str(Path.home()))',
    )
    line = command("simulate", app.path, "--clients", 4, "--backend", "ray", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    result, _ = finish(subprocess.Popen([*loopback_only(), *line], **pipes))
    assert result["weights_sha256"] == app.simulate(4).weights_sha256
    assert {host.removeprefix("::ffff:") for host in app.notes("hosts")[0]} == {"127.0.0.1"}
    assert app.notes("unrouted") == ["0"]  # nothing even tried to leave
    assert set(app.notes("home")) == {str(Path.home())}
    assert not Path(app.notes("folder")[0]).exists()
    wait_until(lambda: not any(map(is_running, app.notes("processes")[0])))


def test_sweeps_runs_divide_a_clusters_machines(cluster, tmp_path):
    app = App(tmp_path / "app", train='weights += random.random(); meet("calls", 2)')
    cluster.add("one", cores=2)
    flags = ["--clients=1", "--seeds=2", "--parallel=2", "--json"]
    result, _ = finish(
        cluster.start(command("sweep", app.path, "--ray-address", cluster.address, *flags))
    )
    expected = [app.simulate(1, seed=seed).weights_sha256 for seed in (0, 1)]
    assert [run["weights_sha256"] for run in result["runs"]] == expected


def test_sweep_keeps_one_private_cluster_for_all_its_runs(make_app):
    if not loopback_only():
        pytest.skip("needs a network namespace")
    app = make_app(
        main="""
        FedAvg(1.0, 0.0).start(grid, model(), 1)
        note("sessions", sys.modules["ray"]._private.worker._global_node.get_session_dir_path())
        counters = Path("/proc/net/snmp").read_text().splitlines()
        note("unrouted", dict(zip(*map(str.split, counters[:2])))["OutNoRoutes"])
        """,
        train='note("home", str(Path.home()))',
    )
    line = command("sweep", app.path, "--clients=2", "--seeds=2", "--backend=ray", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    finish(subprocess.Popen([*loopback_only(), *line], **pipes))
    first, second = app.notes("sessions")
    assert first == second
    assert not Path(first).exists()
    assert app.notes("unrouted") == ["0", "0"]
    assert set(app.notes("home")) == {str(Path.home())}


def test_script_gives_the_local_weights_on_a_machine_that_lacks_it(cluster, tmp_path):
    (apps := tmp_path / "apps").mkdir()
    script = write_script(
        app := App(apps / "app"),
        """
        table = np.random.rand(5000)
        os.chdir(Path(__file__).parent)
        Path("rate.txt").write_text("0.5")

        def client_fn(cid):
            rate = float(Path("rate.txt").read_text())
            return Site(lambda: rate * table[int(cid)] + model()["w"].numpy()[0] + random.random())

        for _ in range(2):
            strategy = Strategy()
            strategy.on_fit_config_fn = lambda _: table.sort() or {}
            simulate(client_fn, strategy)
        """,
    )
    cluster.add("far", cores=2, without=apps)
    flags = "--ray-address", cluster.address, "--json"
    result, _ = finish(cluster.start(command("run", *flags, script)))
    digests = [simulation["weights_sha256"] for simulation in result["simulations"]]
    assert digests == [simulation.weights_sha256 for simulation in run_script(app)]
