"""Runs a node from blocking code, and turns the run's ending into a result or an error."""

import asyncio
import signal
import threading

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.node import live
from umbel.cluster.options import NodeOptions
from umbel.cluster.results import Weights
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.tasks import run_blocking
from umbel.errors import InputError, RunError
from umbel.runs.observer import Observer
from umbel.runtime.processes import raise_descriptor_limit


def run_until_stopped(folder: NodeFolder, settings: NodeOptions, observer: Observer) -> Weights:
    """SIGTERM, as systemd sends it, is an interrupt: the role is given up at once."""

    async def heed_sigterm() -> NodeState:
        is_ours = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        if is_ours and is_main and (task := asyncio.current_task()):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await live(folder, settings, observer)

    raise_descriptor_limit()
    try:
        outlook = run_blocking(heed_sigterm())
    except (KeyboardInterrupt, asyncio.CancelledError):
        interrupt = KeyboardInterrupt()
        interrupt.add_note("To join the run again, give the same command.")
        raise interrupt from None
    ending = outlook.view.ending
    assert ending, "a node only returns once its run has ended"
    if ending.error:
        kept = f". The last good model is in {outlook.home.weights}" if ending.weights else ""
        error = (InputError if ending.is_bad_input else RunError)(
            f"on {ending.node}, {ending.error}{kept}"
        )
        start = f"go on after round {ending.round}" if ending.round else "try again"
        start, flag = ("train again", "a new --run") if ending.is_final else (start, "--retry")
        error.add_note(f"To {start}, mend the cause, and start every node with {flag}.")
        raise error
    path = outlook.home.weights if ending.weights else None
    return Weights(round=ending.round, path=path, weights_sha256=ending.weights)
