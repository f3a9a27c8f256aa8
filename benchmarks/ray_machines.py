"""Run `umbel simulate` on a Ray cluster whose machines are nodes on this one, with one core each.

    python -m benchmarks.ray_machines MACHINES COMMAND...

The nodes have object stores of their own, so all that passes between them crosses the loopback.
"""

import subprocess
import sys

from ray.cluster_utils import Cluster

_STORE_BYTES = 10**9


def main(machines: str, *command: str) -> int:
    """Start the cluster, run the command on it, and return its exit status."""
    cluster = Cluster()
    try:
        for cores in [0] + [1] * int(machines):  # the ServerApp's machine trains no client
            cluster.add_node(
                num_cpus=cores, object_store_memory=_STORE_BYTES, include_dashboard=False
            )
        return subprocess.call([*command, "--ray-address", cluster.address])
    finally:
        cluster.shutdown()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
