import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from umbel.errors import InputError
from umbel.runtime.fork_server import ForkServer
from umbel.runtime.processes import ProcessDiedError

PROGRAM = """
import os, signal
from umbel.errors import InputError
from umbel.runtime.fork_server import Preloaded

def child(greeting, fd):
    os.write(fd, greeting)
    signal.pause()

def preload(error):
    if error:
        raise InputError(error)
    return Preloaded(child, os.getpid())
"""


@pytest.fixture
def spawn(monkeypatch):
    Path("program.py").write_text(PROGRAM)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    servers = []

    def start(error=None):
        servers.append(ForkServer.spawn("program:preload", error, dies_with_owner=True))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def start_child(server, lifeline=None):
    """Returns its pid, and a pipe that ends when it does."""
    read_end, write_end = os.pipe()
    pid = server.start_child(b"hello", [write_end], lifeline)
    os.close(write_end)
    assert os.read(read_end, 100) == b"hello"
    return pid, os.fdopen(read_end, "rb")


def test_a_child_is_reaped_with_its_exit_code(spawn):
    server = spawn()
    pid, pipe = start_child(server)
    assert (psutil.Process(pid).ppid(), os.getpgid(pid)) == (server.wait_until_ready(), pid)
    os.kill(pid, signal.SIGTERM)
    assert (server.reap(pid), server.reap(pid)) == (-signal.SIGTERM, None)
    pipe.close()


def test_only_a_child_with_a_lifeline_of_its_own_outlives_the_fork_server(spawn):
    server, (lifeline, write_end) = spawn(), os.pipe()
    (_, tied_pipe), (own_pid, own_pipe) = start_child(server), start_child(server, lifeline)
    os.close(lifeline)
    os.kill(server.wait_until_ready(), signal.SIGKILL)
    with tied_pipe, own_pipe:
        assert tied_pipe.read() == b""
        assert psutil.Process(own_pid).status() != psutil.STATUS_ZOMBIE
        with pytest.raises(ProcessDiedError, match="was killed by SIGKILL"):
            server.start_child(b"", [])
        os.close(write_end)
        assert own_pipe.read() == b""


def test_an_error_of_the_imports_reaches_the_owner(spawn):
    with pytest.raises(InputError, match="no such app"):
        spawn("no such app").start_child(b"", [])
