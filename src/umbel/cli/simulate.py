"""`umbel simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from umbel.runs.folder import to_json
from umbel.simulation.api import simulate


def simulate_command(
    app: Annotated[Path, Argument(hidden=True)],
    clients: Annotated[int, Option(metavar="N", help="How many clients there are.")],
    run_config: Annotated[
        list[str] | None,
        Option(metavar="PAIRS", help="Changes to the app's run config, or a TOML file of them."),
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="The same seed gives the same weights.")] = 0,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="The most clients at once.  [default: as many as fit]"),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The budget of all processes.  [default: 90% of what is free]"),
    ] = None,
    threads: Annotated[
        int, Option(metavar="N", help="Threads for each client. It changes the rounding.")
    ] = 1,
    client_cpus: Annotated[
        float | None,
        Option(metavar="CORES", help="Cores to set aside for a client.  [default: as measured]"),
    ] = None,
    client_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory to set aside for a client.  [default: as measured]"),
    ] = None,
    profiles: Annotated[
        Path | None, Option(metavar="RUN", help="Start from what an earlier run measured.")
    ] = None,
    no_profiling: Annotated[
        bool, Option("--no-profiling", help="Measure nothing, and take clients in order.")
    ] = False,
    out: Annotated[
        Path | None,
        Option(metavar="RUN", help="A new folder.  [default: under umbel-runs/]"),
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show Flower's own log too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Run a Flower app, unchanged, on simulated clients.

    APP is the folder with the app's pyproject.toml.

    \b
    Example:
      umbel simulate my-app --clients 1000 --run-config 'rounds=5' --memory 3GB
    """
    # Rich is slow to import.
    from umbel.cli.display import Display
    from umbel.cli.tables import print_summary

    with Display() as display:
        result = simulate(
            app,
            clients,
            run_config=run_config,
            seed=seed,
            workers=workers,
            memory=memory,
            threads=threads,
            client_cpus=client_cpus,
            client_memory=client_memory,
            profiling=not no_profiling,
            profiles=profiles,
            out=out,
            verbose=verbose,
            observer=display,
        )
    if as_json:
        print(to_json(asdict(result)))
    else:
        print_summary(result)
