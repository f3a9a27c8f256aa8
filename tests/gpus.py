"""Sets up the stand-ins for NVML and for PyTorch's allocator."""

import json
import os
from pathlib import Path

import pytest

from tests.apps import profiles

STAND_INS = Path(__file__).with_name("stand_ins")
MB = 10**6
SEEN_OR_HIDDEN = pytest.mark.parametrize("hidden", [False, True], ids=["seen", "hidden"])
FEW_CORES = {"client_cpus": 0.1}  # so that cores decide nothing


def gpu(name, megabytes, foreign=0, hidden=False, reserved=0, mode="DEFAULT", kind="GPU"):
    """`mode` is NVML's compute mode. The `kind` is "GPU", "MIG" or "unreadable".

    A MIG instance has a parent of its own that may not be read, as in a container.
    """
    sizes = {"total": megabytes * MB, "foreign": foreign * MB, "reserved": reserved * MB, "peak": 0}
    uuid = f"MIG-{name}" if kind == "MIG" else f"GPU-{name}"
    traits = {"hidden": hidden, "mode": mode, "kind": kind}
    return {"name": name, "uuid": uuid, "processes": {}, **traits, **sizes}


def gpu_environment(path, gpus):
    """The variables under which a process has these GPUs."""
    path.write_text(json.dumps(gpus))
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = dict.fromkeys([str(STAND_INS), *inherited])
    return {"STAND_IN_GPUS": str(path), "PYTHONPATH": os.pathsep.join(folders)}


def vram_app(make_app, megabytes, load=10, concurrent=1, seconds=0.12):
    """An app whose clients hold VRAM for `seconds`. In round 2, `concurrent` of them overlap."""
    return make_app(
        top="import cuda",
        train=f"""
        with cuda.tensor({megabytes}, {load}) as name:
            note(f"round{{round}}", [client, name])
            wait_until(lambda: round < 2 or len(notes("round2")) >= {concurrent})
            time.sleep({seconds})
        """,
    )


def in_round(result, number, **keys):
    calls = [call for call in profiles(result) if call["round"] == number]
    return [call for call in calls if keys.items() <= call.items()]
