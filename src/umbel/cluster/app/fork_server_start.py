"""Where a node's fork server begins: it checks Flower, since importing the rest relies on that."""

from umbel.cluster.app.ipc import AppSetup, ImportPlan
from umbel.flower.patches.check import check_flower
from umbel.runtime.fork_server import Preloaded


def preload(setup: AppSetup, plan: ImportPlan) -> Preloaded:
    """Check Flower, and then import what the plan says."""
    check_flower()
    from umbel.cluster.app import fork_server_main

    return fork_server_main.preload(setup, plan)
