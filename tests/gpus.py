"""Sets up the stand-ins for NVML and for PyTorch's allocator."""

import json
import os
from pathlib import Path

STAND_INS = Path(__file__).with_name("stand_ins")
MB = 10**6


def gpu(name, megabytes, foreign=0, hidden=False, reserved=0, mode="DEFAULT", kind="GPU"):
    """`mode` is NVML's compute mode. The `kind` is "GPU", "MIG" or "unreadable".

    A MIG instance has a parent of its own that may not be read, as in a container.
    """
    sizes = {"total": megabytes * MB, "foreign": foreign * MB, "reserved": reserved * MB, "peak": 0}
    uuid = f"MIG-{name}" if kind == "MIG" else f"GPU-{name}"
    traits = {"hidden": hidden, "mode": mode, "kind": kind}
    return {"name": name, "uuid": uuid, "processes": {}, **traits, **sizes}


def board_of(path, gpus):
    """The variables under which a process has these GPUs."""
    path.write_text(json.dumps(gpus))
    folders = filter(None, [str(STAND_INS), os.environ.get("PYTHONPATH")])
    return {"STAND_IN_GPUS": str(path), "PYTHONPATH": os.pathsep.join(folders)}
