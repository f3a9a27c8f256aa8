"""Runs several clusters side by side under random faults, and adds up their results."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.cluster.chaos_run import VARIANTS, ChaosResult
from benchmarks.cluster.faults import FAULTS, find_libfaketime
from benchmarks.cluster.namespaces import can_make_namespaces
from benchmarks.suites import Table

# The cluster's process then inherits each orphan, counts its CPU time, and is outlived by none.
_UNSHARE = ("unshare", "--mount", "--pid", "--mount-proc", "--kill-child")


def can_run_chaos() -> bool:
    """Whether this process may make namespaces, and libfaketime is installed."""
    return can_make_namespaces() and bool(find_libfaketime())


def chaos(
    scratch: Path,
    faults: int = 120,
    clusters: int = 6,
    seed: int = 0,
    max_minutes: float = math.inf,
) -> Table:
    """Share the faults among clusters that take the variants in turn, each with its own seed.

    After `max_minutes`, they get no more faults, end their runs, and are checked.
    """
    if not can_run_chaos():
        raise SystemExit("the suite chaos needs root, and `apt-get install libfaketime`")
    labels = list(itertools.islice(itertools.cycle(VARIANTS), clusters))
    shares = [len(range(index, faults, clusters)) for index in range(clusters)]
    began = time.monotonic()
    with ThreadPoolExecutor(clusters) as threads:
        run = partial(_run_cluster, scratch, began + 60 * max_minutes)
        results = list(threads.map(run, labels, shares, itertools.count(seed)))
    columns: dict[str, Counter[str]] = {label: Counter() for label in [*labels, "All"]}
    for label, result in zip(labels, results, strict=True):
        for column in (columns[label], columns["All"]):
            column.update({"Faults": sum(result.faults.values()), **result.faults})
            column.update({"Clusters": 1, "Clusters that pass": int(not result.problems)})
            column.update({"Nodes": 5, **result.figures})
    rows = dict.fromkeys(["Clusters", "Clusters that pass", "Faults", *FAULTS, *columns["All"]])
    minutes = (time.monotonic() - began) / 60
    cpu = sum(result.cpu_seconds for result in results) / max(columns["All"]["Faults"], 1)
    yield [f"Chaos, in {minutes:.0f} min, with {cpu:.1f} s of CPU a fault", *columns]
    yield from ([row, *(f"{column[row]:,}" for column in columns.values())] for row in rows)


def _run_cluster(scratch: Path, deadline: float, label: str, faults: int, seed: int) -> ChaosResult:
    """Run one cluster, and print how it has gone. The folder of one that fails is kept."""
    folder = Path(tempfile.mkdtemp(prefix=f"umbel-chaos-{seed}-"))
    # Nodes start many times, and most of that would be compiling if Python could keep no bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    program = [sys.executable, "-m", "benchmarks.cluster.chaos_run"]
    command = [*_UNSHARE, *program, *map(str, (folder, label, faults, seed, deadline))]
    with (folder / "faults.log").open("wb") as log:
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, env=environment)
    result = ChaosResult({}, {}, [f"its process has exited with {ended.returncode}"])
    if not ended.returncode:
        result = ChaosResult(*json.loads(ended.stdout.splitlines()[-1]))
    name = f"{label} with seed {seed}, after {sum(result.faults.values())} faults"
    if result.problems:
        print(f"{name}: FAILED, see {folder}", *result.problems[:10], sep="\n", file=sys.stderr)
    else:
        print(f"{name}: passed in {result.cpu_seconds:.0f} CPU s", result.figures, file=sys.stderr)
        shutil.rmtree(folder)
    return result
