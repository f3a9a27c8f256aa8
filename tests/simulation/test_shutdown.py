"""However a run ends, it leaves no process and no temporary file."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.apps import command, is_running, read_lines, restore_default_signals, wait_until

STUCK = """
    if round == 2:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "999"])
        note("stuck")
        hang()
"""


def start_until_stuck(app, stuck=2):
    """The command, in a process group of its own as in a shell, and all that it has started."""
    process = subprocess.Popen(
        command("simulate", app.path, "--clients", 2, "--out", "run"),
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=restore_default_signals,
    )
    wait_until(lambda: len(app.notes("stuck")) == stuck)
    return process, [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def test_ctrl_c_exits_130_and_keeps_the_finished_rounds(make_app, tmp_path):
    process, processes = start_until_stuck(make_app(train=STUCK))
    assert len(processes) == 6  # the server, the fork server, two workers and their helpers
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert "Interrupted." in errors
    assert "Traceback" not in errors
    wait_until(lambda: not any(map(is_running, processes)))
    first, last = read_lines(tmp_path / "run/events.jsonl")
    assert (first["round"], last["status"]) == (1, "interrupted")


def test_ctrl_c_lets_the_server_clean_up(make_app):
    app = make_app(main="try:\n    note('stuck'); hang()\nfinally:\n    note('cleaned')")
    process, _ = start_until_stuck(app, stuck=1)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    assert app.notes("cleaned") == [True]


def test_ctrl_c_ends_a_server_that_ignores_it(make_app):
    app = make_app(main="signal.signal(signal.SIGINT, signal.SIG_IGN); note('stuck'); hang()")
    process, processes = start_until_stuck(app, stuck=1)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_killed_parent_leaves_nothing_behind(make_app, fatal):
    process, processes = start_until_stuck(make_app(train=STUCK))
    process.send_signal(fatal)
    process.communicate()
    wait_until(lambda: not any(map(is_running, processes)))


def test_helper_in_a_session_of_its_own_is_stopped_with_the_run(make_app):
    app = make_app(
        train="note('helpers', subprocess.Popen(['sleep', '999'], start_new_session=True).pid)"
    )
    app.simulate(1)
    wait_until(lambda: not any(map(is_running, app.notes("helpers"))))


def test_calls_that_nobody_waits_for_end_with_the_run(make_app):
    app = make_app(
        train="note('pid', os.getpid()); hang()",
        main="grid.push_messages(ask(grid)); wait_until(lambda: notes('pid'))",
    )
    app.simulate(1)
    assert not is_running(app.notes("pid")[0])


IN_A_FOLDER = """
    with __import__("tempfile").TemporaryDirectory():
        note("stuck")
        hang()
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_running_clients_get_to_remove_their_temporary_files(make_app, ending):
    process, processes = start_until_stuck(make_app(train=IN_A_FOLDER))
    assert len(list(Path(os.environ["TMPDIR"]).iterdir())) == 2
    process.send_signal(ending)
    process.communicate()
    wait_until(lambda: not any(map(is_running, processes)))
    assert list(Path(os.environ["TMPDIR"]).iterdir()) == []


@pytest.mark.parametrize("when", ["top", "train"])
def test_worker_flushes_its_files_and_runs_its_exit_handlers(make_app, when):
    parts = {"top": "import atexit, tempfile; own = {}\n", "train": ""}
    parts[when] += (
        "own or own.update(file=(NOTES / 'rows').open('a'), folder=tempfile.TemporaryDirectory(), "
        "handler=atexit.register(lambda: note('exits', os.getpid())))\n"
    )
    parts["train"] += "own['file'].write(f'{os.getpid()}\\n')"
    app = make_app(**parts)
    app.simulate(4)
    assert len(app.notes("rows")) == 8
    assert set(app.notes("rows")) <= set(app.notes("exits"))


def test_worker_that_leaves_removes_nothing_that_the_import_made(make_app):
    app = make_app(
        top="import tempfile; shared = tempfile.TemporaryDirectory()",
        train="""
        own = tempfile.TemporaryDirectory()
        if round == 1:
            hang()
        note("there", os.path.exists(shared.name))
        """,
    )
    app.simulate(1, run_config={"timeout": 1})
    assert app.notes("there") == [True]


@pytest.mark.parametrize("then", ["pass", "hang()", "os._exit(1)"])
def test_joblib_leaves_nothing_in_shared_memory(make_app, then):
    before = set(os.listdir("/dev/shm"))  # noqa: PTH208
    app = make_app(
        top="from joblib import Parallel, delayed",
        train=f"""
        Parallel(2)(delayed(abs)(n) for n in range(4))
        if round == 2 and first_time("end"):
            note("made", os.listdir("/dev/shm"))
            {then}
        """,
        main="""
        grid.send_and_receive(ask(grid))
        messages = ask(grid, ttl=2)
        messages[0].content["config"]["server-round"] = 2
        grid.send_and_receive(messages)
        """,
    )
    app.simulate(1)
    made = set(app.notes("made")[0]) - before
    assert made
    assert not made & set(os.listdir("/dev/shm"))  # noqa: PTH208
