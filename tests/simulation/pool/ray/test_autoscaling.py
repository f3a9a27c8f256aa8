"""What a run asks of the autoscaler, on real Ray clusters."""

import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tests.apps import App, wait_until
from tests.ray_cluster import RayCluster, finish

# Prints the number of CPUs that the autoscaler is asked for, whenever it is given a line.
REQUESTS = """
import json, sys, ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state

gcs = ray._raylet.GcsClient(sys.argv[1])
for _ in sys.stdin:
    if sys.argv[2] == "2":
        constraints = get_cluster_resource_state(gcs).cluster_resource_constraints
        count = sum(r.count for c in constraints for r in c.resource_requests)
    else:
        count = len(json.loads(gcs.internal_kv_get(b"autoscaler_resource_request", None) or "[]"))
    print(count, flush=True)
"""


@pytest.fixture
def scaling(monkeypatch, version):
    """A new cluster, which remembers no dead machine, and what reads its request."""
    monkeypatch.setenv("RAY_enable_autoscaler_v2", str(int(version == 2)))
    with closing(RayCluster()) as cluster:
        line = [sys.executable, "-c", REQUESTS, cluster.address, str(version)]
        with cluster.start(line, stdin=subprocess.PIPE) as reader:

            def read():
                print(file=reader.stdin, flush=True)
                return int(reader.stdout.readline())

            yield cluster, read


@pytest.mark.parametrize(("version", "ending"), [(1, "done"), (2, "killed")])
def test_autoscaler_is_asked_for_what_the_work_can_use_until_the_run_ends(
    scaling, tmp_path, ending
):
    cluster, requested_cpus = scaling
    app = App(tmp_path / "app", train="wait_until(lambda: notes('go'))")
    run = cluster.simulate(app, "--clients", 6, "--client-cpus", 1)
    wait_until(lambda: requested_cpus() == 1)  # the cluster has no machine at all
    cluster.add("first")
    wait_until(lambda: requested_cpus() == 6)
    wait_until(lambda: cluster.has_actor("_DriverWatcher"))
    if ending == "done":
        app.note("go")
        finish(run)
        assert requested_cpus() == 0
    else:
        run.kill()
        finish(run, status=-signal.SIGKILL)
        wait_until(lambda: requested_cpus() == 0)
    wait_until(lambda: not cluster.has_actor("_DriverWatcher"))
