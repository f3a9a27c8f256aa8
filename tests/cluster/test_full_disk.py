import asyncio
import resource
import subprocess
import sys
from types import SimpleNamespace

from tests.cluster.lab import stateful_app
from umbel.cluster import full_disk
from umbel.cluster.state.monitor import NodeMonitor
from umbel.runs.disk import DiskFullError

# The rename of a file that is to be kept fails once, as the last write before it would.
FAIL_ONCE = """
import contextlib, errno, os, pathlib

def fail_once(folder):
    replace = pathlib.Path.replace

    def fail(path, target):
        if folder not in str(target):
            return replace(path, target)
        pathlib.Path.replace = replace
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pathlib.Path.replace = fail
"""


def test_full_disks_cost_no_round_and_no_state_even_with_one_voter(make_app, make_pair):
    """The client fails between its new state and its reply, and the aggregator at three commits."""
    train = "(client, round) == (1, 2) and first_time('client') and fail_once('answered.json')"
    aggregate = "len(notes('full')) < 3 and (note('full', 0), fail_once('/checkpoints/'))"
    app = stateful_app(make_app, needs=2, train=train, aggregate=aggregate)
    for name in ("client.py", "server.py"):
        code = (app.path / name).read_text() + FAIL_ONCE
        # A ServerApp that swallows the error must not end the run with it.
        code = code.replace(
            "strategy.start(", "with contextlib.suppress(Exception): strategy.start("
        )
        (app.path / name).write_text(code)
    patch = "from umbel.cluster import full_disk; full_disk._FIRST_PAUSE_SECONDS = 0\n"
    lab = make_pair(app, patch=patch)
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    said = "No space left on device; this node stays out of the run until the disk has room"
    assert [lab.output_of(name).count(said) for name in "ab"] == [3, 1]
    assert lab.all_events("failure") == []


def test_node_tries_again_only_once_there_is_room(monkeypatch, tmp_path):
    free_bytes, tries, warnings = [0, 0, 900_000, 5_000_000], [], []

    async def take_part():
        tries.append(len(free_bytes))
        if len(tries) == 1:
            raise DiskFullError("cannot write x")
        return "done"

    monkeypatch.setattr(full_disk, "TICK_SECONDS", 0)
    monkeypatch.setattr(full_disk, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes.pop(0)))
    observer = SimpleNamespace(noticed=warnings.append)
    job = full_disk.outlasting_full_disk(take_part, tmp_path, observer, NodeMonitor())
    assert (asyncio.run(job), tries, len(warnings)) == ("done", [4, 0], 1)


def test_line_that_does_not_fit_is_taken_back(tmp_path):
    (path := tmp_path / "events.jsonl").write_bytes(b"first\n")
    code = "import sys; from umbel.runs.disk import Path, append; append(Path(sys.argv[1]), b'x'*9)"
    done = subprocess.run(
        [sys.executable, "-Bc", code, path],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
    )
    assert (b"cannot write" in done.stderr, path.read_bytes()) == (True, b"first\n")
