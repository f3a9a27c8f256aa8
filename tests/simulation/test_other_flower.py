"""A simulation on a Flower that is untested, or not the one with which it began."""

import json
import os
from pathlib import Path

import pytest

import umbel
from tests.apps import run_umbel
from tests.other_flower import other_flower
from tests.servers import app_with
from tests.simulation.resumes import crash, outcome, unbroken
from umbel.flower.patches.versions import format_minor, installed, version_on_disk


def simulate_on(path, app, *flags):
    arguments = "simulate", app.path, "--clients", 2, "--out", "run", "--json", *flags
    return run_umbel(*arguments, env=os.environ | {"PYTHONPATH": path})


def began_with(version):
    manifest = json.loads((file := Path("run/run.json")).read_text())
    manifest["versions"]["flwr"] = version
    file.write_text(json.dumps(manifest))


@pytest.mark.fresh_processes
def test_newer_flower_that_lacks_nothing_runs_without_a_word(make_app):
    done = simulate_on(other_flower("1.99.0"), make_app())
    assert (done.returncode, "Flower" in done.stderr) == (0, False)
    assert json.loads(Path("run/run.json").read_text())["versions"]["flwr"] == "1.99.0"


@pytest.mark.fresh_processes
def test_newer_flower_is_refused_with_all_that_it_lacks_before_the_app_is_imported(make_app):
    changes = {"server/server.py": "del fit_clients", "app/__init__.py": "del DEFAULT_TTL"}
    done = simulate_on(other_flower("1.99.0", changes), app := make_app(top='note("imported")'))
    assert done.returncode == 2
    assert done.stderr.splitlines()[1:-1] == [
        "  flwr.app.DEFAULT_TTL is missing",
        "  flwr.server.server.fit_clients is missing",
    ]
    assert done.stderr.startswith("error: Flower 1.99.0 is newer than those that Umbel is tested")
    assert (app.notes("imported"), list(Path("run").iterdir())) == ([], [])


@pytest.mark.fresh_processes
def test_newer_flower_with_a_new_option_runs_with_a_warning(make_app):
    change = {"server/server.py": "Server.fit = lambda self, num_rounds, timeout, pause=0: None"}
    done = simulate_on(other_flower("1.99.0", change), make_app())
    assert (done.returncode, done.stderr.count("Server.fit has gained (pause=0)")) == (0, 1)


@pytest.mark.fresh_processes
def test_newer_flower_is_checked_under_debug_too(make_app):
    path = other_flower("1.99.0", {"server/server.py": "del fit_clients"})
    done = simulate_on(path, make_app(), "--debug")
    assert (done.returncode, "server.fit_clients is missing" in done.stderr) == (2, True)


@pytest.mark.fresh_processes
def test_sweep_on_a_newer_flower_says_once_what_it_lacks(make_app):
    path = other_flower("1.99.0", {"server/server.py": "del fit_clients"})
    flags = "--clients", 2, "--seeds", 3, "--out", "sweep"
    done = run_umbel("sweep", make_app().path, *flags, env=os.environ | {"PYTHONPATH": path})
    assert (done.returncode, done.stderr.count("server.fit_clients is missing")) == (2, 1)


@pytest.mark.fresh_processes
def test_what_only_scripts_need_stops_only_scripts(make_app):
    path = other_flower("1.99.0", {"server/server.py": "init_defaults = lambda server: None"})
    Path("script.py").write_text("print('began')")
    done = run_umbel("run", "script.py", env=os.environ | {"PYTHONPATH": path})
    assert (done.returncode, "began" in done.stdout + done.stderr) == (2, False)
    assert "flwr.server.server.init_defaults takes (server), where Umbel expects" in done.stderr
    assert simulate_on(path, make_app()).returncode == 0


@pytest.mark.fresh_processes
def test_flower_that_is_too_old_is_refused(make_app):
    done = simulate_on(other_flower("1.21.0"), make_app())
    assert done.returncode == 2
    assert done.stderr.startswith("error: Flower 1.21.0 is too old for Umbel; run: pip install")


@pytest.mark.fresh_processes
def test_ray_of_an_old_flower_is_refused_before_it_starts(make_app, monkeypatch):
    Path("site/ray-2.31.0.dist-info").mkdir(parents=True)
    Path("site/ray-2.31.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.31.0\n")
    monkeypatch.syspath_prepend(Path("site").absolute())
    with pytest.raises(umbel.InputError, match=r"needs Ray 2\.55, and this is Ray 2\.31\.0"):
        make_app().simulate(2, backend="ray")


def test_run_goes_on_under_another_minor_version_only_if_the_user_insists(make_app):
    app = app_with(make_app, "start", trip="round == 2 and crash_once('crash')")
    expected = unbroken(app, 4)
    crash(app, 4)
    began_with("1.7.0")
    change = f"the run began with Flower 1.7.0, and this is Flower {version_on_disk()}"
    before = Path("run/events.jsonl").read_bytes()
    with pytest.raises(umbel.InputError, match=f'{change}.*"flwr==1.7.0".*--force'):
        app.simulate(4, out="run", resume=True)
    assert Path("run/events.jsonl").read_bytes() == before
    assert outcome(app, app.simulate(4, out="run", resume=True, force=True)) == expected
    assert f"{change}; going on because of --force" in app.observer.notices
    assert app.simulate(4, out="run", resume=True).weights_sha256 == expected[0]
    assert "complete already" in app.observer.notices


def test_run_goes_on_under_a_patch_release(make_app):
    app = app_with(make_app, "start", trip="round == 2 and crash_once('crash')")
    crash(app, 4)
    began_with(f"{format_minor(installed())}.77")
    app.simulate(4, out="run", resume=True)
    assert app.observer.notices == "resuming after round 1\n"
