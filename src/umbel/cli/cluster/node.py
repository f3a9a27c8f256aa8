"""`umbel node`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli import options
from umbel.cli.text import print_json, printable, short_path
from umbel.simulation.result import NO_WEIGHTS
from umbel.units import format_count


def node_command(
    folder: Annotated[Path, Argument(hidden=True)],
    app: Annotated[
        Path, Option("--app", metavar="APP", help="This node's copy of the Flower app.")
    ],
    run_config: options.RunConfig = None,
    node_config: Annotated[
        list[str] | None,
        Option(
            metavar="PAIRS", help="What this node's ClientApp is told, such as its data's path."
        ),
    ] = None,
    run: Annotated[str, Option(metavar="NAME", help="A new name trains anew.")] = "default",
    retry: Annotated[
        bool, Option("--retry", help="Go on although the run has failed, or its code has changed.")
    ] = False,
    seed: options.NodeSeed = None,
    no_seed: options.NoSeed = False,
    threads: options.Threads = 1,
    no_screening: options.NoScreening = False,
    select: options.NodeSelect = None,
    score: options.Score = None,
    max_latency: options.MaxLatency = None,
    deadline: options.Deadline = None,
    over_select: options.OverSelect = None,
    move_above: options.MoveAbove = None,
    no_aggregator_training: Annotated[
        bool, Option("--no-aggregator-training", help="Do not call the aggregator's own client.")
    ] = False,
    wait_for_all: Annotated[
        str, Option(metavar="TIME", help="How long the first round waits for all nodes.")
    ] = "30s",
    linger: Annotated[
        str, Option(metavar="TIME", help="How long a voter stays after the end, for absent nodes.")
    ] = "20s",
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Run a Flower app, unchanged, as one node of a cluster.

    FOLDER is this node's, from `umbel cluster init`. Give every node the same app, run config and
    seed, and every voter the same rules for selection.

    \b
    Example:
      umbel node pi-1 --app my-app --node-config 'data="/mnt/sensors"'
    """
    from umbel.cli.cluster.node_display import NodeDisplay

    options.refuse_both_seeds(seed, no_seed)
    weights = umbel.run_node(
        folder,
        app,
        run_config=run_config,
        node_config=node_config,
        run=run,
        retry=retry,
        seed=seed,
        threads=threads,
        screening=not no_screening,
        select=select,
        score=score,
        max_latency=max_latency,
        deadline=deadline,
        over_select=over_select,
        move_above=move_above,
        aggregator_trains=not no_aggregator_training,
        wait_for_all=wait_for_all,
        linger=linger,
        verbose=verbose,
        observer=NodeDisplay(),
    )
    if as_json:
        print_json(weights)
        return
    print(f"The run is complete, after {format_count(weights.round, 'round')}.")
    if weights.path and weights.weights_sha256:
        print(
            printable(f"Weights: {short_path(weights.path)}, SHA-256 {weights.weights_sha256[:16]}")
        )
    else:
        print(f"note: {NO_WEIGHTS}")
