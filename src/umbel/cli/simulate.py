"""`umbel simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from umbel.cli import options
from umbel.cli.fleet import UnitOption
from umbel.runs.folder import to_json
from umbel.simulation.api import simulate


def simulate_command(
    app: Annotated[Path, Argument(hidden=True)],
    clients: Annotated[
        int | None, Option(metavar="N", help="How many clients there are.  [default: the fleet's]")
    ] = None,
    run_config: options.RunConfig = None,
    seed: options.Seed = 0,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="The most clients at once.  [default: as many as fit]"),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The budget of all processes.  [default: 90% of what is free]"),
    ] = None,
    threads: options.Threads = 1,
    client_cpus: Annotated[
        float | None,
        Option(metavar="CORES", help="Cores to set aside for a client.  [default: as measured]"),
    ] = None,
    client_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory to set aside for a client.  [default: as measured]"),
    ] = None,
    vram: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most to take of each GPU.  [default: what is free]"),
    ] = None,
    client_vram: Annotated[
        str | None,
        Option(metavar="SIZE", help="VRAM to set aside for a client.  [default: as measured]"),
    ] = None,
    backend: Annotated[
        str | None,
        Option(metavar="NAME", help="Where clients run: local or ray.  [default: local]"),
    ] = None,
    ray_address: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="A Ray head, or auto.  [default: a private cluster]"),
    ] = None,
    no_batching: Annotated[
        bool, Option("--no-batching", help="Train the clients of a batched app one by one.")
    ] = False,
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
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out from its last checkpoint.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Resume despite changed code, or state that was not saved.")
    ] = False,
    no_checkpoints: Annotated[
        bool, Option("--no-checkpoints", help="Save only the final weights.")
    ] = False,
    no_screening: options.NoScreening = False,
    fleet: Annotated[
        Path | None,
        Option(metavar="FILE", help="Time the run on a fleet file, a latency matrix or a preset."),
    ] = None,
    unit: UnitOption = None,
    example_time: Annotated[
        str | None,
        Option(metavar="TIME", help="An example's time at speed 1.  [default: as measured here]"),
    ] = None,
    select: Annotated[
        str, Option(metavar="POLICY", help="Which clients train: random, latency or utility.")
    ] = "random",
    score: options.Score = None,
    max_latency: options.MaxLatency = None,
    deadline: options.Deadline = None,
    over_select: options.OverSelect = None,
    move_above: options.MoveAbove = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Run a Flower app, unchanged, on simulated clients.

    APP is the folder with the app's pyproject.toml.

    \b
    Example:
      umbel simulate my-app --clients 1000 --run-config 'rounds=5' --memory 3GB
      umbel simulate my-app --fleet phones --select utility --deadline auto
      umbel simulate my-app --clients 100 --out night --resume
      umbel simulate my-app --clients 10000 --backend ray --ray-address auto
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
            vram=vram,
            client_vram=client_vram,
            backend=backend,
            ray_address=ray_address,
            batching=not no_batching,
            profiling=not no_profiling,
            profiles=profiles,
            out=out,
            resume=resume,
            force=force,
            checkpoints=not no_checkpoints,
            screening=not no_screening,
            fleet=fleet,
            unit=unit,
            example_time=example_time,
            select=select,
            score=score,
            max_latency=max_latency,
            deadline=deadline,
            over_select=over_select,
            move_above=move_above,
            verbose=verbose,
            observer=display,
        )
    if as_json:
        print(to_json(asdict(result)))
    else:
        print_summary(result)
