"""What a standing node costs while it is idle, and whether it grows from run to run.

python -m benchmarks.cluster.standing --orders 30
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

import umbel
from benchmarks.cluster.lab import STATEFUL_APP, Lab, run_config

_IDLE_SECONDS = 20


def usage(lab: Lab, name: str) -> dict[str, float]:
    """The memory, descriptors and threads of a node's own process, and what else it runs."""
    node, *children = sorted(lab.family(name), key=lambda p: p.pid != lab.processes[name].pid)
    return {
        "processes": 1 + len(children),
        "node_mb": round(node.memory_info().rss / 1e6, 1),
        "etcd_mb": round(sum(child.memory_info().rss for child in children) / 1e6, 1),
        "descriptors": node.num_fds(),
        "threads": node.num_threads(),
    }


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """The CPU time that these processes have used so far."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def wait_until_idle(lab: Lab, runs: int) -> None:
    """Wait until every node has seen this many runs end."""
    lab.wait_until(
        lambda: all(lab.output_of(name).count("waits for an order") == runs for name in lab.names)
    )


def main() -> None:
    """Start and extend runs in turn, on a voter with its etcd and on a client."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=30)
    orders = parser.parse_args().orders
    arguments = ["--app", STATEFUL_APP, "--stay", *run_config({"rounds": 3, "nodes": 2})]
    with (
        tempfile.TemporaryDirectory() as scratch,
        Lab(Path(scratch, "lab"), arguments, ["voter"], ["client"]) as lab,
    ):
        lab.start_nodes()
        wait_until_idle(lab, 1)
        for number in range(1, orders + 1):
            if number % 2:
                umbel.extend_run(lab.directory, {"rounds": 6})
            else:
                umbel.start_run(lab.directory, f"run-{number}")
            wait_until_idle(lab, number + 1)
            print(json.dumps({"order": number} | {n: usage(lab, n) for n in lab.names}), flush=True)
        before = {name: cpu_seconds(lab.family(name)) for name in lab.names}
        time.sleep(_IDLE_SECONDS)
        for name, seconds in before.items():
            share = (cpu_seconds(lab.family(name)) - seconds) / _IDLE_SECONDS
            print(f"idle {name}: {share:.1%} of a core")


if __name__ == "__main__":
    main()
