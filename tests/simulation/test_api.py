"""`umbel.simulate`: its checks, its run folder, and what it leaves of the caller."""

import hashlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import umbel
from tests.apps import fleet_file, read_lines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": 0}, "--clients is 0"),
        ({"clients": 2.5}, "--clients is 2.5"),
        ({"clients": True}, "--clients is True"),
        ({"seed": -1}, "--seed is -1"),
        ({"workers": 0}, "--workers is 0"),
        ({"threads": 0}, "--threads is 0"),
        ({"memory": "lots"}, '--memory is "lots"'),
        ({"client_cpus": float("nan")}, "--client-cpus is nan"),
        ({"client_cpus": 9999}, "--client-cpus is 9999, but this run has"),
        ({"memory": "1GB", "client_memory": "2GB"}, "but the whole budget is 1 GB"),
        ({"profiles": "nowhere"}, "nowhere is not a run folder"),
        ({"run_config": "ronds=1"}, 'did you mean "rounds"'),
    ],
)
def test_bad_setting_is_refused_before_anything_is_written(make_app, tmp_path, options, message):
    with pytest.raises(umbel.InputError, match=message):
        make_app().simulate(**{"clients": 2, **options})
    assert not (tmp_path / "umbel-runs").exists()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"client": "import no_such_library"}, "No module named 'no_such_library'. Install"),
        ({"client": "other = ClientApp()"}, 'the module client has no "app"'),
        ({"server": "app = ClientApp()"}, "is a ClientApp and not a ServerApp"),
    ],
)
def test_app_that_cannot_be_loaded_is_refused_and_leaves_no_run(make_app, tmp_path, parts, message):
    with pytest.raises(umbel.InputError, match=message):
        make_app(**parts).simulate(2)
    assert not (tmp_path / "umbel-runs").exists()


def test_error_in_an_import_shows_the_line(make_app):
    with pytest.raises(umbel.RunError, match=r"(?s)importing client failed.*def \(\).*SyntaxError"):
        make_app(client="def ():").simulate(2)


def test_run_folder_holds_the_whole_run(make_app, tmp_path):
    app = make_app(train="print('hello from', client)")
    result = app.simulate(np.int64(2), seed=5, out="my runs/première")
    folder = tmp_path / "my runs/première"
    assert result.folder == folder
    manifest = json.loads((folder / "run.json").read_text())
    assert (manifest["format"], manifest["settings"]["seed"]) == (1, 5)
    assert manifest["app"]["run_config"]["rounds"] == 2
    events = read_lines(folder / "events.jsonl")
    assert [event["event"] for event in events] == ["round", "round", "end"]
    digest = hashlib.sha256((folder / "weights.safetensors").read_bytes()).hexdigest()
    assert digest == result.weights_sha256 == events[-1]["weights_sha256"]
    assert (folder / "app.log").read_text().count("hello from 1\n") == 2
    assert app.observer.output.count("hello from 1\n") == 2


def test_second_run_does_not_overwrite_the_first(make_app):
    app = make_app()
    first = app.simulate(2, out="run")
    with pytest.raises(umbel.InputError, match="overwrites nothing"):
        app.simulate(3, out="run")
    assert first.weights()["w"].tolist() == [1, 1, 1]


def test_error_in_the_observer_stops_the_run(make_app):
    class Impatient(umbel.Observer):
        def round_ended(self, finished):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        umbel.simulate(make_app(train="if round == 2: hang()").path, 2, observer=Impatient())


def test_script_needs_no_main_guard_and_gets_no_app_imported_into_it(make_app, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, umbel\n"
        f"result = umbel.simulate({str(make_app().path)!r}, clients=3)\n"
        "print(len(result.rounds), {'flwr', 'client', 'server'} & set(sys.modules))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "2 set()\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "dask"}, "choose local or ray"),
        ({"backend": "local", "ray_address": "auto"}, "no use with --backend local"),
        ({"ray_address": "ray://head:10001"}, "HOST:PORT"),
        ({"ray_address": "head:99999"}, "HOST:PORT"),
        ({"vram": "1GB", "client_vram": "2GB"}, "more than --vram"),
    ],
)
def test_bad_settings_are_refused(make_app, options, words):
    with pytest.raises(umbel.InputError, match=words):
        make_app().simulate(2, **options)


def test_address_where_nothing_answers_is_refused_at_once(make_app):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(umbel.InputError, match="where nothing answers"):
            make_app().simulate(2, ray_address=f"127.0.0.1:{unused.getsockname()[1]}")


def test_paths_need_not_be_objects_that_can_be_pickled(make_app):
    app, fleet = make_app(), fleet_file('device = [{ name = "pi", count = 2, compute = 1 }]')
    entries = {entry.name: entry for entry in os.scandir()}
    result = umbel.simulate(entries[app.path.name], fleet=entries[fleet])
    assert [finished.clients for finished in result.rounds] == [(0, 1)] * 2
