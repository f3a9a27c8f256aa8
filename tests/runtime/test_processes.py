"""Ending a family of processes."""

import subprocess
import sys

import psutil

from umbel.runtime.processes import is_running, kill_each

# As a resource tracker on a busy machine, it needs a while once the last of its users has died.
SLOW_TRACKER = """
# from joblib.externals.loky.backend.resource_tracker import main
import os, sys, time
print(flush=True)
sys.stdin.read()
while time.process_time() < 0.5:
    pass
os.remove(sys.argv[1])
"""


def test_slow_resource_tracker_clears_up_before_it_is_killed(tmp_path):
    (leftover := tmp_path / "semaphore").touch()
    pipe = subprocess.PIPE
    with (
        psutil.Popen(["sleep", "999"], stdout=pipe) as user,
        psutil.Popen(
            [sys.executable, "-c", SLOW_TRACKER, leftover], stdin=user.stdout, stdout=pipe
        ) as tracker,
    ):
        tracker.stdout.readline()
        kill_each([tracker, user])
        assert not leftover.exists()
        assert not is_running(tracker)
