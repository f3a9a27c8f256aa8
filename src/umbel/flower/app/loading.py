"""Imports an app's ServerApp and ClientApp, and explains why if that fails."""

import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from umbel.errors import InputError, RunError
from umbel.flower.app.project import Project
from umbel.flower.patches.internals import FLOWER_DIRECTORY, load_app

_App = TypeVar("_App", ClientApp, ServerApp)
_UMBEL_DIRECTORY = Path(__file__).parents[2]
_USES_OPTIMIZER = re.compile(rb"optim|torch\.func\b")


class _NoSuchNameError(Exception):
    pass


def load_client_app(project: Project) -> ClientApp:
    """Import the app's ClientApp."""
    return _load(project, project.client_app, ClientApp)


def load_server_app(project: Project) -> ServerApp:
    """Import the app's ServerApp."""
    return _load(project, project.server_app, ServerApp)


def load_function(project: Project, reference: str, flag: str) -> Callable[..., Any]:
    """Import the function that `reference` names. An error message cites `flag` as its source."""
    where = f'{flag} names "{reference}"'
    function: Callable[..., Any] = _import(project, reference, where)
    if not callable(function):
        raise InputError(f"{where}, which is a {type(function).__name__} and not a function")
    return function


def make_importable(project: Project) -> None:
    """Have imports look in the app's folder first."""
    if sys.path[0] != str(project.directory):
        sys.path.insert(0, str(project.directory))


def modules_to_preload(project: Project, pickled_code: bytes = b"") -> tuple[str, ...]:
    """Return slow imports to do once before forking, so that the workers need not repeat them."""
    if "torch" not in sys.modules:
        return ()
    # PyTorch imports its compiler for the first optimizer or gradient, which takes seconds.
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if hasattr(m, "__dict__"))
    sources = (Path(f) for f in files if f and is_apps_own(f, project.directory))
    optimizes = any(_USES_OPTIMIZER.search(path.read_bytes()) for path in sources if path.is_file())
    optimizes |= bool(_USES_OPTIMIZER.search(pickled_code))
    return ("torch", "torch._dynamo") if optimizes else ("torch",)


def is_apps_own(file: str, app_directory: Path) -> bool:
    """Whether a source file belongs to the app, and not to a virtual environment in its folder."""
    return file.startswith(f"{app_directory}/") and "/site-packages/" not in file


def app_traceback(error: BaseException) -> str:
    """Format an error's traceback without the frames of Umbel and Flower that lead to the app."""
    report = traceback.TracebackException.from_exception(error)
    engine = (f"{FLOWER_DIRECTORY}/", f"{_UMBEL_DIRECTORY}/", "<frozen ")
    for index, frame in enumerate(report.stack):
        if not frame.filename.startswith(engine) and "/importlib/" not in frame.filename:
            del report.stack[:index]
            break
    else:
        if isinstance(error, SyntaxError):
            report.stack.clear()
    return "".join(report.format()).rstrip()


def _load(project: Project, reference: str, kind: type[_App]) -> _App:
    where = f'{project.file} names "{reference}"'
    if not isinstance(app := _import(project, reference, where), kind):
        raise InputError(f"{where}, which is a {type(app).__name__} and not a {kind.__name__}")
    return app


def _import(project: Project, reference: str, where: str) -> Any:
    module, _, name = reference.partition(":")
    make_importable(project)
    try:
        return load_app(reference, _NoSuchNameError, project.directory)
    except _NoSuchNameError:
        raise InputError(f'{where}, but the module {module} has no "{name}"') from None
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise InputError(
                f"{where}, but there is no module {error.name}; mend the name, or if the code is "
                f'in a folder such as src/, run `pip install -e "{project.directory}"`'
            ) from None
        raise InputError(
            f"{where}, which cannot be imported: {error}. Install what the app depends on, "
            f'as with `pip install "{project.directory}"`'
        ) from None
    except (Exception, SystemExit) as error:
        raise RunError(f"importing {module} failed:\n{app_traceback(error)}") from None
