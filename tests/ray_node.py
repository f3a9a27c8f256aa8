"""Runs one node of a Ray cluster, with the options that its argument gives as JSON.

It starts the node as `ray.cluster_utils` does, since `ray start` joins no head while Ray is kept
to loopback. It leaves out the helper processes that Umbel never calls, each of which takes about
a second to start: the dashboard, the monitors, the raylet's two agents, and workers started ahead.
"""

import json
import signal
import sys

from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams

_IDLE_AGENT = 'sh -c "exec sleep 9999"'  # the raylet insists on a command, and ends when it ends
_RAYLET_FLAGS = {
    "--dashboard_agent_command": _IDLE_AGENT,
    "--runtime_env_agent_command": _IDLE_AGENT,
    "--num_prestart_python_workers": 0,
    # With any port given, the raylet does not wait for an agent to tell it one.
    "--metrics-agent-port": 1,
    "--metrics_export_port": 1,
    "--runtime_env_agent_port": 1,
    "--dashboard_agent_listen_port": 1,
}
_start_ray_process = services.start_ray_process


def _start_without_agents(command, process_type, **options):
    if process_type == "raylet":
        command = [*command, *(f"{flag}={value}" for flag, value in _RAYLET_FLAGS.items())]
    return _start_ray_process(command, process_type, **options)


def main(options):
    services.start_ray_process = _start_without_agents
    Node.start_api_server = lambda *_, **__: None
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        object_store_memory=2 * 10**8,
        no_monitor=True,
        include_log_monitor=False,
        **options,
    )
    node = Node(parameters, head="gcs_address" not in options, spawn_reaper=False)
    print(f"ready at {node.address}", flush=True)  # one write, so that it is never read in part
    signal.pause()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
