"""`umbel.simulate`."""

import math
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import user_path
from umbel.flower.app.project import Overrides, read_project
from umbel.rounds.options import read_rules
from umbel.runs.events import Notice
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.manifest import describe
from umbel.simulation.result import Simulation
from umbel.simulation.resuming import Resumption, prepare_to_resume, recall
from umbel.simulation.settings import MAX_CLIENTS, SimulationSettings
from umbel.units import (
    format_bytes,
    format_count,
    parse_bytes,
    parse_choice,
    parse_seconds,
    whole_number,
)

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet

NEEDLESS_EXAMPLE_TIME = (
    "--example-time has no use, since the fleet gives each device's compute time"
)
_ADDRESS = re.compile(r"([\w.-]+|\[[\w:.]+\]):(?P<port>[0-9]{1,5})")


def simulate(
    app: str | os.PathLike[str],
    clients: int | None = None,
    *,
    run_config: Overrides | None = None,
    seed: int = 0,
    workers: int | None = None,
    memory: int | str | None = None,
    threads: int = 1,
    client_cpus: float | None = None,
    client_memory: int | str | None = None,
    vram: int | str | None = None,
    client_vram: int | str | None = None,
    backend: str | None = None,
    ray_address: str | None = None,
    batching: bool = True,
    profiling: bool = True,
    profiles: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    checkpoints: bool = True,
    screening: bool = True,
    fleet: str | os.PathLike[str] | None = None,
    unit: str | None = None,
    example_time: float | str | None = None,
    select: str = "random",
    score: str | None = None,
    max_latency: float | str | None = None,
    deadline: float | str | None = None,
    over_select: float | str | None = None,
    move_above: float | str | None = None,
    verbose: bool = False,
    observer: Observer | None = None,
) -> Simulation:
    """Run a Flower app, unchanged, on simulated clients.

    The app runs in processes of its own. It is never imported into the caller's.

    Args:
        app: The folder with the app's `pyproject.toml`.
        clients: How many nodes there are. Node i has `partition-id` i. By default, the fleet's.
        run_config: Changes to the app's run config: a mapping, text such as `rounds=3 name="x"`,
            a TOML file, or a list of such texts.
        seed: The same seed gives the same weights.
        workers: The most clients that run at once. By default, as many as fit.
        memory: The budget of the whole process tree, such as "3GB". By default, 90% of what is
            free.
        threads: The threads that each client computes with. It changes the rounding.
        client_cpus: The cores to set aside for a client, in place of the measured figure.
        client_memory: The memory to set aside for a client, in place of the measured figure.
        vram: The most to plan with on each GPU. By default, what others leave free.
        client_vram: The VRAM to set aside for a client, in place of the measured figure.
        backend: "local" or "ray". On Ray, `workers` and `memory` hold for each machine.
        ray_address: The head of a Ray cluster, as "host:port" or "auto". Without one, the Ray
            backend starts a private cluster on this machine.
        batching: Whether the clients of an app that uses `umbel.batched` are trained together.
        profiling: Whether to measure clients at all.
        profiles: An earlier run's folder, to start from what it measured.
        out: A new or empty folder for the run. By default, a new one under `umbel-runs/`.
        resume: Go on with the run in `out` from its last checkpoint, or start it if there is none.
        force: Resume although the app's code has changed, or some state could not be saved.
        checkpoints: Whether to commit each round.
        screening: Whether to drop the replies that would ruin the model, and to end a ruined run.
        fleet: A fleet file, a latency matrix or a preset, on which the run is timed.
        unit: "ms" or "s", for a latency matrix that does not say. By default it is inferred.
        example_time: What an example takes on a device of speed 1, such as "2ms". By default,
            what it takes on this machine.
        select: Which clients train: "random", "latency" or "utility".
        score: For "utility", a function of the app that scores a `Candidate`, as "module:name".
        max_latency: Nodes whose round trip to the aggregator is longer do not train.
        deadline: How long the aggregator waits for replies, or "auto".
        over_select: The share of further clients to ask, such as "30%". The slowest are dropped.
        move_above: The mean latency above which the aggregator's role moves, or "never". By
            default `max_latency`, or else 200 ms.
        verbose: Whether to show Flower's own log.
        observer: Is told of progress, failures and the app's output.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The ServerApp failed, the model was ruined, or nothing was trained.
    """
    began = time.monotonic()
    refuse_windows()
    # These need POSIX, and `umbel --help` has no use for them.
    from umbel.profiling.machine import usable_cores
    from umbel.simulation.supervisor import supervise

    rules = read_rules(
        select=select,
        score=score,
        max_latency=max_latency,
        deadline=deadline,
        over_select=over_select,
        move_above=move_above,
        screening=screening,
    )
    timed = {
        "--select latency": select if select == "latency" else None,
        "--max-latency": max_latency,
        "--deadline": deadline,
        "--over-select": over_select,
        "--move-above": move_above,
        "--example-time": example_time,
        "--unit": unit,
    }
    for flag, value in timed.items():
        if fleet is None and value is not None:
            raise InputError(f"{flag} needs simulated devices; add --fleet, as in --fleet phones")
    clients, devices = clients_and_fleet(clients, fleet, unit)
    if devices and not devices.changes and move_above not in (None, "never"):
        raise InputError(f"--move-above has no use, since a server outside {fleet} aggregates")
    observer = observer or Observer()
    backend = _backend(backend, ray_address)
    cores, is_here = usable_cores(), ray_address is None
    memory_bytes = _budget(memory, observer, is_here=is_here)
    settings = SimulationSettings(
        project=read_project(user_path(app, "APP"), run_config),
        clients=clients,
        seed=whole_number(seed, "--seed", least=0),
        threads=whole_number(threads, "--threads", most=1024),
        workers=None if workers is None else whole_number(workers, "--workers"),
        cores=cores,
        memory_bytes=memory_bytes,
        memory_is_given=memory is not None,
        client_cpus=_client_cpus(client_cpus, cores if is_here else None),
        client_memory_bytes=_client_memory(client_memory, memory_bytes if is_here else None),
        vram_bytes=None if vram is None else parse_bytes(vram, "--vram"),
        client_vram_bytes=None
        if client_vram is None
        else parse_bytes(client_vram, "--client-vram"),
        backend=backend,
        ray_address=ray_address,
        batching=batching,
        profiling=profiling,
        profiles=None
        if profiles is None
        else RunFolder.open(user_path(profiles, "--profiles")).path,
        verbose=verbose,
        fleet=devices,
        example_time=parse_example_time(example_time),
        rules=rules,
        checkpoints=checkpoints,
        resume=resume,
    )
    _refuse_conflicts(settings, has_out=out is not None, force=force)
    path = None if out is None else user_path(out, "--out")
    with RunFolder.claim(path, settings.project.name, resume=resume) as (folder, claim):
        resumption = _prepare(folder, settings, force=force)
        if resumption.is_done:
            observer.noticed(*resumption.notices)
            rounds, closing = recall(folder)
        else:
            rounds, closing = supervise(settings, folder, claim, observer, resumption)
    return Simulation(
        rounds=rounds,
        weights_sha256=closing.weights_sha256,
        wall_seconds=time.monotonic() - began,
        folder=folder.path,
        workers=closing.workers,
        calls=closing.calls,
        simulated_seconds=math.fsum(r.simulated_seconds or 0 for r in rounds) if devices else None,
    )


def refuse_windows() -> None:
    """A simulation forks."""
    if sys.platform == "win32":
        raise InputError("umbel simulate needs Linux or macOS; on Windows, run it in WSL 2")


def parse_example_time(given: float | str | None) -> float | None:
    """None leaves it to a calibration."""
    return None if given is None else parse_seconds(given, "--example-time", allow_zero=True)


def clients_and_fleet(
    clients: int | None, file: str | os.PathLike[str] | None, unit: str | None
) -> "tuple[int, Fleet | None]":
    """How many clients there are, and the fleet scaled to that many."""
    if clients is not None:
        clients = whole_number(clients, "--clients", most=MAX_CLIENTS)
    if file is None:
        if clients is None:
            raise InputError("say how many clients there are: give --clients, or a --fleet")
        return clients, None
    from umbel.fleet.file import read_fleet

    fleet = read_fleet(Path(file), unit)
    return clients or fleet.size, fleet.scaled_to(clients or fleet.size)


def _refuse_conflicts(settings: SimulationSettings, *, has_out: bool, force: bool) -> None:
    calibrates = settings.fleet and settings.fleet.needs_calibration
    conflicts = {
        "--profiles has no use with --no-profiling; leave out one of them": (
            settings.profiles and not settings.profiling
        ),
        "--client-vram is more than --vram; lower it": (
            (settings.client_vram_bytes or 0) > (settings.vram_bytes or math.inf)
        ),
        "--resume needs --out, with the folder of the run": settings.resume and not has_out,
        "--resume has no use with --no-checkpoints; leave out one of them": (
            settings.resume and not settings.checkpoints
        ),
        "--force has no use without --resume; a run never overwrites another": (
            force and not settings.resume
        ),
        "with --no-profiling, this machine's speed is not measured; give --example-time": (
            calibrates and not settings.profiling and settings.example_time is None
        ),
        NEEDLESS_EXAMPLE_TIME: (not calibrates and settings.example_time is not None),
    }
    for message, applies in conflicts.items():
        if applies:
            raise InputError(message)


def _prepare(folder: RunFolder, settings: SimulationSettings, *, force: bool) -> Resumption:
    manifest = describe(settings)
    if not folder.is_blank:
        return prepare_to_resume(folder, manifest, force=force)
    folder.describe(manifest)
    notes = list(settings.fleet.remarks if settings.fleet else ())
    notes += [f"{folder.path} holds no run to resume, so a new one starts"] * settings.resume
    return Resumption(notices=tuple(Notice(round=0, text=t, is_warning=False) for t in notes))


def _backend(name: str | None, address: str | None) -> str:
    default = "local" if address is None else "ray"
    name = parse_choice(default if name is None else name, "--backend", ("local", "ray"))
    if address is not None:
        if name == "local":
            raise InputError("--ray-address has no use with --backend local; leave out one of them")
        match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
        if address != "auto" and not (match and 0 < int(match["port"]) < 1 << 16):
            raise InputError(
                f'--ray-address is {address!r}; give "auto", or the head as HOST:PORT, such as '
                "10.0.0.1:6379, and run Umbel on one of the cluster's machines"
            )
    if name == "ray":
        require("ray", "ray")
    return name


def _budget(memory: int | str | None, observer: Observer, *, is_here: bool) -> int:
    from umbel.profiling.machine import DEFAULT_SHARE_OF_MEMORY, usable_memory_bytes

    free_bytes = usable_memory_bytes()
    if memory is None:
        return int(free_bytes * DEFAULT_SHARE_OF_MEMORY)
    if (memory_bytes := parse_bytes(memory, "--memory")) > free_bytes and is_here:
        observer.printed(f"--memory is more than is free; using {format_bytes(free_bytes)}\n")
        return free_bytes
    return memory_bytes


def _client_cpus(cpus: float | None, cores: int | None) -> float | None:
    if cpus is not None and not (isinstance(cpus, int | float) and 0 < cpus < math.inf):
        raise InputError(f"--client-cpus is {cpus!r}; give a number above zero, such as 0.5")
    if cpus is not None and cores and cpus > cores:
        raise InputError(
            f"--client-cpus is {cpus:g}, but this run has {format_count(cores, 'core')}; lower it"
        )
    return cpus


def _client_memory(size: int | str | None, budget_bytes: int | None) -> int | None:
    if size is None:
        return None
    count = parse_bytes(size, "--client-memory")
    if budget_bytes is not None and count > budget_bytes:
        raise InputError(
            f"--client-memory is {format_bytes(count)}, but the whole budget is "
            f"{format_bytes(budget_bytes)}; lower it, or raise --memory"
        )
    return count
