"""GPUs that are not there: their state is a file, which all processes of a test share."""

import fcntl
import json
import os
from contextlib import contextmanager
from contextvars import Context

import psutil

VARIABLE = "STAND_IN_GPUS"


@contextmanager
def locked_gpus():
    """Each GPU, with its `processes`. As with a driver, what a dead process held is free."""
    # Outside the call's context, since a driver's state is no file of the app's.
    with Context().run(open, os.environ[VARIABLE], "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        gpus = json.load(file)
        for gpu in gpus:
            gpu["processes"] = {pid: p for pid, p in gpu["processes"].items() if _lives(int(pid))}
        yield gpus
        for gpu in gpus:
            gpu["peak"] = max(gpu["peak"], used(gpu))
        file.seek(0)
        json.dump(gpus, file)
        file.truncate()


def used(gpu):
    return gpu["foreign"] + sum(process["bytes"] for process in gpu["processes"].values())


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
