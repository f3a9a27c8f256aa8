"""Run the benchmarks and print their tables. Use a machine that is doing nothing else."""

import argparse
import gzip
import math
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.accuracy.suite import accuracy
from benchmarks.batched.suite import batched
from benchmarks.cluster import costs
from benchmarks.cluster.chaos import can_run_chaos, chaos
from benchmarks.cluster.cut_transfers import cut_transfers
from benchmarks.cluster.etcd_memory import etcd_memory
from benchmarks.cluster.namespaces import can_make_namespaces
from benchmarks.cluster.prediction import prediction
from benchmarks.cluster.slow_links import slow_links
from benchmarks.cluster.soak import soak
from benchmarks.cluster.standing import standing
from benchmarks.compression import compression
from benchmarks.engine import asynchronous, checkpoints
from benchmarks.firmware.mlperf import kernels, mlperf
from benchmarks.folding import server_cpu, traffic
from benchmarks.gpu import gpu, gpu_fit, gpu_mixed
from benchmarks.planning.advice import advice
from benchmarks.planning.app_advice import app_advice
from benchmarks.planning.speed import cocoa_speed, plan_speed
from benchmarks.planning.tables import tables
from benchmarks.report import report
from benchmarks.scheduling import scheduling
from benchmarks.selection import selection
from benchmarks.splitting import int8_accuracy, int8_bytes, semantic, splitting
from benchmarks.suites import SUITES, Table
from benchmarks.sweep import sweep
from umbel.profiling.cards import visible_cards
from umbel.profiling.machine import usable_cores

ONCE: dict[str, Callable[[Path], Table]] = {
    "failover": costs.failover,
    "moves": costs.moves,
    "replication": costs.replication,
    "idle": costs.idle,
    "etcd-memory": etcd_memory,
    "standing": standing,
    "fifty": costs.fifty,
    "far": costs.far,
    "slow-links": slow_links,
    "cut-transfers": cut_transfers,
    "advice": advice,
    "app-advice": app_advice,
    "splitting": splitting,
    "int8-bytes": int8_bytes,
    "int8-accuracy": int8_accuracy,
    "semantic": semantic,
    "scheduling": scheduling,
    "traffic": traffic,
}
ON_GPUS = {"gpu": gpu, "gpu-mixed": gpu_mixed, "gpu-fit": gpu_fit}
REPEATED: dict[str, Callable[[Path, int], Table]] = {
    **SUITES,
    "sweep": sweep,
    "batched": batched,
    "asynchronous": asynchronous,
    "checkpoints": checkpoints,
    "compression": compression,
    "server-cpu": server_cpu,
    **ON_GPUS,
    "plan": plan_speed,
    "cocoa": cocoa_speed,
    "report": report,
}
MLPERF: dict[str, Callable[[Path, int], Table]] = {"mlperf": mlperf, "kernels": kernels}


def prepare(source: Path, target: Path) -> None:
    """Unpack Fashion-MNIST once, so that unpacking is not part of any measured time."""
    for name, file, header, shape in (
        ("images", "train-images-idx3-ubyte.gz", 16, (-1, 1, 28, 28)),
        ("labels", "train-labels-idx1-ubyte.gz", 8, (-1,)),
        ("test-images", "t10k-images-idx3-ubyte.gz", 16, (-1, 1, 28, 28)),
        ("test-labels", "t10k-labels-idx1-ubyte.gz", 8, (-1,)),
    ):
        if not (source / file).is_file():
            raise SystemExit(f"{source / file} is missing; apt-get install dataset-fashion-mnist")
        values = np.frombuffer(gzip.decompress((source / file).read_bytes()), np.uint8, -1, header)
        np.save(target / name, values.reshape(shape))


def run_suite(name: str, arguments: argparse.Namespace, data: Path) -> Table:
    """Run one suite, with the arguments that it takes."""
    if name == "selection":
        return selection(arguments.seattle, data)
    if name == "accuracy":
        return accuracy(data, arguments.keep)
    if name == "prediction":
        return prediction(data, arguments.cases)
    if name == "chaos":
        return chaos(data, arguments.faults, arguments.clusters, arguments.seed, arguments.minutes)
    if name == "soak":
        return soak(data, arguments.rounds)
    if name == "tables":
        return tables(arguments.csv)
    if name in MLPERF:
        return MLPERF[name](arguments.mlperf, arguments.repeats)
    return ONCE[name](data) if name in ONCE else REPEATED[name](data, arguments.repeats)


def main() -> None:
    """Run the suites that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = [
        *REPEATED,
        *ONCE,
        "chaos",
        "soak",
        "prediction",
        "accuracy",
        "selection",
        "tables",
        *MLPERF,
    ]
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(known)}; by default, all that can run"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seattle", type=Path, help="SeattleData_1, which selection needs")
    parser.add_argument("--csv", type=Path, nargs="+", default=[], help="more files for tables")
    parser.add_argument("--mlperf", type=Path, help="the models that mlperf and kernels need")
    parser.add_argument("--keep", type=Path, help="a folder that keeps each run of accuracy")
    parser.add_argument("--cases", nargs="+", default=[], help="the cases of prediction to run")
    parser.add_argument("--faults", type=int, default=120, help="how many chaos injects in all")
    parser.add_argument("--clusters", type=int, default=6, help="how many chaos runs side by side")
    parser.add_argument("--seed", type=int, default=0, help="that of chaos's first cluster")
    parser.add_argument("--minutes", type=float, default=math.inf, help="when chaos stops early")
    parser.add_argument("--rounds", type=int, default=5000, help="how many soak runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"there is no suite {unknown.pop()}")
    if "selection" in arguments.suites and not arguments.seattle:
        parser.error("selection needs --seattle; docs/benchmarks.md says where the file is")
    can_run = {"selection": arguments.seattle} | dict.fromkeys(ON_GPUS, visible_cards())
    can_run["slow-links"] = can_run["cut-transfers"] = can_make_namespaces()
    can_run["chaos"] = can_run_chaos()
    can_run |= dict.fromkeys(MLPERF, arguments.mlperf)
    if MLPERF.keys() & set(arguments.suites) and not arguments.mlperf:
        parser.error("mlperf and kernels need --mlperf; docs/benchmarks.md says which files")
    if ON_GPUS.keys() & set(arguments.suites) and not can_run["gpu"]:
        parser.error("that suite needs an NVIDIA GPU, and NVML shows none")
    names = arguments.suites or [name for name in known if can_run.get(name, True)]
    versions = ", ".join(f"{name} {version(name)}" for name in ("umbel", "flwr", "ray", "torch"))
    print(f"{versions}; {usable_cores()} cores; medians of {arguments.repeats}, and the range")
    with tempfile.TemporaryDirectory() as data:
        if set(names) - {"chaos", "soak", "selection", "tables", *MLPERF}:
            prepare(arguments.data, Path(data))
        for name in names:
            head, *rows = run_suite(name, arguments, Path(data))
            lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
            print("", *lines, sep="\n", flush=True)


main()
