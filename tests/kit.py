"""What the tests' apps may use. It is copied into each app, and imported there with a star."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

MB = 10**6
NOTES = Path(__file__).with_name("notes")


def note(name, value=True):
    """Leave a value for the test, or for another process."""
    with (NOTES / name).open("a") as file:
        file.write(json.dumps(value) + "\n")


def notes(name):
    path = NOTES / name
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def first_time(name):
    """True once in the whole run, whichever process asks."""
    try:
        (NOTES / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_until(condition):
    """This takes real time, although with a fleet a server's `time` module is simulated."""
    deadline = os.times().elapsed + 60
    while not condition():
        assert os.times().elapsed < deadline, "the app waited in vain"
        threading.Event().wait(0.005)


def hang():
    threading.Event().wait()


def crash_once(name):
    """End the server as a power cut would, the first time that it comes here."""
    if not (NOTES / "unbroken").exists() and first_time(name):
        os.kill(os.getpid(), signal.SIGKILL)


def compute_until(condition):
    """As `wait_until`, but keep a core busy meanwhile."""
    deadline = os.times().elapsed + 60
    while not condition():
        assert os.times().elapsed < deadline, "the app computed in vain"
        # A millisecond or two without the GIL, as in numpy. A thread that waits for it looks idle.
        hashlib.pbkdf2_hmac("sha256", b"", b"", 5000)


def compute(seconds):
    """Use this much CPU time."""
    end = time.process_time() + seconds
    compute_until(lambda: time.process_time() >= end)


def meet(name, count, wait=wait_until):
    """Wait until `count` calls have come here, so that they all run at the same time."""
    note(name)
    wait(lambda: len(notes(name)) >= count)


def fill(megabytes):
    return np.ones(megabytes * MB, np.uint8)


def model(weights=None):
    return ArrayRecord({"w": Array(np.zeros(3) if weights is None else weights)})


def ask(grid, message_type="train", **options):
    """A message with the model for every node."""
    content = RecordDict({"arrays": model(), "config": ConfigRecord({"server-round": 1})})
    return [Message(content, node, message_type, **options) for node in grid.get_node_ids()]


def describe(replies):
    """Each reply's error, or else its metrics."""
    return [
        {"code": reply.error.code, "reason": reply.error.reason}
        if reply.has_error()
        else dict(reply.content["metrics"])
        for reply in replies
    ]
