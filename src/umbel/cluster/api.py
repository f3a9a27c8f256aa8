"""`umbel.run_node`. It imports late, so that `umbel --help` stays quick."""

import sys

from umbel.cluster.results import Weights
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import Overrides, read_config, read_project
from umbel.rounds.options import RoundOptions
from umbel.runs.observer import Observer
from umbel.units import parse_seconds, whole_number


def run_node(
    folder: File,
    app: File,
    *,
    run_config: Overrides | None = None,
    node_config: Overrides | None = None,
    run: str = "default",
    retry: bool = False,
    seed: int | None = None,
    threads: int = 1,
    screening: bool = True,
    select: str | None = None,
    score: str | None = None,
    max_latency: float | str | None = None,
    deadline: float | str | None = None,
    over_select: float | str | None = None,
    move_above: float | str | None = None,
    aggregator_trains: bool = True,
    wait_for_all: float | str = "30s",
    linger: float | str = "20s",
    verbose: bool = False,
    observer: Observer | None = None,
) -> Weights:
    """Be one node of a cluster until the run is complete, and return its final weights.

    The app runs in processes of its own, which print to standard error. The arguments that are not
    listed here are those of `simulate`.

    Args:
        folder: This node's folder, which `init_cluster` wrote.
        app: This node's copy of the folder with the app's `pyproject.toml`.
        node_config: What this node's ClientApp finds in `context.node_config`.
        run: The name of the run. A new name starts training from the beginning.
        retry: Go on from the last round although the run has failed, or its code has changed.
        seed: By default, all randomness comes from the system. A seed gives the simulator's
            weights, and lets anyone who knows it predict the noise that the app adds by itself.
        select: By default "random", or "utility" if there is a `score`.
        aggregator_trains: Whether the node that aggregates also takes part as a client.
        wait_for_all: How long the first round waits for nodes that have not connected.
        linger: How long a voter stays after the end, for nodes that do not know of it yet.
        observer: Is told of rounds, notices and failures.

    Raises:
        InputError: A file or a setting is wrong, or differs from the other nodes'.
        RunError: The ServerApp failed, on whichever node, or this node was revoked.
    """
    if sys.platform == "win32":
        raise InputError("umbel node needs Linux or macOS; on Windows, run it in WSL 2")
    from umbel.cluster.membership.addresses import read_name
    from umbel.cluster.membership.node_folder import NodeFolder
    from umbel.cluster.node import run_until_ended
    from umbel.cluster.options import NodeOptions

    select = "utility" if select is None and score else select
    settings = NodeOptions(
        project=read_project(app, run_config),
        node_config=read_config({} if node_config is None else node_config, "--node-config"),
        run=read_name(run, "--run"),
        seed=None if seed is None else whole_number(seed, "--seed", minimum=0),
        threads=whole_number(threads, "--threads", maximum=1024),
        rules=RoundOptions(
            select="random" if select is None else select,
            score=score,
            max_latency=max_latency,
            deadline=deadline,
            over_select=over_select,
            move_above=move_above,
            screening=screening,
        ),
        aggregator_trains=aggregator_trains,
        wait_for_all_seconds=parse_seconds(wait_for_all, "--wait-for-all", allow_zero=True),
        linger_seconds=parse_seconds(linger, "--linger", allow_zero=True),
        retry=retry,
        verbose=verbose,
    )
    return run_until_ended(
        NodeFolder(user_path(folder, "the node")), settings, observer or Observer()
    )
