"""The engine of `--debug`, which runs in the caller's own process, where a debugger can be."""

import gc
import importlib
import os
import queue
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from umbel.errors import UmbelError
from umbel.runs.events import Notice
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.runtime.debugger import hashes_like_a_worker
from umbel.runtime.environment import app_environment
from umbel.simulation.engine_start import check_flower_for

_Result = TypeVar("_Result")

_HASHES_DIFFER = (
    "if the order of a set of strings reaches the weights, they differ from a run's without "
    "--debug; to rule that out, start Python with PYTHONHASHSEED=0"
)


class _KilledError(BaseException):
    """Unwinds the app for the caller, as a signal would end it. `except Exception` lets it by."""


class InlineEngine(Generic[_Result]):
    """The counterpart of `EngineProcess`, with the same arguments. `follow` runs the engine.

    The module's `JOB` is the function that its `main` would serve. What the app prints goes
    straight to the terminal, and is neither logged nor given to the observer.
    """

    def __init__(
        self,
        module: str,
        result_type: type[_Result],
        directory: Path,
        threads: int,
        folder: RunFolder,
        claim: int,
        observer: Observer,
        on_event: Callable[[Any], None],
    ) -> None:
        self.is_ending = False
        """Whether the engine has sent its last message."""
        self._module = module
        self._result_type = result_type
        self._directory = directory
        self._threads = threads
        self._on_event = on_event
        self._callers_directory = Path.cwd()
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outcome: _Result | BaseException | None = None
        self._callers_error: BaseException | None = None
        if not hashes_like_a_worker():
            observer.noticed(Notice(round=0, text=_HASHES_DIFFER, is_warning=False))

    def send(self, message: object) -> None:
        """Leave the engine a message."""
        self._inbox.put(message)

    def follow(self) -> _Result:
        """Run the engine to its end, and pass on its events as they come."""
        if "umbel.simulation.engine" not in sys.modules:  # or an earlier run has patched Flower
            with _environment(self._threads):
                check_flower_for(self._module)
        with _environment(self._threads), chdir(self._directory), _fresh_state(self._directory):
            from umbel.simulation.engine import Supervisor

            supervisor = Supervisor(_Mailbox(self._take, self._inbox.get))
            try:
                result = importlib.import_module(self._module).JOB(supervisor)
                self._outcome = self._outcome or result  # the app may have caught an error
            except UmbelError as error:
                self._outcome = self._outcome or error
            except _KilledError:
                pass
        outcome = self._callers_error or self._outcome
        if isinstance(outcome, BaseException):
            raise outcome
        assert outcome is not None
        return outcome

    def kill(self) -> NoReturn:
        """From within `on_event`, end the engine at once."""
        raise _KilledError

    def interrupt(self) -> None:
        """A Ctrl-C has reached the app by itself."""

    def stop(self) -> None:
        """Nothing runs once `follow` has ended."""

    def _take(self, event: object) -> None:
        """The caller's code runs as in a process of its own, and cannot change the weights."""
        from umbel.flower.app.seeding import random_state_kept
        from umbel.simulation.time.app_clock import real_time

        if isinstance(event, UmbelError):
            self._outcome, self.is_ending = self._outcome or event, True
            return
        try:
            with random_state_kept(), real_time(), chdir(self._callers_directory):
                self._on_event(event)
        except Exception as error:
            self._callers_error = self._callers_error or error
            raise _KilledError from None


class _Mailbox:
    """Stands in for the engine's end of the pipe."""

    def __init__(self, send: Callable[[object], None], receive: Callable[[], object]) -> None:
        self.send, self.recv = send, receive


@contextmanager
def _environment(threads: int) -> Iterator[None]:
    """A library reads its number of threads as it is loaded. Those that are loaded are told."""
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    before, torch = dict(os.environ), sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    os.environ.update(app_environment(before, threads))
    try:
        with threadpool_limits(threads):
            if torch:
                torch.set_num_threads(threads)
            yield
    finally:
        if torch:
            torch.set_num_threads(torch_threads)
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _fresh_state(directory: Path) -> Iterator[None]:
    """Have the app imported anew, and afterwards undo all that can be. Flower stays patched."""
    from umbel.flower.app.modules import is_own_module, take_modules
    from umbel.flower.app.seeding import random_state_kept, stop_seeding
    from umbel.flower.codec.pickling import forget_classes
    from umbel.rounds.resumable import engines
    from umbel.simulation.time.app_clock import AppClock

    path, arguments, thresholds = list(sys.path), sys.argv, gc.get_threshold()
    modules, known = take_modules(directory), set(sys.modules)
    sys.modules["__main__"] = modules["__main__"]
    importlib.invalidate_caches()
    is_own_module.cache_clear()
    forget_classes()  # or the methods of a notebook's classes would be replaced by their copies
    try:
        with random_state_kept():
            yield
    finally:
        stop_seeding()
        AppClock.uninstall()
        engines.clear()
        for name in [name for name in sys.modules.keys() - known if is_own_module(name)]:
            del sys.modules[name]
        sys.modules.update(modules)
        sys.path[:], sys.argv = path, arguments
        gc.unfreeze()
        gc.set_threshold(*thresholds)
