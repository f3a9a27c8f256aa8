"""`umbel.simulate`."""

import math
import time
from typing import TYPE_CHECKING

from umbel.options import takes_options
from umbel.runs.events import Notice
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runs.target import reached_in
from umbel.simulation.manifest import manifest_of
from umbel.simulation.options import SimulationOptions
from umbel.simulation.redo import ResumePoint
from umbel.simulation.result import Simulation
from umbel.simulation.resuming import prepare_to_resume, read_finished_run
from umbel.simulation.settings import SimulationSettings, resolve_settings

if TYPE_CHECKING:
    from umbel.simulation.engine_process import EngineLauncher


@takes_options(SimulationOptions)
def simulate(options: SimulationOptions) -> Simulation:
    """Run a Flower app, unchanged, on simulated clients.

    The app runs in processes of its own, and is never imported into the caller's. A size or a time
    is a number of bytes or seconds, or text such as "3GB" or "200ms". `run_config` may also be a
    mapping, or a list of texts.

    Args:
        app: The folder with the app's `pyproject.toml`.
        {options}
        observer: Is told of progress, failures and the app's output.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: The ServerApp failed, the model was ruined, or nothing was trained.
    """
    return run_settings(resolve_settings(options), options.observer or Observer())


def run_settings(
    settings: SimulationSettings, observer: Observer, launcher: "EngineLauncher | None" = None
) -> Simulation:
    """Start or resume the simulation that these settings describe."""
    began, options = time.monotonic(), settings.options
    from umbel.simulation.supervisor import supervise  # it needs POSIX, which is now certain

    name = settings.project.name
    with RunFolder.claim(options.out, name, resume=options.resume) as (folder, claim):
        resume_point = _prepare_folder(folder, settings)
        if resume_point.is_done:
            observer.noticed(*resume_point.notices)
            rounds, result = read_finished_run(folder)
        else:
            rounds, result = supervise(settings, folder, claim, observer, resume_point, launcher)
    simulated_seconds = math.fsum(finished.simulated_seconds or 0 for finished in rounds)
    return Simulation(
        rounds=rounds,
        weights_sha256=result.weights_sha256,
        wall_seconds=time.monotonic() - began,
        folder=folder.path,
        workers=result.workers,
        calls=result.calls,
        simulated_seconds=simulated_seconds if settings.fleet else None,
        reached=reached_in(options.target, rounds, folder.path),
    )


def _prepare_folder(folder: RunFolder, settings: SimulationSettings) -> ResumePoint:
    """Write a new run's manifest, or get the run that the folder holds ready to go on."""
    manifest = manifest_of(settings)
    if not folder.is_blank:
        return prepare_to_resume(folder, manifest, force=settings.options.force)
    folder.write_manifest(manifest)
    notes = list(settings.fleet.remarks if settings.fleet else ())
    if settings.options.resume:
        notes.append(f"{folder.path} holds no run to resume, so a new one starts")
    return ResumePoint(notices=tuple(Notice(round=0, text=t, is_warning=False) for t in notes))
