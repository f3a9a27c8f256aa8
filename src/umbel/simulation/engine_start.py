"""Where an engine's process begins: it checks Flower, since importing the engine relies on that."""

import importlib
import os
from multiprocessing.connection import Connection

from umbel.errors import InputError
from umbel.flower.patches.check import check_flower


def main(events_fd: int, lifeline: int, claim: int) -> None:
    """Run the `main` of the module that the caller names in its first message."""
    with Connection(os.dup(events_fd)) as events:
        module = events.recv()
        try:
            check_flower_for(module)
        except InputError as error:
            events.send(error)
            return
    importlib.import_module(module).main(events_fd, lifeline, claim)


def check_flower_for(module: str) -> None:
    """Check Flower for an engine's module."""
    check_flower(runs_script=module == "umbel.simulation.scripts.engine")
