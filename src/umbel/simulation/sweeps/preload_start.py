"""Where a sweep's fork server begins: it checks Flower, since importing the rest relies on that."""

from typing import Any

from umbel.flower.patches.check import check_flower
from umbel.runtime.fork_server import Preloaded


def preload(*arguments: Any) -> Preloaded:
    """Check Flower, and then import what the engines can share."""
    check_flower()
    from umbel.simulation.sweeps.preload import preload as import_libraries

    return import_libraries(*arguments)
