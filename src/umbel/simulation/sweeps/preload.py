"""What runs in a sweep's fork server: it imports the libraries once, and forks each run's engine.

The app itself is imported anew by each engine, under that run's seed. A library is imported ahead
of it only if that can change nothing:

- It is one of a few large libraries, and the ClientApp's import does import it.
- The app has set no environment variable by then, which the library might read when it loads.
- Its import starts no thread, leaves no file open, and draws no seeded random number. The one
  exception is numpy's entropy, from which `scipy.stats` draws: each engine skips as many draws.

The first two are found by a probe: a fork that imports the ClientApp, up to the next such library.
"""

import atexit
import gc
import importlib
import importlib.abc
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from umbel.flower.app.loading import load_client_app, modules_to_preload
from umbel.flower.app.project import Project
from umbel.flower.app.seeding import (
    entropy_draws,
    random_position,
    seed_everything,
    skip_entropy_draws,
)
from umbel.runtime.fork_safety import fork_obstacle, open_descriptors
from umbel.runtime.fork_server import Preloaded
from umbel.runtime.lifeline import die_with
from umbel.runtime.processes import fork, kill_group
from umbel.runtime.shutdown import (
    drop_inherited_exit_handlers,
    flush_files,
    shut_down,
    watch_frozen_files,
)
from umbel.simulation import engine, engine_start

MAX_PROBES = 16

_LIBRARIES = frozenset({"pandas", "scipy", "sklearn", "torch", "torchvision"})
_FOR_WORKERS = "torch._dynamo"


class PreloadReport(NamedTuple):
    """What the fork server has imported."""

    modules: list[str]
    """Those that did no harm."""
    obstacle: str | None = None
    """Why no engine may be forked from it, if none may."""


def preload(project: Project, seed: int, safe: Sequence[str] | None) -> Preloaded:
    """Import what the probes find, or else the modules that an earlier try has found `safe`."""
    report = PreloadReport([], fork_obstacle(set()))
    for _ in range(MAX_PROBES):
        wanted = [] if report.obstacle else _probe(project, seed) if safe is None else safe
        modules = [module for module in wanted if module not in sys.modules]
        for module in modules:
            if obstacle := _import_harmlessly(module):
                return Preloaded(_engine_main, report._replace(obstacle=obstacle))
            report.modules.append(module)
        if not modules or _FOR_WORKERS in modules:
            break
    return Preloaded(_engine_main, report)


def _import_harmlessly(module: str) -> str | None:
    """Import a module. Returns what harm that has done, if any."""
    seed_everything(0)
    descriptors, draws = open_descriptors(), entropy_draws()
    try:
        importlib.import_module(module)
    except Exception:  # the runs report that, if the app does not catch it
        return f"{module} cannot be imported"
    position = random_position()
    if module != _FOR_WORKERS:  # which an engine alone does not import, so it can skip nothing
        skip_entropy_draws(entropy_draws() - draws)
    seed_everything(0)
    if position != random_position():
        return f"importing {module} draws random numbers"
    return fork_obstacle(open_descriptors() - descriptors)


def _probe(project: Project, seed: int) -> list[str]:
    """The library that the ClientApp's import needs next, or after it, those that workers need."""
    answer, their_answer = os.pipe()
    their_lifeline, lifeline = os.pipe()

    def import_app() -> None:
        os.close(lifeline)
        os.setpgid(0, 0)
        die_with(their_lifeline)
        skip_entropy_draws(entropy_draws())
        seed_everything(seed, "import")
        watcher = _LibraryWatcher(project, their_answer)
        sys.meta_path.insert(0, watcher)
        with suppress(Exception):  # the runs report it
            load_client_app(project)
            watcher.answer(modules_to_preload(project))

    pid = fork(import_app)
    os.waitpid(pid, 0)
    kill_group(pid)  # whatever the app has started
    os.write(their_answer, b"\n")
    modules = os.read(answer, 4096).decode().split()
    for fd in (answer, their_answer, lifeline, their_lifeline):
        os.close(fd)
    return modules


class _LibraryWatcher(importlib.abc.MetaPathFinder):
    """Ends a probe at the first import of a library's module."""

    def __init__(self, project: Project, answer_fd: int) -> None:
        own = {path.name.removesuffix(".py") for path in project.directory.iterdir()}
        self._libraries = _LIBRARIES - own
        self._environment = dict(os.environ)
        self._answer_fd = answer_fd
        self._draws = entropy_draws()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name.partition(".")[0] in self._libraries and _is_being_imported():
            # Draws can be skipped only before the app has made any.
            self.answer([name] if entropy_draws() == self._draws else [])

    def answer(self, modules: Sequence[str]) -> None:
        if dict(os.environ) == self._environment:
            os.write(self._answer_fd, " ".join(modules).encode())
        os._exit(0)


def _is_being_imported() -> bool:
    """Whether a finder's caller imports the module, and does not only ask if it is installed."""
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def _engine_main(environment: dict[str, str], output: int, *fds: int) -> None:
    """Be an engine, as `start_python` would have started it."""
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    os.environ.update(environment)
    drop_inherited_exit_handlers()
    skip_entropy_draws(entropy_draws())
    gc.set_threshold(1_000_000)
    frozen_files = watch_frozen_files()
    try:
        engine_start.main(*fds)
        vars(threading)["_shutdown"]()  # waits for the app's threads
    finally:
        atexit.unregister(engine.finish_quickly)  # it would copy each page of the libraries
        shut_down()
        flush_files(frozen_files)
