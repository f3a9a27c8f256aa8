"""The process in which the ServerApp runs.

It is a fresh interpreter, so the app's modules, Flower's patches and the seeds never touch the
caller's, and the nursery can be forked from it before any thread exists.
"""

import gc
import hashlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy

from umbel.errors import RuinedError, RunError, UmbelError
from umbel.flower.app.identity import describe_run
from umbel.flower.app.loading import (
    load_function,
    load_server_app,
)
from umbel.flower.app.strategies import privacy_of, train_with, weight_key
from umbel.flower.codec.weights import to_safetensors
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints
from umbel.runs.events import Start
from umbel.runs.folder import RunFolder
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.lifeline import die_with
from umbel.runtime.processes import finish_importing, keep_from_children, prepare_output
from umbel.runtime.server_runner import ServerRunner
from umbel.simulation.pool.backends import backend_for
from umbel.simulation.result import EngineResult
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.time.calibration import Calibration
from umbel.simulation.time.grid import FleetGrid
from umbel.simulation.time.network import VirtualNetwork
from umbel.simulation.transport import PoolTransport

_FULL_COLLECTION_INTERVAL = 100  # ten times Python's


def main(events_fd: int, lifeline: int, claim: int) -> None:
    """Run the simulation that the supervisor asks for, and tell it how that went."""
    die_with(lifeline)
    keep_from_children(events_fd)
    keep_from_children(claim)  # no other run gets the folder until this process is gone
    signal.signal(signal.SIGINT, signal.default_int_handler)
    prepare_output()
    events, lock = Connection(events_fd), threading.Lock()

    def emit(event: object) -> None:
        with lock:
            events.send(event)

    try:
        settings, folder = events.recv()
        emit(_simulate(settings, folder, emit))
    except (UmbelError, KeyboardInterrupt) as error:
        # Python would wait for threads that the app never came to stop, as Flower's workflows have.
        vars(threading)["_shutdown"] = lambda: None
        if isinstance(error, UmbelError):
            emit(error)
    gc.freeze()  # a last collection of all of PyTorch would take a third of a second


def _simulate(
    settings: SimulationSettings, folder: RunFolder, emit: Callable[[object], None]
) -> EngineResult:
    stage, loop, calibration = _prepare(settings, folder, emit)
    with _keeping_last_good(stage, folder):
        return _run(settings, folder, emit, stage, loop, calibration)


def _run(
    settings: SimulationSettings,
    folder: RunFolder,
    emit: Callable[[object], None],
    stage: ServerRunner,
    loop: RoundLoop,
    calibration: Calibration,
) -> EngineResult:
    project, rules = settings.project, settings.rules
    tracker, network = loop.tracker, loop.network
    with (
        backend_for(settings) as open_pool,
        PoolTransport(
            settings, folder, tracker, emit, open_pool, loop.nodes, calibration
        ) as federation,
    ):
        server_app = load_server_app(project)
        if rules.score:
            loop.selector.score = load_function(project, rules.score, "--score")
        finish_importing()
        # A full collection walks every client's history, so late rounds would pay the most.
        gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
        machines = federation.pool.muster()
        emit(
            Start(
                app=project.name,
                clients=settings.clients,
                cores=sum(machine.cores for machine in machines),
                memory_bytes=sum(machine.memory_bytes for machine in machines),
                machines=len(machines),
                gpus=sum(machine.gpus for machine in machines),
            )
        )
        if isinstance(network, VirtualNetwork):
            grid: UmbelGrid = FleetGrid(project, federation, network, tracker)
        else:
            grid = UmbelGrid(describe_run(project), settings.clients, federation)
        try:
            stage.play(server_app, grid)
        except RunError as error:
            if not isinstance(error, RuinedError):
                with suppress(RunError):  # a full disk must not hide the first error
                    _save(stage.trained, folder)  # the training may well have ended
            raise
    return EngineResult(
        _save(stage.result(), folder), federation.pool.peak_workers, federation.summaries()
    )


@contextmanager
def _keeping_last_good(stage: ServerRunner, folder: RunFolder) -> Iterator[None]:
    """If the run is ruined, save the model from before that, and say where it is."""
    try:
        yield
    except RuinedError as error:
        if _save(stage.last_good, folder):
            raise RuinedError(f"{error}. The last good model is in {folder.weights_path}") from None
        raise


def _prepare(
    settings: SimulationSettings, folder: RunFolder, emit: Callable[[object], None]
) -> tuple[ServerRunner, RoundLoop, Calibration]:
    fleet, nodes = settings.fleet, ClientStates()
    calibration = Calibration(
        folder,
        settings.example_time if fleet and fleet.needs_calibration else 0.0,
        lambda text: tracker.notify(text, is_warning=False),
    )
    network = Network(settings.clients)
    if fleet:
        network = VirtualNetwork(fleet, settings.seed, calibration, nodes)
    tracker = RoundTracker(emit, network)
    stage = ServerRunner(settings.project, settings.rules, tracker)
    checkpoints = Checkpoints(folder.checkpoints_path) if settings.checkpoints else None
    loop = RoundLoop(
        settings.rules,
        settings.seed,
        network,
        tracker,
        checkpoints,
        nodes,
        stage.context.state,
        stage.screen,
        stage.watch,
    )

    def start(strategy: Strategy, /, *args: Any, **kwargs: Any) -> Result:
        if privacy_of(strategy):
            tracker.notify(
                "in a simulation, the noise of differential privacy comes from --seed, "
                "so the weights are only as private as the seed is secret",
                is_warning=False,
            )
        if settings.clients_a_round:
            train_with(strategy, settings.clients_a_round)
        calibration.examples_key = weight_key(strategy)
        return loop.start(strategy, *args, **kwargs)

    def await_nodes(count: int) -> None:
        if tracker.is_looping:
            loop.placement.await_nodes(count)

    stage.adapt_flower(start, settings.clients, await_nodes, verbose=settings.verbose)
    return stage, loop, calibration


def _save(weights: ArrayRecord | None, folder: RunFolder) -> str | None:
    if not weights:
        return None
    data = to_safetensors(weights)
    folder.save_weights(data)
    return hashlib.sha256(data).hexdigest()
