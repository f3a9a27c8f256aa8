"""Runs one simulation, within an engine's process."""

import gc
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid

from umbel.errors import RuinedError, RunError
from umbel.flower.app.pickled_client import ClientObjects, ClientPublisher
from umbel.flower.app.strategies import privacy_of, weight_key
from umbel.flower.codec.weights import to_safetensors
from umbel.profiling.ram import keep_free_memory
from umbel.rounds.client_states import ClientStates
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.runs.attachments import Attachments
from umbel.runs.checkpoints import Checkpoints
from umbel.runs.events import Start
from umbel.runs.folder import RunFolder
from umbel.runtime.fork_safety import import_and_check
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.processes import finish_importing
from umbel.runtime.server_runner import ServerRunner
from umbel.simulation.pool.backends import LoadedClient, OpenPool, backend_for
from umbel.simulation.redo import RedoDiffersError, ResumePoint
from umbel.simulation.redone_checkpoints import RedoneCheckpoints
from umbel.simulation.result import EngineResult
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.time.app_clock import AppClock
from umbel.simulation.time.calibration import Calibration
from umbel.simulation.time.clock import Clock
from umbel.simulation.time.flights import FleetFlights, Flights
from umbel.simulation.time.grid import FleetGrid, SimulatedGrid
from umbel.simulation.time.network import VirtualNetwork
from umbel.simulation.transport import PoolTransport
from umbel.units import MB

_FULL_COLLECTION_INTERVAL = 100  # ten times Python's
_KEPT_HEAP_BYTES = 16 * MB  # or the mean of each array would fill its temporaries' pages anew


class AppObjects(NamedTuple):
    """An app that is given as objects, in the engine's process."""

    server_app: Callable[[Grid, Context], object]
    client: ClientObjects


class Simulator:
    """Connects the ServerApp to a pool of workers, through a simulated network."""

    def __init__(
        self,
        settings: SimulationSettings,
        folder: RunFolder,
        resume_point: ResumePoint,
        emit: Callable[[object], None],
    ) -> None:
        options, fleet = settings.options, settings.fleet
        self._settings = settings
        self._folder = folder
        self._resume_point = resume_point
        self._emit = emit
        self._server_app: Callable[[Grid, Context], object] | None = None
        self._publisher: ClientPublisher | None = None
        self._attachments = Attachments(folder.checkpoints_path)
        self._client_states = ClientStates(self._attachments)
        self._calibration = Calibration(
            folder,
            options.example_time if fleet and fleet.needs_calibration else 0.0,
            lambda text: self._tracker.notify(text, is_warning=False),
            (options.train_factor, options.evaluate_factor),
        )
        self._clock = Clock(lambda text: self._tracker.notify(text))
        self._app_clock = AppClock(self._clock)
        self._network = Network(settings.clients)
        if fleet:
            self._app_clock.install()
            self._network = VirtualNetwork(
                fleet,
                options.seed,
                self._clock,
                self._calibration,
                self._client_states,
                options.compression,
            )
        else:
            self._app_clock.watch_sleeps()
        self._network.folds = folder.manifest().get("folds", False)
        self._tracker: RoundTracker = RoundTracker(emit, self._network)
        self._runner = ServerRunner(
            settings.project, options, options.seed, self._network, self._tracker
        )
        self._runner.patch_flower(
            self._before_start, settings.clients, self._await_nodes, verbose=options.verbose
        )

    def run(self, load_objects: Callable[[], AppObjects] | None = None) -> EngineResult:
        """Run the app, and save its final weights, or the last good ones if it ruins them.

        The app is the one that the project names, or else the one that `load_objects` returns.
        """
        try:
            with (
                backend_for(self._settings, partial(self._load_client, load_objects)) as open_pool,
                self._connect(open_pool) as transport,
            ):
                self._run_server_app(transport)
            weights_sha256 = self._save(self._runner.result())
        except RuinedError as error:
            if self._save(self._runner.last_good):
                path = self._folder.weights_path
                raise type(error)(f"{error}. The last good model is in {path}") from None
            raise
        finally:
            if self._publisher:
                self._publisher.pickled.close()
        return EngineResult(weights_sha256, transport.pool.peak_workers, transport.summaries())

    def _load_client(self, load_objects: Callable[[], AppObjects] | None) -> LoadedClient:
        settings, loaded = self._settings, []
        load = (lambda: loaded.append(load_objects())) if load_objects else None
        if load and settings.is_script:  # the script's seeds hold, and its workers are not forked
            obstacle = load()
        else:  # the server is not seeded again after this, which would undo an import's own seed
            obstacle = import_and_check(settings.project, settings.options.seed, load)
        if not loaded:
            return LoadedClient(None, obstacle)
        self._server_app, client = loaded[0]
        self._publisher = ClientPublisher(client)
        return LoadedClient(self._publisher.pickled, obstacle, settings.is_script)

    def _connect(self, open_pool: OpenPool) -> PoolTransport:
        return PoolTransport(
            self._settings,
            self._folder,
            self._tracker,
            self._emit,
            open_pool,
            self._client_states,
            self._calibration,
            self._resume_point,
            self._publisher,
        )

    def _run_server_app(self, transport: PoolTransport) -> None:
        settings = self._settings
        self._runner.load(self._server_app)
        finish_importing()
        # A full collection walks every client's history, so late rounds would pay the most.
        gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
        keep_free_memory(_KEPT_HEAP_BYTES)
        machines = transport.pool.wait_for_machines()
        self._emit(
            Start(
                app=settings.project.name,
                clients=settings.clients,
                cores=sum(machine.cores for machine in machines),
                memory_bytes=sum(machine.memory_bytes for machine in machines),
                machines=len(machines),
                gpus=sum(machine.gpus for machine in machines),
            )
        )
        checkpoints = self._open_checkpoints()
        try:
            self._runner.run(self._new_grid(transport), checkpoints, self._client_states)
        except RunError as error:
            self._fail_unfinished_check(checkpoints)
            if not isinstance(error, RuinedError):
                self._keep_training()
            raise
        self._fail_unfinished_check(checkpoints)

    def _fail_unfinished_check(self, checkpoints: Checkpoints | None) -> None:
        """An app that fails or ends in a round that it had got through before lacks some state."""
        if isinstance(checkpoints, RedoneCheckpoints) and checkpoints.is_checking:
            self._tracker.raise_if_aborted()  # for the host's fault, or a failed comparison
            checkpoints.fail_check()

    def _open_checkpoints(self) -> Checkpoints | None:
        path = self._folder.checkpoints_path
        if self._resume_point.last:
            return RedoneCheckpoints(path, self._resume_point, self._abort_redo, self._attachments)
        has_checkpoints = self._settings.options.checkpoints
        return Checkpoints(path, attachments=self._attachments) if has_checkpoints else None

    def _abort_redo(self, error: RedoDiffersError) -> None:
        self._tracker.fatal_error = error
        self._emit(error)  # the supervisor then stops an app that catches it and goes on

    def _keep_training(self) -> None:
        """Keep what the app had trained when it failed."""
        with suppress(RunError):  # a full disk must not hide the first error
            if self._save(self._runner.trained):
                self._tracker.report_left_round(only_if_trained=True)

    def _new_grid(self, transport: PoolTransport) -> UmbelGrid:
        project, network, clock = self._settings.project, self._network, self._clock
        if isinstance(network, VirtualNetwork):
            flights = FleetFlights(clock, network, self._calibration, self._client_states)
            return FleetGrid(project, transport, self._tracker, clock, flights, self._app_clock)
        return SimulatedGrid(
            project,
            network.clients,
            transport,
            self._tracker,
            clock,
            Flights(clock),
            self._app_clock,
        )

    def _before_start(self, strategy: object) -> None:
        if privacy_of(strategy):
            self._tracker.notify(
                "in a simulation, the noise of differential privacy comes from --seed, "
                "so the weights are only as private as the seed is secret",
                is_warning=False,
            )
        if strategy:
            self._calibration.examples_key = weight_key(strategy)

    def _await_nodes(self, count: int) -> None:
        self._runner.loop.placement.await_nodes(count)

    def _save(self, weights: ArrayRecord | None) -> str | None:
        """Write the weights to the run folder, if there are any, and return their hash."""
        if not weights:
            return None
        data = to_safetensors(weights)
        self._folder.save_weights(data)
        return hashlib.sha256(data).hexdigest()
