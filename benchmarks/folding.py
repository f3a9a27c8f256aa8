"""What the server saves when the workers add up their replies."""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.runners import Engine, Workload, server_costs, umbel
from benchmarks.suites import Table
from umbel.units import MB


def server_cpu(data: Path, repeats: int) -> Table:
    """Measure the CPU time of the ServerApp's process for each reply."""
    yield ["Server's CPU for a reply, us", "Whole replies", "Folded"]
    for workload in (Workload("idle", 2000, 2000, data, 4), Workload("large", 100, 100, data)):
        for backend in ("local", "ray"):
            engine, samples = umbel("--backend", backend), list[list[float]]()
            for _ in range(repeats):
                runs = (replace(workload, folded=False), workload)
                samples.append([server_costs(engine, run).cpu_seconds for run in runs])
            medians = map(statistics.median, zip(*samples, strict=True))
            cells = (f"{1e6 * seconds / workload.per_round:,.0f}" for seconds in medians)
            yield [f"`{workload.name}`, {backend}", *cells]


def traffic(data: Path) -> Table:
    """Measure all bytes between the nodes of a Ray cluster, in a round of 20 MB models."""
    yield ["Machines", "Clients a round", "Whole replies, MB", "Folded, MB"]
    for machines, clients in ((1, 20), (1, 80), (2, 20), (2, 80)):
        workload = Workload("medium", clients, clients, data)
        runs = (replace(workload, folded=False), workload)
        sizes = (server_costs(_on_machines(machines), run).network_bytes for run in runs)
        yield [str(machines), str(clients), *(f"{size / MB:,.0f}" for size in sizes)]


def _on_machines(count: int) -> Engine:
    start = (sys.executable, "-m", "benchmarks.ray_machines", str(count))
    return lambda workload, scratch: [*start, *umbel()(workload, scratch)]
