"""The public functions that create, change and inspect a cluster.

They import late, so that `umbel --help` stays quick.
"""

import os
from collections.abc import Iterable, Mapping, Sequence

from umbel.cluster.results import ClusterNode, ClusterStatus, RosterChange, Weights
from umbel.errors import InputError
from umbel.files import File, user_path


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
