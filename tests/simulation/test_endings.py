"""However a run ends, it leaves no process and no temporary file."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.apps import command, is_running, read_lines, wait_until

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
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: len(app.notes("stuck")) == stuck)
    return process, [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def test_ctrl_c_exits_130_and_keeps_the_finished_rounds(make_app, tmp_path):
    process, family = start_until_stuck(make_app(train=STUCK))
    assert len(family) == 6  # the server, the nursery, two workers and their helpers
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert "Interrupted." in errors
    assert "Traceback" not in errors
    wait_until(lambda: not any(map(is_running, family)))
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
    process, family = start_until_stuck(app, stuck=1)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_killed_parent_leaves_nothing_behind(make_app, fatal):
    process, family = start_until_stuck(make_app(train=STUCK))
    process.send_signal(fatal)
    process.communicate()
    wait_until(lambda: not any(map(is_running, family)))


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
