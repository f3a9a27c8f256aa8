"""What a standing node costs while it is idle, and whether it grows from order to order."""

import time
from pathlib import Path

import umbel
from benchmarks.cluster.lab import STATEFUL_APP, Lab, run_config
from benchmarks.suites import Table
from umbel.units import MB

_IDLE_SECONDS = 20


def standing(scratch: Path, orders: int = 20) -> Table:
    """Extend a run and start the next, in turn, on a voter with its etcd and on a client."""
    arguments = ["--app", STATEFUL_APP, "--stay", *run_config({"rounds": 3, "nodes": 2})]
    yield ["Node", "After order", "Processes", "Node, MB", "etcd, MB", "Descriptors", "Idle CPU"]
    with Lab(scratch / "standing", arguments, ["voter"], ["client"]) as lab:
        lab.start_nodes()
        _wait_until_idle(lab, 1)
        for number in range(1, orders + 1):
            if number % 2:
                umbel.extend_run(lab.directory, {"rounds": 6})
            else:
                umbel.start_run(lab.directory, f"run-{number}")
            _wait_until_idle(lab, number + 1)
            if number in (2, orders // 2, orders):
                before = {name: _cpu_seconds(lab, name) for name in lab.names}
                time.sleep(_IDLE_SECONDS)
                for name, seconds in before.items():
                    share = (_cpu_seconds(lab, name) - seconds) / _IDLE_SECONDS
                    yield [name, str(number), *_usage(lab, name), f"{share:.1%}"]


def _wait_until_idle(lab: Lab, runs: int) -> None:
    lab.wait_until(
        lambda: all(lab.output_of(name).count("waits for an order") == runs for name in lab.names)
    )


def _cpu_seconds(lab: Lab, name: str) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in lab.family(name))


def _usage(lab: Lab, name: str) -> list[str]:
    node, *children = lab.family(name)
    etcd_bytes = sum(child.memory_info().rss for child in children)
    return [
        str(1 + len(children)),
        f"{node.memory_info().rss / MB:.1f}",
        f"{etcd_bytes / MB:.1f}" if children else "",
        str(node.num_fds()),
    ]
