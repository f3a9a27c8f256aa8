"""The public functions that run a whole cluster on this machine.

They import late, so that `umbel --help` stays quick.
"""

import sys
from collections.abc import Callable
from typing import Any

from umbel.cluster.results import ClusterStatus, LocalRun
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import Overrides, read_project
from umbel.rounds.options import RoundOptions
from umbel.runs.events import Notice
from umbel.runs.observer import Observer
from umbel.units import whole_number


def run_local_cluster(
    directory: File,
    app: File,
    *,
    nodes: int | None = None,
    latency: float | str | None = None,
    fleet: File | None = None,
    unit: str | None = None,
    voters: int | None = None,
    ledger: str | None = None,
    run_config: Overrides | None = None,
    seed: int | None = None,
    select: str | None = None,
    max_latency: float | str | None = None,
    deadline: float | str | None = None,
    over_select: float | str | None = None,
    move_above: float | str | None = None,
    observer: Observer | None = None,
) -> LocalRun:
    """Run an app to its end on real nodes, each a process of this machine, over delayed links.

    It needs no root. The arguments that are not listed here are those of `run_node`.

    Args:
        directory: A new or empty folder, which gets a folder and a log for each node.
        app: The folder with the app's `pyproject.toml`.
        nodes: The number of nodes, up to 50. By default the fleet's, or else 4.
        latency: The round trip between any two nodes.
        fleet: In place of `latency`, a fleet file, a latency matrix or a preset. It gives the
            nodes' names, and each link's round trip, jitter and loss.
        unit: The unit of a latency matrix: "ms" or "s".
        voters: How many of the first nodes vote. By default 1, 3 or 5.
        ledger: By default "etcd" if that is installed, and else "sqlite".

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The app or a node failed.
    """
    if sys.platform == "win32":
        raise InputError("umbel cluster local needs Linux or macOS; on Windows, run it in WSL 2")
    if fleet is not None and latency is not None:
        raise InputError("--latency has no use with --fleet; leave out one of them")
    if fleet is None and unit is not None:
        raise InputError("--unit has no use without --fleet; leave it out")
    from umbel.cluster.demo.local_cluster import LocalCluster
    from umbel.cluster.demo.local_run import create_cluster, equal_delays, fleet_delays, run_to_end
    from umbel.cluster.options import PREDICTABLE_NOISE

    project, observer = read_project(app, run_config), observer or Observer()
    rules: dict[str, Any] = {
        "select": select,
        "max_latency": max_latency,
        "deadline": deadline,
        "over_select": over_select,
        "move_above": move_above,
    }
    # Each node would refuse these too, but only after the folder is written.
    RoundOptions(**rules)
    given = rules | {"seed": None if seed is None else whole_number(seed, "--seed", minimum=0)}
    flags = [f"--{key.replace('_', '-')}={v}" for key, v in given.items() if v is not None]
    delays = (
        equal_delays(nodes, latency)
        if fleet is None
        else fleet_delays(fleet, unit, nodes, observer)
    )
    with LocalCluster(user_path(directory, "the cluster")) as cluster:
        create_cluster(cluster, delays, voters, ledger, observer)
        if seed is not None:
            observer.noticed(Notice(round=0, text=PREDICTABLE_NOISE, is_warning=False))
        return run_to_end(cluster, list(delays), project, flags, observer)


def cluster_demo(
    *, ledger: str | None = None, show: Callable[[str | ClusterStatus], object] = print
) -> ClusterStatus:
    """Play the four-node story of Dautov and Husom on this machine, and then kill the aggregator.

    `show` is given each line of the story, and now and then the status. `ledger` is "etcd" if that
    is installed, and else "sqlite".
    """
    from umbel.cluster.demo.paper_demo import play

    return play(ledger, show)
