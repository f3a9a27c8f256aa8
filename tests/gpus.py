"""Sets up the stand-ins for NVML and for PyTorch's allocator."""

import json
from pathlib import Path

STAND_INS = Path(__file__).with_name("stand_ins")
MB = 10**6


def gpu(name, megabytes, foreign=0, hidden=False):
    sizes = {"total": megabytes * MB, "foreign": foreign * MB, "peak": 0}
    return {"name": name, "uuid": f"GPU-{name}", "hidden": hidden, "processes": {}, **sizes}


def board_of(path, gpus):
    """The variables under which a process has these GPUs."""
    path.write_text(json.dumps(gpus))
    return {"STAND_IN_GPUS": str(path), "PYTHONPATH": str(STAND_INS)}
