"""`umbel.simulate`."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from umbel.errors import InputError
from umbel.flower.app.project import project_of_objects
from umbel.options import takes_options
from umbel.runs.events import Notice, Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runs.target import reached_in
from umbel.runs.tensorboard import with_tensorboard
from umbel.simulation.manifest import manifest_of
from umbel.simulation.notebook.progress import default_observer
from umbel.simulation.options import SimulationOptions
from umbel.simulation.redo import ResumePoint
from umbel.simulation.result import EngineResult, Simulation
from umbel.simulation.resuming import prepare_to_resume, read_finished_run
from umbel.simulation.settings import SimulationSettings, resolve_settings

if TYPE_CHECKING:
    from umbel.simulation.engine_process import EngineLauncher


@dataclass(frozen=True, kw_only=True)
class AppOptions(SimulationOptions):
    """The options of a simulation whose app may be given as objects."""

    server_app: Callable[..., object] | None = None
    client_app: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [value is not None for value in (self.app, self.server_app, self.client_app)]
        if given not in ([True, False, False], [False, True, True]):
            raise InputError("give either the folder of an app, or both server_app and client_app")


@takes_options(AppOptions)
def simulate(options: AppOptions) -> Simulation:
    """Run a Flower app, unchanged, on simulated clients.

    The app runs in processes of its own, and is never imported into the caller's. A size or a time
    is a number of bytes or seconds, or text such as "3GB" or "200ms". `run_config` may also be a
    mapping, or a list of texts.

    Args:
        app: The folder with the app's `pyproject.toml`.
        server_app: In place of `app`, a `ServerApp` from a notebook or a script. It runs on copies
            of the variables that it uses, and at the end its changes are made to the caller's.
        client_app: The `ClientApp` that goes with it.
        {options}
        observer: Is told of progress, failures and the app's output.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The ServerApp failed, the model was ruined, or nothing was trained.
    """
    began = time.monotonic()
    settings = _settings_of_objects(options) if options.app is None else resolve_settings(options)
    with nullcontext(options.observer) if options.observer else default_observer() as display:
        folder, rounds, result = run_settings(settings, display)
    if result.changed_variables:
        from umbel.simulation.objects import restore_changes

        restore_changes(options.server_app, result.changed_variables, display)
    return simulation_of(settings, folder, rounds, result, time.monotonic() - began)


def run_settings(
    settings: SimulationSettings, display: Observer, launcher: "EngineLauncher | None" = None
) -> tuple[RunFolder, tuple[Round, ...], EngineResult]:
    """Start or resume the simulation that these settings describe, and bring it to its end."""
    from umbel.simulation.supervisor import supervise  # it needs POSIX, which is now certain

    options, name = settings.options, settings.project.name
    with (
        RunFolder.claim(options.out, name, resume=options.resume) as (folder, claim),
        with_tensorboard(folder, display, enabled=options.tensorboard) as observer,
    ):
        resume_point = prepare_folder(folder, settings)
        if resume_point.is_done:
            observer.noticed(*resume_point.notices)
            return folder, *read_finished_run(folder)
        return folder, *supervise(settings, folder, claim, observer, resume_point, launcher)


def _settings_of_objects(options: AppOptions) -> SimulationSettings:
    from umbel.simulation.objects import pickle_apps

    pickled, sources, arguments = pickle_apps(options.server_app, options.client_app)
    project = project_of_objects("app", Path.cwd(), options.run_config)
    return replace(
        resolve_settings(options, project),
        pickled_apps=pickled,
        sources=sources,
        arguments=arguments,
    )


def simulation_of(
    settings: SimulationSettings,
    folder: RunFolder,
    rounds: tuple[Round, ...],
    result: EngineResult,
    wall_seconds: float,
) -> Simulation:
    """Put together what a finished run returns."""
    simulated_seconds = math.fsum(finished.simulated_seconds or 0 for finished in rounds)
    return Simulation(
        rounds=rounds,
        weights_sha256=result.weights_sha256,
        wall_seconds=wall_seconds,
        folder=folder.path,
        workers=result.workers,
        calls=result.calls,
        simulated_seconds=simulated_seconds if settings.fleet else None,
        reached=reached_in(settings.options.target, rounds, folder.path),
    )


def prepare_folder(folder: RunFolder, settings: SimulationSettings) -> ResumePoint:
    """Write a new run's manifest, or get the run that the folder holds ready to go on."""
    manifest = manifest_of(settings)
    if not folder.is_blank:
        # A script or a notebook needs the server's objects as the rounds have left them.
        reruns = settings.sources is not None
        return prepare_to_resume(folder, manifest, force=settings.options.force, reruns=reruns)
    folder.write_manifest(manifest)
    notes = list(settings.fleet.remarks if settings.fleet else ())
    if settings.options.resume:
        notes.append(f"{folder.path} holds no run to resume, so a new one starts")
    return ResumePoint(notices=tuple(Notice(round=0, text=t, is_warning=False) for t in notes))
