"""The tests' own shortcut, which would only make them slow if Umbel's children slipped past it."""

import os
import sys

import pytest

from tests.apps import run_umbel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")

SERVER = """
    note("forked", "tests.warm_start" in sys.modules)
    note("process", [os.getppid(), os.getsid(0) == os.getpid(), os.environ.get("FOR_THE_APP")])
"""


def test_engine_is_forked_and_is_the_callers_child_with_its_environment(make_app, monkeypatch):
    monkeypatch.setenv("FOR_THE_APP", "set")
    app = make_app(main=SERVER)
    app.simulate(1)
    assert app.notes("forked") == [True]
    assert app.notes("process") == [[os.getpid(), True, "set"]]


def test_engine_of_a_command_is_forked_too(make_app):
    app = make_app(main=SERVER)
    run_umbel("simulate", app.path, "--clients", 1, check=True)
    assert app.notes("forked") == [True]


@pytest.mark.fresh_processes
def test_marked_test_gets_a_fresh_interpreter(make_app):
    app = make_app(main=SERVER)
    app.simulate(1)
    assert app.notes("forked") == [False]
