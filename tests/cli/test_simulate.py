import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.apps import command, run_umbel


def test_json_is_alone_on_standard_output(make_app):
    app = make_app(
        train="print('from Python'); os.write(1, b'from C\\n'); metrics['loss'] = float('nan')"
    )
    finished = run_umbel("simulate", app.path, "--clients", 3, "--run-config", "rounds=1", "--json")
    result = json.loads(finished.stdout, parse_constant=pytest.fail)
    expected = {"round": 1, "clients": [0, 1, 2], "failed": 0, "simulated_seconds": None}
    assert expected.items() <= result["rounds"][0].items()
    assert len(result["weights_sha256"]) == 64
    assert result["wall_seconds"] > 0
    assert finished.stderr.count("from Python\n") == finished.stderr.count("from C\n") == 3


def test_rounds_go_to_standard_error_and_the_summary_to_standard_output(make_app):
    finished = run_umbel("simulate", make_app().path, "--clients", 3, "--out", "run")
    start, heading, *rounds = (
        line for line in finished.stderr.splitlines() if "WARNING" not in line
    )
    assert start.startswith("Simulating trial with 3 clients")
    assert heading.split() == ["round", "clients", "time", "train", "client"]
    assert [line.split()[:2] for line in rounds] == [["1", "3"], ["2", "3"]]
    assert {len(line) for line in rounds} == {len(heading)}
    assert "Finished 2 rounds" in finished.stdout
    assert finished.stdout.splitlines()[-1].split() == ["Run", "folder", "run"]


def test_terminal_gets_a_live_bar(make_app):
    app = make_app(train="wait_until(lambda: notes('seen'))")
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm"}
    with subprocess.Popen(
        command("simulate", app.path, "--clients", 3), stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how a terminal says that the other side has closed
            while True:
                screen += os.read(ours, 4096)
                if b"0/3 replies" in screen:
                    (app.path / "notes/seen").write_text("true\n")
    os.close(ours)
    assert process.returncode == 0
    assert b"round 1/2" in screen
    assert b"\x1b[?25h" in screen  # the cursor is shown again


def test_run_in_which_every_client_failed_exits_1_with_the_traceback_once(make_app):
    app = make_app(train="raise ValueError(f'bad shard {client}')")
    finished = run_umbel("simulate", app.path, "--clients", 9, "--json")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert finished.stderr.count("Traceback") == 1
    assert "raise ValueError(f'bad shard {client}')" in finished.stderr
    assert "error: every client failed" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--clients", "3", "--memory", "much"], '--memory is "much"'),
        (["--clients", "3", "--run-config", "rounds=many"], "cannot read rounds=many"),
        (["--clients", "many"], "'--clients'"),
        ([], "give --clients, or a --fleet"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(make_app, arguments, message):
    finished = run_umbel("simulate", make_app().path, *arguments)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr
    assert "Traceback" not in finished.stderr


def test_apps_text_stays_text_in_the_terminal(make_app):
    app = make_app(
        train="""
        metrics["[/bold]\\x1b[2J"] = 1
        if client == 1:
            raise ValueError("[red]\\x1b[2J")
        if client == 2:
            return Message(Error(9, "[/]\\x07"), reply_to=message)
        """
    )
    finished = run_umbel("simulate", app.path, "--clients", 3)
    assert finished.returncode == 0
    for text in (r"train [/bold]\x1b[2J", r"ValueError: [red]\x1b[2J", r"error 9: [/]\x07"):
        assert text in finished.stderr
    assert "\x1b" not in finished.stderr + finished.stdout


def test_flowers_log_shows_only_when_asked(make_app):
    arguments = ("simulate", make_app().path, "--clients", 2)
    assert "configure_train" not in run_umbel(*arguments).stderr
    assert "configure_train" in run_umbel(*arguments, "--verbose").stderr


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "umbel", "simulate", "--help"]
    finished = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"flwr", "numpy", "torch", "psutil", "plotly", "jinja2", "pydantic"}
    assert "Example:" in finished.stdout
    assert "\\" not in finished.stdout
