"""The process in which a script runs, together with the server of each of its simulations.

So the script gets back the very `History` and strategy that the rounds have filled.
"""

import gc
import hashlib
import os
import runpy
import sys
import threading
import types
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid

from umbel.errors import InputError, RunError, UmbelError
from umbel.flower.app.loading import app_traceback
from umbel.flower.app.pickled_client import ClientObjects
from umbel.flower.app.seeding import (
    drawn_position,
    random_state,
    restore_random_state,
    seed_everything,
)
from umbel.flower.app.sources import imported_source_hashes
from umbel.flower.patches.client_manager import NO_GRID
from umbel.flower.patches.simulation import ScriptSimulation, patch_simulation
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.runs.events import Notice
from umbel.runtime.processes import finish_importing
from umbel.runtime.server_runner import ServerRunner
from umbel.simulation.engine import Supervisor, serve
from umbel.simulation.options import MAX_CLIENTS
from umbel.simulation.redo import RedoDiffersError
from umbel.simulation.result import EngineResult
from umbel.simulation.scripts.arguments import present_arguments
from umbel.simulation.scripts.messages import (
    ScriptCommand,
    ScriptEnded,
    SimulationFailed,
    SimulationRequest,
)
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.simulator import AppObjects, Simulator
from umbel.simulation.time.app_clock import AppClock
from umbel.simulation.time.clock import Clock
from umbel.units import whole_number


def main(events_fd: int, lifeline: int, claim: int) -> None:
    """Run the script that the supervisor asks for, and tell it how that has ended."""
    serve(run_script, events_fd, lifeline, claim)


def run_script(supervisor: Supervisor) -> ScriptEnded:
    """Run the script that the supervisor asks for, and say how it has ended."""
    return _ScriptRunner(supervisor, *supervisor.receive()).run()


JOB = run_script
"""What an `InlineEngine` runs in place of `main`."""


class _ScriptRunner:
    def __init__(
        self, supervisor: Supervisor, command: ScriptCommand, settings: SimulationSettings
    ) -> None:
        self._supervisor = supervisor
        self._command = command
        self._settings = settings
        self._pid = os.getpid()
        self._running = threading.Lock()
        self._last_failure: Exception | None = None
        self._noted: set[str] = set()

    def run(self) -> ScriptEnded:
        command = self._command
        patch_simulation(self._simulate)
        self._stand_by()
        seed_everything(self._settings.options.seed, "import")
        self._first_position = drawn_position()
        sys.path.insert(0, str(command.import_root))
        sys.argv = [command.target, *command.arguments]
        finish_importing()
        try:
            _run_as_main(command)
        except SystemExit as request:
            if request.code:
                how = "with status" if isinstance(request.code, int) else "saying:"
                return ScriptEnded(f"the script has exited {how} {request.code}")
        except UmbelError:
            raise
        except Exception as error:
            if error is not self._last_failure:  # which the supervisor knows
                return ScriptEnded(f"the script failed:\n{app_traceback(error)}")
        return ScriptEnded(None)

    def _stand_by(self) -> None:
        """Patch Flower and the clock for the script's own code, before and between simulations."""

        def refuse(_: object) -> None:
            raise InputError(NO_GRID)

        settings, options = self._settings, self._settings.options
        clock = AppClock(Clock(lambda _: None))
        (clock.install if settings.fleet else clock.watch_sleeps)()
        tracker = RoundTracker(lambda _: None)
        runner = ServerRunner(settings.project, options, options.seed, Network(0), tracker)
        runner.patch_flower(refuse, sys.maxsize, refuse, verbose=options.verbose)

    def _simulate(self, simulation: ScriptSimulation) -> None:
        if os.getpid() != self._pid or not self._running.acquire(blocking=False):
            raise InputError("a script's simulations must run in its own process, one at a time")
        try:
            self._run_simulation(simulation)
        except (InputError, RedoDiffersError) as error:
            self._supervisor.emit(error)  # it then stops a script that catches this
            raise
        except RunError as error:
            self._supervisor.emit(SimulationFailed(error))
            self._last_failure = RuntimeError(str(error))  # the class that Flower raises
            raise self._last_failure from error.__context__
        finally:
            self._stand_by()
            gc.unfreeze()
            gc.collect()  # the earlier simulations, with their data and their descriptors
            self._running.release()

    def _run_simulation(self, simulation: ScriptSimulation) -> None:
        command, seed = self._command, self._seed()
        name = "the script's number of clients"
        clients = whole_number(simulation.clients, name, maximum=MAX_CLIENTS)
        sources = dict(imported_source_hashes(command.import_root))
        self._supervisor.emit(
            SimulationRequest(clients, sources, present_arguments(command.arguments))
        )
        settings, folder, point = self._supervisor.receive()
        self._note_ignored(simulation, settings.clients)
        settings = replace(settings, options=replace(settings.options, seed=seed))
        simulator = Simulator(settings, folder, point, self._supervisor.emit)
        self._supervisor.emit(_run_with_scripts_draws(simulator, simulation))

    def _seed(self) -> int:
        """A script that repeats a simulation with other seeds must get other clients' draws too."""
        if (position := drawn_position()) == self._first_position:
            return self._settings.options.seed
        salted = position + str(self._settings.options.seed).encode()
        return int.from_bytes(hashlib.blake2b(salted, digest_size=4).digest())

    def _note_ignored(self, simulation: ScriptSimulation, clients: int) -> None:
        notes = []
        if simulation.ignored:
            settings = ", ".join(simulation.ignored)
            notes.append(
                f"Umbel ignores the script's {settings}, and measures what clients need; "
                "--workers, --threads, --client-memory and --client-vram set limits"
            )
        if clients != simulation.clients:
            notes.append(f"--clients {clients} replaces the script's {simulation.clients}")
        for text in notes:
            if text not in self._noted:
                self._noted.add(text)
                self._supervisor.emit(Notice(round=0, text=text, is_warning=False))


def _run_with_scripts_draws(simulator: Simulator, simulation: ScriptSimulation) -> EngineResult:
    """Ray draws random numbers when it starts and stops, which must not shift the script's."""
    states = [random_state()]

    def serve_and_save(grid: Grid, context: Context) -> None:
        restore_random_state(states[-1])
        try:
            simulation.server_app(grid, context)
        finally:
            states.append(random_state())

    client = ClientObjects(simulation.client_app, simulation.on_worker_start)
    try:
        return simulator.run(lambda: AppObjects(serve_and_save, client))
    finally:
        restore_random_state(states[-1])


def _run_as_main(command: ScriptCommand) -> None:
    """Unlike `runpy`'s public functions, leave the script as `__main__` for its exit handlers."""
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if command.is_module:
        _check_module(command.target)
        vars(runpy)["_run_module_as_main"](command.target)
    else:
        main.__file__ = command.target
        source = Path(command.target).read_bytes()
        exec(compile(source, command.target, "exec", dont_inherit=True), vars(main))


def _check_module(name: str) -> None:
    """Tell a mistyped name from an import that fails in the module's packages."""
    try:
        is_found = find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        is_found = False
    if not is_found:
        raise InputError(f"there is no module {name}; run this where `python -m {name}` works")
