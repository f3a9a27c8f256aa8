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
from tests.apps import command, is_running, wait_until
from umbel.runtime.processes import kill_each

_NODE_SCRIPT = Path(__file__).with_name("ray_node.py")
_SYSTEM_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


class RayCluster:
    """The head has no cores, so each test adds the machines that it wants."""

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
            namespaces = f"/proc/{self._namespace_holder.pid}/ns"
            user = [f"--user={namespaces}/user", "--preserve-credentials"]
            self.prefix = ["nsenter", *(user if "-rn" in loopback_only() else [])]
            self.prefix.append(f"--net={namespaces}/net")
        self._head = self._start([], {}, num_cpus=0, num_gpus=0, _system_config=_SYSTEM_CONFIG)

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

    def simulate(self, app, *flags, variables=(), **options):
        """Start `umbel simulate` on the cluster."""
        line = command("simulate", app.path, "--ray-address", self.address, "--json", *flags)
        return self.start(line, variables, **options)

    def start(self, line, variables=(), **options):
        """Start a command in the cluster's network, with further environment variables."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        environment = self.environment | dict(variables)
        return subprocess.Popen([*self.prefix, *line], env=environment, **options)

    def has_actor(self, name):
        """Whether one of that class runs on any node. Ray names its process after it."""
        processes = [p for node in [self._head, *self.nodes] for p in node.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith(f"ray::{name}"):
                    return True
        return False

    def kill(self, node):
        """End a node and all its processes at once, as a power cut would."""
        with suppress(psutil.NoSuchProcess):
            processes = [node, *node.children(recursive=True)]
            for process in processes:
                with suppress(psutil.Error):
                    process.suspend()
            kill_each(processes)
        node.wait()

    def remove_machines(self):
        """A raylet that is terminated signs off, so the next test does not find it listed."""
        for node in self.nodes:
            with suppress(psutil.NoSuchProcess):
                for raylet in [p for p in node.children() if p.name() == "raylet"]:
                    raylet.terminate()
                    wait_until(lambda raylet=raylet: not is_running(raylet.pid))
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
                [*self.prefix, *wrapper, sys.executable, "-P", _NODE_SCRIPT, json.dumps(options)],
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
    """Wait for a command, and return the JSON that it printed and its standard error."""
    output, errors = run.communicate(timeout=200)
    assert run.returncode == status, errors
    return json.loads(output or "null"), errors
