"""Measures the CPU time that profiling adds to a call, which is too small to see in whole runs.

    python -m benchmarks.overhead APP RUN_CONFIG_AS_JSON

Calls with and without profiling alternate in one process, so a change in the machine's speed
affects both alike. A profiled call also includes the watchdog's periodic checks. The script prints
the median ratio of the two CPU times.
"""

import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

from flwr.app import ArrayRecord, Message, RecordDict

from umbel.flower.app.identity import act_as, client_context, node_of
from umbel.flower.app.loading import load_client_app
from umbel.flower.app.project import read_project
from umbel.profiling.machine import usable_memory_bytes
from umbel.profiling.monitor import CallMonitor
from umbel.profiling.process_tree import ProcessTree
from umbel.simulation.pool.watchdog import CHECK_SECONDS

_PAIRS = 40


def main(app: str, run_config: str) -> None:
    """Time pairs of calls with and without profiling, and print the median ratio."""
    project = read_project(Path(app), json.loads(run_config))
    client_app, context = load_client_app(project), client_context(project, 0, 1)
    from workloads.task import initial_weights  # importable once the app is loaded

    act_as(context.node_id)
    arrays = ArrayRecord(initial_weights(str(project.run_config["workload"])))
    message = Message(RecordDict({"arrays": arrays}), node_of(0), "train")
    client_app(message, context)
    monitor, process_tree = CallMonitor(), ProcessTree(usable_memory_bytes())
    process_tree.add_worker(os.getpid())

    def timed(*, profiled: bool) -> float:
        began = time.process_time()
        if profiled:
            monitor.start()
        client_app(message, context)
        if profiled:
            monitor.stop()
            monitor.release_memory()
            for _ in range(math.ceil((time.process_time() - began) / CHECK_SECONDS)):
                process_tree.usage()
                process_tree.activity(os.getpid())
        return time.process_time() - began

    ratios = []
    for _ in range(_PAIRS):
        # Run each kind twice and time the second, because a call inherits the last one's heap.
        profiled, bare = ([timed(profiled=kind) for _ in range(2)][1] for kind in (True, False))
        ratios.append(profiled / bare)
    print(statistics.median(ratios))


if __name__ == "__main__":
    main(*sys.argv[1:])
