"""The public functions of a cluster. They import late, so that `umbel --help` is quick."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from umbel.cluster.results import ClusterNode, ClusterStatus, LocalRun, RosterChange, Weights
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import Overrides, read_config, read_project
from umbel.rounds.options import read_rules
from umbel.runs.events import Notice
from umbel.runs.observer import Observer
from umbel.units import parse_seconds, whole_number


def init_cluster(
    directory: File,
    nodes: Mapping[str, str | None] | Iterable[tuple[str, str | None]],
    *,
    ledger: str = "etcd",
    voters: int | None = None,
    lease: float | str = "3s",
    etcd: str | Sequence[str] | None = None,
    etcd_ca: File | None = None,
    etcd_cert: File | None = None,
    etcd_key: File | None = None,
) -> tuple[ClusterNode, ...]:
    """Write a folder for each node, with certificates from a new private authority.

    Args:
        directory: A new or empty folder. It keeps the authority's key, which no node gets.
        nodes: Each node's name and its "HOST:PORT", or None for a client that only dials out.
            Node i has `partition-id` i.
        ledger: "etcd", or "sqlite" if all voters are on one machine.
        voters: How many of the first nodes with an address vote. By default 1, 3 or 5.
        lease: How long a silent aggregator keeps its role.
        etcd: The URLs of an etcd that you run, in place of a member on each voter.
        etcd_ca: That etcd's authority, in PEM.
        etcd_cert: A client certificate for it, which every voter gets.
        etcd_key: The key of that certificate.

    Raises:
        InputError: A setting is wrong.
    """
    from umbel.cluster.admin.provisioning import found, read_external

    files = [
        None if file is None else user_path(file, "a file for --etcd")
        for file in (etcd_ca, etcd_cert, etcd_key)
    ]
    return found(
        user_path(directory, "the cluster"),
        nodes,
        ledger,
        voters,
        lease,
        read_external(etcd, files),
    )


def add_node(
    directory: File, name: str, address: str | None = None, *, voter: bool = False
) -> RosterChange:
    """Write the folder of one more node into the `directory` of `init_cluster`, at any time."""
    from umbel.cluster.admin.provisioning import add

    return add(user_path(directory, "the cluster"), name, address, is_voter=voter)


def revoke_node(directory: File, name: str) -> RosterChange:
    """Shut a node out for good. If no voter could be told, call this again later."""
    from umbel.cluster.admin.provisioning import revoke

    return revoke(user_path(directory, "the cluster"), name)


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
        folder: This node's, from `init_cluster`.
        app: This node's copy of the folder with the app's `pyproject.toml`.
        node_config: What this node's ClientApp finds in `context.node_config`.
        run: The name of the run. A new name trains anew.
        retry: Go on from the last round although the run has failed, or its code has changed.
        seed: By default, all randomness comes from the system. A seed gives the simulator's
            weights, and lets anyone who knows it predict the noise that the app adds by itself.
        select: By default "random", or "utility" if there is a `score`.
        aggregator_trains: Whether the aggregator's own client is called too.
        wait_for_all: How long the first round waits for nodes that have not connected.
        linger: How long a voter stays after the end, for nodes that have not heard of it.
        observer: Is told of rounds, notices and failures.

    Raises:
        InputError: A file or a setting is wrong, or differs from the other nodes'.
        RunError: The ServerApp failed, on whichever node, or this node was revoked.
    """
    if sys.platform == "win32":
        raise InputError("umbel node needs Linux or macOS; on Windows, run it in WSL 2")
    from umbel.cluster.membership.addresses import read_name
    from umbel.cluster.membership.node_folder import NodeFolder
    from umbel.cluster.options import NodeOptions
    from umbel.cluster.running import run_until_stopped

    select = "utility" if select is None and score else select
    settings = NodeOptions(
        project=read_project(app, run_config),
        node_config=read_config({} if node_config is None else node_config, "--node-config"),
        run=read_name(run, "--run"),
        seed=None if seed is None else whole_number(seed, "--seed", least=0),
        threads=whole_number(threads, "--threads", most=1024),
        rules=read_rules(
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
    return run_until_stopped(
        NodeFolder(user_path(folder, "the node")), settings, observer or Observer()
    )


def cluster_status(folder: File, *, run: str | None = None) -> ClusterStatus:
    """Ask the voters how the cluster is. If none answers, tell what this node's folder last saw.

    `run` names an earlier run in place of the present one.
    """
    from umbel.cluster.admin.client import status
    from umbel.cluster.membership.node_folder import NodeFolder
    from umbel.cluster.tasks import run_blocking

    return run_blocking(status(NodeFolder(user_path(folder, "the node")), run))


def pull_weights(folder: File, out: File, *, run: str | None = None) -> Weights:
    """Write the weights of the last committed round to `out`, as safetensors.

    They come from a voter, or if none answers, from this node's folder. `out` is replaced.
    """
    from umbel.cluster.admin.client import pull
    from umbel.cluster.membership.node_folder import NodeFolder
    from umbel.cluster.tasks import run_blocking

    target = user_path(out, "--out")
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"--out is {target}; give a file in a folder that you can write to")
    return run_blocking(pull(NodeFolder(user_path(folder, "the node")), run, target))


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
        nodes: How many there are, up to 50. By default the fleet's, or else 4.
        latency: The round trip between any two.
        fleet: In place of `latency`, a fleet file, a latency matrix or a preset. It gives the
            nodes' names, and each link's round trip, jitter and loss.
        unit: That of a latency matrix: "ms" or "s".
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
    from umbel.cluster.demo.local_run import equal_delays, fleet_delays, found, rehearse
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
    read_rules(**rules | {"select": select or "random"}, score=None, screening=True)
    given = rules | {"seed": None if seed is None else whole_number(seed, "--seed", least=0)}
    flags = [f"--{key.replace('_', '-')}={v}" for key, v in given.items() if v is not None]
    delays = (
        equal_delays(nodes, latency)
        if fleet is None
        else fleet_delays(fleet, unit, nodes, observer)
    )
    with LocalCluster(user_path(directory, "the cluster")) as cluster:
        found(cluster, delays, voters, ledger, observer)
        if seed is not None:
            observer.noticed(Notice(round=0, text=PREDICTABLE_NOISE, is_warning=False))
        return rehearse(cluster, list(delays), project, flags, observer)


def cluster_demo(
    *, ledger: str | None = None, show: Callable[[str | ClusterStatus], object] = print
) -> ClusterStatus:
    """Play the four-node story of Dautov and Husom on this machine, and then kill the aggregator.

    `show` is given each line of the story, and now and then the status. `ledger` is "etcd" if that
    is installed, and else "sqlite".
    """
    from umbel.cluster.demo.paper_demo import play

    return play(ledger, show)
