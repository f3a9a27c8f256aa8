"""A node's process from its start to its exit. What outlasts a run is made here."""

import asyncio
import fcntl
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from umbel.cluster.full_disk import outlasting_full_disk
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.node import RunningNode
from umbel.cluster.options import NodeOptions
from umbel.cluster.orders.service import stand
from umbel.cluster.orders.standing import Standing
from umbel.cluster.results import Weights
from umbel.cluster.state.monitor import NodeMonitor
from umbel.cluster.state.records import RunEnding
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import run_blocking
from umbel.errors import InputError, RunError, UmbelError
from umbel.runs.observer import Observer
from umbel.runtime.processes import raise_descriptor_limit


def run_until_ended(folder: NodeFolder, options: NodeOptions, observer: Observer) -> Weights:
    """Run a node, and turn the run's ending into a result or an error.

    SIGTERM, as systemd sends it, acts like Ctrl-C: a leader gives up its role at once.
    """
    run_folder = NodeRunFolder(folder.path, options.run)

    async def main() -> RunEnding:
        is_unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_unhandled and is_main_thread and (task := asyncio.current_task()):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        with _lock_folder(folder), _monitoring(folder, options) as monitor:
            take_part = partial(_take_part, folder, options, observer, monitor)
            return await outlasting_full_disk(take_part, folder.path, observer, monitor)

    if why := folder.why_shut_out:
        raise RunError(why)
    raise_descriptor_limit()
    try:
        ending = run_blocking(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        interrupt = KeyboardInterrupt()
        interrupt.add_note("To join the run again, give the same command.")
        raise interrupt from None
    if ending.error:
        raise _error_of(ending, run_folder)
    path = run_folder.weights if ending.weights else None
    return Weights(
        round=ending.round, path=path, weights_sha256=ending.weights, reached=ending.reached
    )


async def _take_part(
    folder: NodeFolder, options: NodeOptions, observer: Observer, monitor: NodeMonitor
) -> RunEnding:
    def new_node(options: NodeOptions, standing: Standing | None = None) -> RunningNode:
        run_folder = NodeRunFolder(folder.path, options.run)
        return RunningNode(folder, options, run_folder, observer, monitor, standing)

    if options.stay:
        await stand(folder, options, lambda ordered, standing: new_node(ordered, standing).stand())
    return await new_node(options).run()


def _error_of(ending: RunEnding, run_folder: NodeRunFolder) -> UmbelError:
    kept = f". The last good model is in {run_folder.weights}" if ending.weights else ""
    kind = InputError if ending.is_bad_input else RunError
    error = kind(f"on {ending.node}, {ending.error}{kept}")
    goal = f"go on after round {ending.round}" if ending.round else "try again"
    goal, flag = ("train again", "a new --run") if ending.is_final else (goal, "--retry")
    error.add_note(f"To {goal}, mend the cause, and start every node with {flag}.")
    return error


@contextmanager
def _monitoring(folder: NodeFolder, options: NodeOptions) -> Iterator[NodeMonitor]:
    if not options.metrics:
        yield NodeMonitor()
        return
    from umbel.cluster.metrics import NodeMetrics

    with (metrics := NodeMetrics(folder)).serving(options.metrics):
        yield metrics


@contextmanager
def _lock_folder(folder: NodeFolder) -> Iterator[None]:
    with (folder.path / "ca.crt").open("rb") as lock:  # which no renewal replaces
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"a node is running in {folder.path} already; stop it first") from None
        yield
