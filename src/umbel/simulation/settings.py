"""A simulation's options, together with the app, the fleet and the machine that they refer to."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import user_path
from umbel.flower.app.project import Project, RunConfig, read_project
from umbel.rounds.options import NEVER
from umbel.runs.observer import Observer
from umbel.simulation.options import SimulationOptions
from umbel.units import format_bytes, format_count

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet


class PickledApps(NamedTuple):
    """A ServerApp and a ClientApp, on their way from the caller to the engine."""

    skeleton: bytes
    buffers: list[bytearray]
    lines_of_cells: dict[str, list[str]]
    """The source that is in no file, for tracebacks."""
    settings_in_modules: dict[str, str]
    """The caller's values of the plain variables in its own modules."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulationSettings:
    """All that the engine needs to know. It is pickled for the engine's process."""

    options: SimulationOptions
    project: Project
    fleet: "Fleet | None"
    """Scaled to `clients`."""
    clients: int
    cores: int
    memory_bytes: int
    """The budget on this machine."""
    runs_on_ray: int = 1
    """How many runs divide each machine of the Ray cluster between them."""
    pickled_apps: PickledApps | None = None
    sources: Mapping[str, str] | None = None
    """The hashes of the app's code, by name, unless it is a folder's."""
    arguments: RunConfig | None = None
    """A script's arguments, or the settings in the variables of apps that are objects."""

    @property
    def is_script(self) -> bool:
        """Whether a script has asked for this simulation."""
        return self.sources is not None and self.pickled_apps is None


def resolve_settings(
    options: SimulationOptions, project: Project | None = None, *, needs_clients: bool = True
) -> SimulationSettings:
    """Read the app and the fleet, look at the machine, and check that the options suit them.

    `project` stands in for that of `options.app`. Without `needs_clients`, their number may be
    left for a script to give.
    """
    if sys.platform == "win32":  # a simulation forks
        raise InputError("umbel simulate needs Linux or macOS; on Windows, run it in WSL 2")
    from umbel.profiling.machine import usable_cores

    if needs_clients and options.clients is None and options.fleet is None:
        raise InputError("say how many clients there are: give --clients, or a --fleet")
    fleet = _read_fleet(options)
    if options.uses_ray:
        require("ray", "ray")
    if options.tensorboard:
        require("tensorboard", "tensorboardX")
    project = project or read_project(user_path(options.app or "", "APP"), options.run_config)
    # The caller's own objects stay here, since the engine may be unable to unpickle them.
    fleet_path = None if options.fleet is None else os.fspath(options.fleet)
    given = {field.name: getattr(options, field.name) for field in fields(SimulationOptions)}
    given |= {"app": project.directory, "fleet": fleet_path, "run_config": None, "observer": None}
    settings = SimulationSettings(
        options=SimulationOptions(**given),
        project=project,
        fleet=fleet,
        clients=fleet.size if fleet else options.clients or 0,
        cores=usable_cores(),
        memory_bytes=_memory_budget(options),
    )
    if settings.clients and (options.clients_per_round or 0) > settings.clients:
        clients = format_count(settings.clients, "client")
        raise InputError(f"--clients-per-round is more than the run's {clients}; lower it")
    _check_against_fleet(options, fleet)
    if options.ray_address is None:
        _check_against_machine(settings)
    return settings


def _read_fleet(options: SimulationOptions) -> "Fleet | None":
    if options.fleet is None:
        return None
    from umbel.fleet.file import read_fleet

    fleet = read_fleet(Path(options.fleet), options.unit)
    return fleet.scaled_to(options.clients or fleet.size)


def _memory_budget(options: SimulationOptions) -> int:
    from umbel.profiling.machine import DEFAULT_SHARE_OF_MEMORY, usable_memory_bytes

    free_bytes = usable_memory_bytes()
    if options.memory is None:
        return int(free_bytes * DEFAULT_SHARE_OF_MEMORY)
    if options.memory <= free_bytes or options.ray_address is not None:
        return options.memory
    text = f"--memory is more than is free; using {format_bytes(free_bytes)}\n"
    (options.observer or Observer()).printed(text)
    return free_bytes


def _check_against_fleet(options: SimulationOptions, fleet: "Fleet | None") -> None:
    if fleet is None:
        return
    if not fleet.changes and options.move_above not in (None, NEVER):
        raise InputError(
            f"--move-above has no use, since a server outside {options.fleet} aggregates"
        )
    if options.example_time is not None and not fleet.needs_calibration:
        raise InputError(
            "--example-time has no use, since the fleet gives each device's compute time"
        )
    if options.example_time is None and fleet.needs_calibration and not options.profiling:
        raise InputError(
            "with --no-profiling, this machine's speed is not measured; give --example-time"
        )


def _check_against_machine(settings: SimulationSettings) -> None:
    cpus, memory = settings.options.client_cpus, settings.options.client_memory
    if cpus and cpus > settings.cores:
        cores = format_count(settings.cores, "core")
        raise InputError(f"--client-cpus is {cpus:g}, but this run has {cores}; lower it")
    if memory and memory > settings.memory_bytes:
        raise InputError(
            f"--client-memory is {format_bytes(memory)}, but the whole budget is "
            f"{format_bytes(settings.memory_bytes)}; lower it, or raise --memory"
        )
