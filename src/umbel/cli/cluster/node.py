"""`umbel node`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import umbel
from umbel.cli.flags import with_flags
from umbel.cli.options import Json
from umbel.cli.text import print_json, printable, short_path
from umbel.cluster.options import NodeOptions
from umbel.errors import InputError
from umbel.simulation.result import NO_WEIGHTS
from umbel.units import format_count

NoSeed = Annotated[
    bool, Option("--no-seed", help="Take all randomness from the system. This is the default.")
]


def refuse_both_seeds(seed: int | None, no_seed: bool) -> None:
    """`--no-seed` only names the default, but it must not be overruled in silence."""
    if no_seed and seed is not None:
        raise InputError("--seed has no use with --no-seed; leave out one of them")


@with_flags(NodeOptions)
def node_command(
    folder: Annotated[Path, Argument(hidden=True)],
    app: Annotated[
        Path, Option("--app", metavar="APP", help="This node's copy of the Flower app.")
    ],
    *,
    no_seed: NoSeed = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run a Flower app, unchanged, as one node of a cluster.

    FOLDER is this node's, from `umbel cluster init`. Give every node the same app, run config and
    seed, and every voter the same rules for selection.

    \b
    Example:
      umbel node pi-1 --app my-app --node-config 'data="/mnt/sensors"'
    """
    from umbel.cli.cluster.node_display import NodeDisplay
    from umbel.cli.simulate.tables import target_line

    refuse_both_seeds(options["seed"], no_seed)
    weights = umbel.run_node(folder, app, observer=NodeDisplay(), **options)
    if as_json:
        print_json(weights)
        return
    print(f"The run is complete, after {format_count(weights.round, 'round')}.")
    if weights.reached or options["target"]:
        print(printable(f"Target: {target_line(weights.reached)}"))
    if weights.path and weights.weights_sha256:
        print(
            printable(f"Weights: {short_path(weights.path)}, SHA-256 {weights.weights_sha256[:16]}")
        )
    else:
        print(f"note: {NO_WEIGHTS}")
