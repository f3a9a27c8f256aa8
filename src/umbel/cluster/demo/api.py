"""The public functions that run a whole cluster on this machine.

They import late, so that `umbel --help` stays quick.
"""

import sys
from collections.abc import Callable

from umbel.cluster.demo.options import LocalClusterOptions
from umbel.cluster.results import ClusterStatus, LocalRun
from umbel.errors import InputError
from umbel.options import takes_options
from umbel.runs.observer import Observer


@takes_options(LocalClusterOptions)
def run_local_cluster(options: LocalClusterOptions) -> LocalRun:
    """Run an app to its end on real nodes, each a process of this machine, over delayed links.

    It needs no root. Of a fleet, only each link's first round trip, jitter and loss are used.

    Args:
        directory: A new or empty folder, which gets a folder and a log for each node.
        app: The folder with the app's `pyproject.toml`.
        {options}
        observer: Is told of rounds, notices and failures.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The app or a node failed.
    """
    if sys.platform == "win32":
        raise InputError("umbel cluster local needs Linux or macOS; on Windows, run it in WSL 2")
    from umbel.cluster.demo.local_run import run_locally

    return run_locally(options, options.observer or Observer())


def cluster_demo(
    *, ledger: str | None = None, show: Callable[[str | ClusterStatus], object] = print
) -> ClusterStatus:
    """Play the four-node story of Dautov and Husom on this machine, and then kill the aggregator.

    `show` is given each line of the story, and now and then the status. `ledger` is "etcd" if that
    is installed, and else "sqlite".
    """
    from umbel.cluster.demo.paper_demo import play

    return play(ledger, show)
