"""The public functions that create, change and inspect a cluster.

They import late, so that `umbel --help` stays quick.
"""

import os
from collections.abc import Iterable, Mapping, Sequence

from umbel.cluster.results import (
    ClusterNode,
    ClusterStatus,
    PlacedOrder,
    Renewal,
    RosterChange,
    Weights,
)
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import Overrides, read_config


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
        lease: How long an aggregator that has gone silent keeps its role.
        etcd: The URLs of an etcd that you run yourself. By default, each voter runs its own.
        etcd_ca: The certificate of that etcd's authority, in PEM.
        etcd_cert: A client certificate for it, which every voter gets.
        etcd_key: The key of that certificate.

    Raises:
        InputError: A setting is wrong.
    """
    from umbel.cluster.admin.provisioning import create, read_external

    files = [
        None if file is None else user_path(file, "a file for --etcd")
        for file in (etcd_ca, etcd_cert, etcd_key)
    ]
    return create(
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
    """Add a node, also during training, and write its folder into `init_cluster`'s `directory`."""
    from umbel.cluster.admin.provisioning import add

    return add(user_path(directory, "the cluster"), name, address, is_voter=voter)


def revoke_node(directory: File, name: str) -> RosterChange:
    """Revoke a node for good. If the result's `told` is empty, call this again later."""
    from umbel.cluster.admin.provisioning import revoke

    return revoke(user_path(directory, "the cluster"), name)


def renew_node(directory: File, name: str) -> Renewal:
    """Give a node new keys and certificates, and shut out its old ones. Its partition stays.

    The node exits when it hears of this. Copy the result's `files` into its folder on its device,
    and start it again. Each call makes new keys, and voids those of the call before.
    """
    from umbel.cluster.admin.provisioning import renew

    return renew(user_path(directory, "the cluster"), name)


def start_run(
    directory: File, run: str, *, run_config: Overrides | None = None, force: bool = False
) -> PlacedOrder:
    """Start a new run on standing nodes, and return once the voters have begun on it.

    Each node imports its app anew, and every `Context.state` starts empty.

    Args:
        directory: The folder that `init_cluster` wrote.
        run: A name that no run of the cluster has had.
        run_config: Changes to the run config that the nodes were started with.
        force: Abandon a run that is still going.

    Raises:
        InputError: The order is refused, and nothing has changed.
        RunError: No majority of the voters is standing.
    """
    from umbel.cluster.admin.ordering import start
    from umbel.cluster.membership.addresses import read_name

    changes = read_config({} if run_config is None else run_config, "--run-config")
    return start(user_path(directory, "the cluster"), read_name(run, "--run"), changes, force=force)


def extend_run(
    directory: File, run_config: Overrides, *, confirm_privacy: bool = False, force: bool = False
) -> PlacedOrder:
    """Add rounds to the finished run of standing nodes, and return once the voters have begun.

    Args:
        directory: The folder that `init_cluster` wrote.
        run_config: The one key that asks for more rounds, with its new value.
        confirm_privacy: Agree to spend more of the budget, if the app uses differential privacy.
        force: Go on where Umbel cannot check that the key only adds rounds.

    Raises:
        PrivacyError: The order needs `confirm_privacy`.
        InputError: The order is refused, and nothing has changed.
        RunError: No majority of the voters is standing.
    """
    from umbel.cluster.admin.ordering import extend

    path, changes = user_path(directory, "the cluster"), read_config(run_config, "--run-config")
    return extend(path, changes, force=force, confirm=confirm_privacy)


def cluster_status(folder: File, *, run: str | None = None) -> ClusterStatus:
    """Ask the voters for the cluster's status. If none answers, read it from the node's `folder`.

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
