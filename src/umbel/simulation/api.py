"""`umbel.simulate`."""

import math
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from umbel.errors import InputError
from umbel.flower.project import Overrides, read_project
from umbel.runs.folder import RunFolder
from umbel.simulation.observer import Observer
from umbel.simulation.result import Simulation
from umbel.simulation.settings import MOST_CLIENTS, Settings, whole_number
from umbel.units import format_bytes, format_count, parse_bytes

_DEFAULT_SHARE_OF_MEMORY = 0.9


def simulate(
    app: str | os.PathLike[str],
    clients: int,
    *,
    run_config: Overrides | None = None,
    seed: int = 0,
    workers: int | None = None,
    memory: int | str | None = None,
    threads: int = 1,
    client_cpus: float | None = None,
    client_memory: int | str | None = None,
    profiling: bool = True,
    profiles: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    observer: Observer | None = None,
) -> Simulation:
    """Run a Flower app, unchanged, on simulated clients.

    The app runs in processes of its own. It is never imported into the caller's.

    Args:
        app: The folder with the app's `pyproject.toml`.
        clients: How many nodes there are. Node i has `partition-id` i.
        run_config: Changes to the app's run config: a mapping, text such as `rounds=3 name="x"`,
            a TOML file, or a list of such texts.
        seed: The same seed gives the same weights.
        workers: The most clients that run at once. By default, as many as fit.
        memory: The budget of the whole process tree, such as "3GB". By default, 90% of what is
            free.
        threads: The threads that each client computes with. It changes the rounding.
        client_cpus: The cores to set aside for a client, in place of the measured figure.
        client_memory: The memory to set aside for a client, in place of the measured figure.
        profiling: Whether to measure clients at all.
        profiles: An earlier run's folder, to start from what it measured.
        out: A new or empty folder for the run. By default, a new one under `umbel-runs/`.
        verbose: Whether to show Flower's own log.
        observer: Is told of progress, failures and the app's output.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The ServerApp failed, or every client did.
    """
    began = time.monotonic()
    if sys.platform == "win32":
        raise InputError("umbel simulate needs Linux or macOS; on Windows, run it in WSL 2")
    # These need POSIX, and `umbel --help` has no use for them.
    from umbel.profiling.machine import usable_cores, usable_memory_bytes
    from umbel.simulation.supervisor import supervise

    observer = observer or Observer()
    cores, free_bytes = usable_cores(), usable_memory_bytes()
    memory_bytes = int(free_bytes * _DEFAULT_SHARE_OF_MEMORY)
    if memory is not None:
        memory_bytes = parse_bytes(memory, "--memory")
        if memory_bytes > free_bytes:
            observer.printed(f"--memory is more than is free; using {format_bytes(free_bytes)}\n")
            memory_bytes = free_bytes
    settings = Settings(
        project=read_project(Path(app).expanduser(), run_config),
        clients=whole_number(clients, "--clients", most=MOST_CLIENTS),
        seed=whole_number(seed, "--seed", least=0),
        threads=whole_number(threads, "--threads", most=1024),
        workers=None if workers is None else whole_number(workers, "--workers"),
        cores=cores,
        memory_bytes=memory_bytes,
        memory_is_given=memory is not None,
        client_cpus=_client_cpus(client_cpus, cores),
        client_memory_bytes=_client_memory(client_memory, memory_bytes),
        profiling=profiling,
        profiles=None if profiles is None else RunFolder.open(Path(profiles).expanduser()).path,
        verbose=verbose,
    )
    if profiles is not None and not profiling:
        raise InputError("--profiles has no use with --no-profiling; leave out one of them")
    folder = RunFolder.create(
        None if out is None else Path(out).expanduser(), settings.project.name, _manifest(settings)
    )
    rounds, closing = supervise(settings, folder, observer)
    return Simulation(
        rounds=rounds,
        weights_sha256=closing.weights_sha256,
        wall_seconds=time.monotonic() - began,
        folder=folder.path,
        workers=closing.workers,
        calls=closing.calls,
    )


def _client_cpus(cpus: float | None, cores: int) -> float | None:
    if cpus is not None and not (isinstance(cpus, int | float) and 0 < cpus < math.inf):
        raise InputError(f"--client-cpus is {cpus!r}; give a number above zero, such as 0.5")
    if cpus is not None and cpus > cores:
        raise InputError(
            f"--client-cpus is {cpus:g}, but this run has {format_count(cores, 'core')}; lower it"
        )
    return cpus


def _client_memory(size: int | str | None, budget_bytes: int) -> int | None:
    if size is None:
        return None
    if (count := parse_bytes(size, "--client-memory")) > budget_bytes:
        raise InputError(
            f"--client-memory is {format_bytes(count)}, but the whole budget is "
            f"{format_bytes(budget_bytes)}; lower it, or raise --memory"
        )
    return count


def _manifest(settings: Settings) -> dict[str, object]:
    from importlib.metadata import version

    fields = asdict(settings)
    return {
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "versions": {name: version(name) for name in ("umbel", "flwr")},
        "app": fields.pop("project"),
        "settings": fields,
    }
