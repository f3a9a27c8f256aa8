"""`umbel.run`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.flower.app.project import project_of_objects
from umbel.options import takes_options
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.options import SimulationOptions
from umbel.simulation.result import Simulation
from umbel.simulation.scripts.messages import ScriptCommand
from umbel.simulation.settings import resolve_settings


@dataclass(frozen=True)
class _CommandLine:
    script: File
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class ScriptOptions(SimulationOptions, _CommandLine):
    """The options of a simulation, with a script in place of the app."""

    app: None = field(default=None, init=False)
    is_module: bool = field(default=False, kw_only=True)


@takes_options(ScriptOptions)
def run(options: ScriptOptions) -> tuple[Simulation, ...]:
    """Run a script, unchanged, and have Umbel run each simulation that it asks Flower for.

    The first simulation is kept in the run folder, and the others in `simulation-2` and so on
    inside it. They are returned in that order.

    Args:
        script: The Python file.
        arguments: The script's own arguments.
        is_module: Whether `script` is the name of a module instead, as after `python -m`.
        {options}
        observer: Is told of progress, failures and the script's output.

    Raises:
        InputError: A file or a setting is wrong, or the script has started no simulation.
        RunError: The script or one of its simulations has failed.
    """
    command = _command_of(options)
    project = project_of_objects(command.name, command.import_root, options.run_config)
    settings = resolve_settings(options, project, needs_clients=False)
    from umbel.simulation.scripts.supervisor import ScriptSupervisor  # it needs POSIX

    with RunFolder.claim(settings.options.out, project.name, resume=options.resume) as (
        folder,
        claim,
    ):
        observer = options.observer or Observer()
        return ScriptSupervisor(command, settings, folder, claim, observer).run()


def _command_of(options: ScriptOptions) -> ScriptCommand:
    if isinstance(options.arguments, str):
        raise InputError("arguments is one text; give a list of them, as in ['--rounds', '5']")
    arguments = tuple(map(str, options.arguments))
    if options.is_module:
        module = str(options.script)
        if not all(re.fullmatch(r"[\w-]+", part) for part in module.split(".")):
            raise InputError(f'-m is "{module}"; give the name of a module, such as fedprox.main')
        return ScriptCommand(module, arguments, Path.cwd(), is_module=True)
    path = user_path(options.script, "SCRIPT")
    if not path.is_file():
        hint = "for an app's folder, use `umbel simulate`" if path.is_dir() else "give a script"
        raise InputError(f"{path} is not a file; {hint}, or for a module, `umbel run -m`")
    return ScriptCommand(str(path.absolute()), arguments, path.resolve().parent, is_module=False)
