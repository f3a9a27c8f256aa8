"""`umbel.run_node`. It imports late, so that `umbel --help` stays quick."""

import sys

from umbel.cluster.options import NodeOptions
from umbel.cluster.results import Weights
from umbel.errors import InputError
from umbel.files import user_path
from umbel.options import takes_options
from umbel.runs.observer import Observer


@takes_options(NodeOptions)
def run_node(options: NodeOptions) -> Weights:
    """Be one node of a cluster until the run is complete, and return its final weights.

    With `stay`, this never returns: the node takes part in one run after another until it is
    interrupted.

    The app runs in processes of its own, which print to standard error. A time is a number of
    seconds, or text such as "200ms". A `score` with no `select` selects by utility.

    Args:
        folder: This node's folder, which `init_cluster` wrote.
        app: This node's copy of the folder with the app's `pyproject.toml`.
        {options}
        observer: Is told of rounds, notices and failures.

    Raises:
        InputError: A file or a setting is wrong, or differs from the other nodes'.
        RunError: The ServerApp failed, on whichever node, or this node was revoked or renewed.
    """
    if sys.platform == "win32":
        raise InputError("umbel node needs Linux or macOS; on Windows, run it in WSL 2")
    from umbel.cluster.lifecycle import run_until_ended
    from umbel.cluster.membership.node_folder import NodeFolder

    folder = NodeFolder(user_path(options.folder, "the node"))
    return run_until_ended(folder, options, options.observer or Observer())
