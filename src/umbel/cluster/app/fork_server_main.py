"""What a node's fork server imports, and what its children run: the worker and the engine.

With a seed, it imports the ClientApp by the same steps as the simulator, so that the global random
sources end up alike. Without one, each child must import the app for itself, or all would repeat
the draws of a generator that the import has made. They then share only its largest libraries.
"""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from umbel.cluster.app import worker
from umbel.cluster.app.engine import ClusterEngine
from umbel.cluster.app.ipc import AppSetup, ImportPlan, Role
from umbel.errors import UmbelError
from umbel.flower.app.loading import load_client_app
from umbel.flower.app.seeding import (
    random_state,
    restore_random_state,
    seed_everything,
    use_system_entropy,
    uses_system_entropy,
)
from umbel.flower.patches.privacy import patch_privacy_classes
from umbel.runtime.fork_safety import import_and_check
from umbel.runtime.fork_server import Preloaded
from umbel.runtime.ipc import Channel, ChannelClosedError
from umbel.runtime.processes import keep_from_children, prepare_output
from umbel.runtime.shutdown import drop_inherited_exit_handlers

_NICENESS = 5  # on a busy device, the node's heartbeats must still go out
# These draw only from the global random sources, which each fork seeds anew from the system.
_LARGE_LIBRARIES = ("torch", "sklearn", "scipy", "pandas")


def preload(setup: AppSetup, plan: ImportPlan) -> Preloaded:
    """Import what the plan says. The report is the plan that suits the app, as it turned out."""
    os.nice(_NICENESS)
    prepare_output()
    children = _Children(setup, has_app=plan.imports_app)
    patch_privacy_classes(partial(_on_privacy, setup))
    if plan.is_unseeded:
        use_system_entropy()
    options = setup.options
    obstacle = plan.imports_app and import_and_check(options.project, options.seed or 0)
    for name in plan.libraries:
        with suppress(ImportError):  # the app's own import will report the error
            importlib.import_module(name)
    os.register_at_fork(after_in_parent=children.save_random_state)
    is_unseeded = uses_system_entropy()  # importing a library for privacy switches this on
    libraries = () if obstacle else _large_libraries()
    return Preloaded(
        children.main, ImportPlan(not (obstacle or is_unseeded), is_unseeded, libraries)
    )


def _on_privacy(setup: AppSetup) -> None:
    use_system_entropy()
    setup.run_folder.mark_private()


class _Children:
    """Is made before the app is imported, since the engine patches Flower."""

    def __init__(self, setup: AppSetup, *, has_app: bool) -> None:
        self._setup = setup
        self._engine = ClusterEngine(setup)
        self._prepare_engine: Callable[[], None] | None = None if has_app else self._import_app

    def save_random_state(self) -> None:
        """Have every engine start as the simulator's does, which has forked exactly once.

        Each fork advances the global random sources.
        """
        if not self._prepare_engine:
            self._prepare_engine = partial(restore_random_state, random_state())

    def main(self, role: Role, channel_fd: int) -> None:
        keep_from_children(channel_fd)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        drop_inherited_exit_handlers()
        channel = Channel(channel_fd)
        with suppress(ChannelClosedError):
            try:
                self._run(role, channel)
            except UmbelError as error:
                channel.send(error)

    def _run(self, role: Role, channel: Channel) -> None:
        if role == "worker":
            worker.run(self._setup, channel)
            return
        if self._prepare_engine:
            self._prepare_engine()
        self._engine.run(channel)

    def _import_app(self) -> None:
        seed_everything(self._setup.options.seed or 0, "import")
        load_client_app(self._setup.options.project)


def _large_libraries() -> tuple[str, ...]:
    """The large libraries that have been imported, with their public subpackages."""
    names = (name.split(".") for name in sys.modules)
    return tuple(
        ".".join(parts)
        for parts in names
        if parts[0] in _LARGE_LIBRARIES and len(parts) <= 2 and not parts[-1].startswith("_")
    )
