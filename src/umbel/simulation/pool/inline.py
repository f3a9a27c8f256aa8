"""The pool of `--debug`, which runs each call at once, in the thread that sends it."""

import bdb
import os
import pdb
import sys
import time
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from umbel.batched.training import trainers
from umbel.errors import ClientRaisedError
from umbel.flower.app.client import ClientRunner
from umbel.flower.app.generators import ModuleGenerators, module_generators
from umbel.flower.app.identity import act_as, acting_as
from umbel.flower.app.loading import app_traceback
from umbel.flower.app.modules import take_modules
from umbel.flower.app.seeding import random_state_kept
from umbel.flower.calls import Call, PackedReply
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.estimates import Estimates
from umbel.profiling.monitor import CallMonitor
from umbel.rounds.client_states import ClientStates
from umbel.runtime.debugger import has_ide_debugger
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.interface import AttemptPlace, AttemptResult, PoolListener
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.worker.batch_rendezvous import BatchRendezvous
from umbel.simulation.pool.worker.main import WorkerSetup
from umbel.simulation.time.app_clock import real_time


class InlinePool:
    """Runs one call at a time, with no limit on its time or its memory.

    The clients get what a worker would have to itself: their own import of the app's modules, their
    own random sources and the real clock. So the weights are those of a run on workers.
    """

    workers = peak_workers = 1

    def __init__(
        self,
        setup: WorkerSetup,
        limits: Limits,
        _replies: ReplyStore,
        _estimates: Estimates,
        client_states: ClientStates,
        listener: PoolListener,
    ) -> None:
        self._setup = setup
        self._limits = limits
        self._client_states = client_states
        self._listener = listener
        self._modules = {"__main__": types.ModuleType("__main__")}
        self._generators = vars(ModuleGenerators())
        self._trainers = list(trainers)
        self._monitor = CallMonitor(enabled=setup.profiling)
        with self._as_worker():
            self._client = ClientRunner(setup.project, setup.clients, setup.seed, setup.pickled)
            self._rendezvous = BatchRendezvous(enabled=setup.batching)
        self._client.debug(_stop_at)

    def wait_for_machines(self) -> list[Limits]:
        """The limits on this one machine."""
        return [self._limits]

    def submit(self, calls: Sequence[Call]) -> None:
        """Run calls that were sent together. The transport lets in one thread at a time."""
        try:
            for call in calls:
                self._listener.ended(self._run(call))
        except Exception as error:  # the sender gets it in place of the replies
            self._listener.aborted(error)

    def take_sum(self, number: int) -> PartialSum:
        """Nothing is added up here, so the server does it all."""
        return PartialSum()

    def close(self) -> None:
        """Nothing runs between two sends."""

    def _run(self, call: Call) -> AttemptResult:
        answer = partial(self._client.answer_repeatably, call, self._client_states.get(call.client))
        with self._as_worker():
            started = time.monotonic()
            self._monitor.start()
            outcome, _ = self._rendezvous.run_one(answer)
            profile = self._monitor.stop()
        if isinstance(outcome, PackedReply):
            self._client_states.put(call.client, outcome.state)
        return AttemptResult(call, outcome, False, AttemptPlace(0), started, profile)

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Exchange the server's share of the process for the clients', and back."""
        directory, node = self._setup.project.directory, acting_as()
        modules, generators = take_modules(directory), dict(vars(module_generators))
        sys.modules.update(self._modules)
        vars(module_generators).update(self._generators)
        trainers[:], self._trainers = self._trainers, list(trainers)
        try:
            with random_state_kept(), real_time(), _default_torch_modes():
                yield
        finally:
            trainers[:], self._trainers = self._trainers, list(trainers)
            vars(module_generators).update(generators)
            self._modules = take_modules(directory)
            sys.modules.update(modules)
            act_as(node)


def _default_torch_modes() -> ExitStack:
    """These belong to the thread, and the server may send from within `torch.no_grad()`."""
    stack = ExitStack()
    if torch := sys.modules.get("torch"):
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
    return stack


def _stop_at(client: int, error: BaseException) -> None:
    """Open the debugger where a client has raised, and then end the run."""
    if isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
        raise KeyboardInterrupt from None
    text = f"client {client} failed, and --debug stops at that:\n{app_traceback(error)}"
    if not has_ide_debugger() and os.environ.get("PYTHONBREAKPOINT") != "0":
        print(f"{app_traceback(error)}\nClient {client} has raised this.", file=sys.stderr)
        with suppress(Exception):  # such as for a standard input that cannot be read
            pdb.post_mortem(error.__traceback__)
    # With the client's frames, an IDE and IPython's %debug stop there too.
    raise ClientRaisedError(text).with_traceback(error.__traceback__) from None
