"""A real Ray cluster of several nodes, in a network namespace of its own where that is allowed."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.isolation import loopback_only, quiet_environment
from tests.apps import command, restore_default_signals, wait_until
from umbel.runtime.processes import kill_each

# As `ray.cluster_utils` starts a node. `ray start` joins no head while Ray is kept to loopback.
_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
options.update(object_store_memory=2 * 10**8, include_dashboard=False, node_ip_address="127.0.0.1")
node = Node(RayParams(**options), head="gcs_address" not in options, spawn_reaper=False)
print("ready at", node.address, flush=True)
signal.pause()
"""
_QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}


class RayCluster:
    """Its head gives no core, so each test adds the machines that it wants."""

    def __init__(self):
        self._home = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        self.environment = quiet_environment(Path(self._home.name))
        self.prefix, self.nodes = [], []
        self._namespace_holder = subprocess.Popen(
            [*loopback_only(), "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._namespace_holder.stdout.readline()
        if loopback_only():
            user = ["--user", "--preserve-credentials"] * ("-rn" in loopback_only())
            self.prefix = ["nsenter", f"--target={self._namespace_holder.pid}", "--net", *user]
        self._head = self._start([], {}, num_cpus=0, num_gpus=0, _system_config=_QUICK)

    def add(self, name, cores=1, megabytes=4000, gpus=0, without=None, **variables):
        """Start a machine. It cannot see the folder `without`."""
        wrapper = []
        if without:
            if not self.prefix:
                pytest.skip("needs a mount namespace")
            hide = 'mount -t tmpfs none "$0" && exec "$@"'
            wrapper = ["unshare", "--mount", "sh", "-c", hide, str(without)]
        sizes = {"num_cpus": cores, "num_gpus": gpus, "memory": megabytes * 10**6}
        variables["MACHINE"] = name
        self.nodes.append(self._start(wrapper, variables, gcs_address=self.address, **sizes))
        return self.nodes[-1]

    def simulate(self, app, *flags, **variables):
        """Start `umbel simulate` on the cluster."""
        line = command("simulate", app.path, "--ray-address", self.address, "--json", *flags)
        return self.start(line, variables)

    def start(self, line, variables=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        environment = self.environment | dict(variables)
        return subprocess.Popen(
            [*self.prefix, *line], env=environment, preexec_fn=restore_default_signals, **pipes
        )

    def has_actor(self, name):
        """Whether one of that class runs on any node. Ray names its process after it."""
        processes = [p for node in [self._head, *self.nodes] for p in node.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith(f"ray::{name}"):
                    return True
        return False

    def kill(self, node):
        """As a power cut would."""
        with suppress(psutil.NoSuchProcess):
            processes = [node, *node.children(recursive=True)]
            for process in processes:
                with suppress(psutil.Error):
                    process.suspend()
            kill_each(processes)
        node.wait()

    def remove_machines(self):
        while self.nodes:
            self.kill(self.nodes.pop())

    def close(self):
        self.remove_machines()
        self.kill(self._head)
        self._namespace_holder.kill()
        self._namespace_holder.communicate()
        self._home.cleanup()

    def _start(self, wrapper, variables, **options):
        with tempfile.NamedTemporaryFile(dir=self._home.name) as log:
            node = psutil.Popen(
                [*self.prefix, *wrapper, sys.executable, "-c", _NODE, json.dumps(options)],
                env=self.environment | variables,
                stdout=log,
                stderr=log,
                cwd=self._home.name,
            )
            output = Path(log.name).read_text
            wait_until(lambda: "ready at" in output() or node.poll() is not None)
            assert node.poll() is None, output()
            self.address = output().partition("ready at")[2].split()[0]
        return node


def finish(run, status=0):
    output, errors = run.communicate(timeout=200)
    assert run.returncode == status, errors
    return json.loads(output or "null"), errors
