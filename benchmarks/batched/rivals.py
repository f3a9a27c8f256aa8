"""The engines that run `tiny` without Flower. They share only the app's model and data."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.runners import APP, Engine, Workload, script
from umbel.profiling.machine import usable_cores


def plain() -> Engine:
    """Return the engine that is a plain training loop on all cores."""
    command = script("benchmarks.batched.plain")
    return lambda workload, scratch: ["env", f"PYTHONPATH={APP}", *command(workload, scratch)]


def pfl(folder: Path) -> Engine:
    """Install pfl into `folder`, and return the engine that runs it."""
    pins = Path(__file__).with_name("pfl.txt")
    install = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
    subprocess.run([*install, "--target", folder, "--requirement", pins], check=True)

    def command(workload: Workload, scratch: Path) -> list[str]:
        python, *module = script("benchmarks.batched.on_pfl")(workload, scratch)
        return [
            *("env", f"PYTHONPATH={APP}:{folder}", "GLOO_SOCKET_IFNAME=lo", python),
            *("-m", "torch.distributed.run", "--master-addr", "127.0.0.1"),
            *("--nproc-per-node", str(usable_cores()), *module),
        ]

    return command


def write_log(path: str, ends: list[float], replies: list[int]) -> None:
    """Write the same log that the app's ServerApp writes under Flower and Umbel."""
    log = {"imported_at": ends[0], "first_call_at": ends[0], "ends": ends, "replies": replies}
    Path(path).write_text(json.dumps(log))
