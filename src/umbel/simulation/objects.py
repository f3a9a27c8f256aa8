"""Takes an app that is given as objects to the engine, and the server's changes back to the caller.

Under Flower, a notebook's ServerApp runs in the notebook's own process, so a list that it fills or
a model that it loads is there for the next cell. Here it runs on copies. What it has changed in
them is saved as for a checkpoint, and restored into the caller's own objects.
"""

import hashlib
import linecache
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from umbel.errors import InputError
from umbel.flower.app.loading import app_traceback
from umbel.flower.app.pickled_client import ClientObjects
from umbel.flower.app.project import RunConfig
from umbel.flower.app.settings_in_code import settings_of_functions, settings_of_modules
from umbel.flower.app.sources import imported_source_hashes
from umbel.flower.codec import pickling
from umbel.flower.codec.restorer import RestoreError
from umbel.flower.codec.state import StateCodec
from umbel.flower.codec.variables import constant
from umbel.flower.patches.strategy_start import watch_subclasses
from umbel.runs.blobs import Document
from umbel.runs.events import Notice
from umbel.runs.observer import Observer
from umbel.simulation.result import ChangedVariables
from umbel.simulation.settings import PickledApps
from umbel.simulation.simulator import AppObjects
from umbel.units import format_some


def pickle_apps(
    server_app: object, client_app: object
) -> tuple[PickledApps, dict[str, str], RunConfig]:
    """In the caller: pickle both apps, and get their code's hashes and settings for `run.json`."""
    for name, app, kind in (
        ("server_app", server_app, ServerApp),
        ("client_app", client_app, ClientApp),
    ):
        if not isinstance(app, kind):
            raise InputError(f"{name} is a {type(app).__name__}; give a {kind.__name__}")
    try:
        skeleton, buffers, functions = pickling.dump((server_app, client_app), keeps_sharing=True)
    except Exception as error:
        raise InputError(
            f"the app cannot be sent to Umbel's processes: {error}. Make that object inside the "
            "app's functions, and not in a closure or a global that they use"
        ) from None
    code = [function.__code__ for function in functions]
    cells = {part.co_filename for part in code if not Path(part.co_filename).is_file()}
    sources = dict(imported_source_hashes(Path.cwd(), without_main=True))
    for part in code:  # several functions may share a name, as lambdas do
        name = f"function {part.co_qualname}"
        sources[name] = _hash_of_code(part, sources.get(name, ""))
    lines = {cell: linecache.getlines(cell) for cell in cells}
    return (
        PickledApps(skeleton, list(map(bytearray, buffers)), lines, settings_of_modules()),
        sources,
        settings_of_functions(functions),
    )


def restore_changes(server_app: object, changes: ChangedVariables, observer: Observer) -> None:
    """In the caller: change its objects as the server has changed their copies.

    No failure here may cost the caller the run's result.
    """
    codec, missed = _codec_for(server_app), dict.fromkeys(changes.pickled)
    try:
        codec.restore(changes.saved)
    except RestoreError as error:
        missed[f"its other variables ({error})"] = None
    for name, data in changes.pickled.items():
        with suppress(Exception):
            if data and codec.assign(name, pickle.loads(data)):
                del missed[name]
    if missed:
        names = format_some([name.removeprefix("__main__:") for name in missed])
        text = f"the ServerApp's changes to {names} cannot be copied back, so you do not see them"
        observer.noticed(Notice(round=0, text=text))


class UnpickledApps:
    """In the engine: the copies of the apps."""

    def __init__(self, pickled: PickledApps, warn: Callable[[str], None]) -> None:
        self._pickled = pickled
        self._warn = warn

    def load(self) -> AppObjects:
        """Unpickle the apps. A new `__main__` gets what they use of the caller's."""
        sys.modules["__main__"] = types.ModuleType("__main__")
        for cell, lines in self._pickled.lines_of_cells.items():
            linecache.cache[cell] = (0, None, lines, cell)
        try:
            server_app, client_app = pickling.load(self._pickled.skeleton, self._pickled.buffers)
        except Exception as error:
            raise InputError(f"the app cannot be loaded:\n{app_traceback(error)}") from None
        watch_subclasses("__main__")
        here, theirs = settings_of_modules(), self._pickled.settings_in_modules
        for name in (name for name in here if theirs.get(name, here[name]) != here[name]):
            self._warn(
                f"{name} is {theirs[name]} in the caller, but Umbel imports the module anew, and "
                f"so runs with {here[name]}"
            )
        self._codec = _codec_for(server_app)
        return AppObjects(server_app, ClientObjects(client_app))

    def changes(self) -> ChangedVariables:
        """What the server has changed in the variables that its code can reach.

        A variable with a part that a checkpoint cannot hold, such as a DataFrame, is pickled whole.
        """
        changed, unsaved = self._codec.changed_values(), set[str]()
        while (document := self._codec.save({}, unsaved)) and (paths := self._codec.unsaved):
            unsaved.update(max(filter(path.startswith, changed), key=len) for path in paths)
        pickled: dict[str, bytes | None] = dict.fromkeys(sorted(unsaved))
        for name in pickled:
            with suppress(Exception):
                pickled[name] = pickle.dumps(changed[name])
        return ChangedVariables(Document(document.tree, list(map(bytes, document.parts))), pickled)


def _codec_for(server_app: object) -> StateCodec:
    return StateCodec(variables={"the ServerApp": constant(vars(server_app))})


def _hash_of_code(code: types.CodeType, salt: str = "") -> str:
    """A hash that depends neither on the cell, nor on the line, nor on the process."""
    constants = [
        _hash_of_code(value)
        if isinstance(value, types.CodeType)
        else repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
        for value in code.co_consts
    ]
    return hashlib.sha256(repr((salt, code.co_code, code.co_names, constants)).encode()).hexdigest()
