"""Turns a wait for nodes that will never come into an error."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.server import SimpleClientManager
from flwr.server.criterion import Criterion
from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, fedxgb_cyclic, strategy_utils

from umbel.errors import InputError
from umbel.flower.patches.sampling import Sample, Sampler, hook_sampling
from umbel.units import format_count

_PATIENCE_SECONDS = 15.0
_MIN_ASKS = 5
_LONG_WAIT_SECONDS = 60


def _require_nodes(wanted: int, clients: int) -> None:
    """Raise if a strategy would wait for ever."""
    if wanted > clients:
        raise InputError(
            f"the strategy needs {wanted:,} nodes, but --clients is {clients:,}; "
            "raise --clients, or lower the strategy's minimum"
        )


def refuse_waits_for_more_than(clients: int, await_nodes: Callable[[int], object]) -> None:
    """Guard the places where Flower's own strategies wait, on both of its APIs.

    `await_nodes` returns once that many are online.
    """
    hook_sampling()
    sample_nodes = strategy_utils.sample_nodes
    sample, wait_for = SimpleClientManager.sample, SimpleClientManager.wait_for
    require = partial(_require_nodes, clients=clients)

    def guarded(sampler: Sampler) -> Sampler:
        def guarded_sample_nodes(grid: Grid, min_available_nodes: int, sample_size: int) -> Sample:
            require(max(min_available_nodes, sample_size))
            await_nodes(max(min_available_nodes, sample_size))
            return sampler(grid, min_available_nodes, sample_size)

        return guarded_sample_nodes

    def guarded_sample(
        self: SimpleClientManager,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> Any:
        require(max(num_clients, min_num_clients or 0))
        return sample(self, num_clients, min_num_clients, criterion)

    def guarded_wait_for(self: SimpleClientManager, num_clients: int, timeout: int = 86400) -> bool:
        if timeout is None or timeout > _LONG_WAIT_SECONDS:  # a short wait is a mere question
            require(num_clients)
        return wait_for(self, num_clients, timeout)

    guards: list[tuple[object, str, Callable[..., object]]] = [
        (strategy_utils, "sample_nodes", guarded(sample_nodes)),
        (fedavg, "sample_nodes", guarded(sample_nodes)),
        (fedxgb_cyclic, "sample_nodes", guarded(vars(fedxgb_cyclic)["sample_nodes"])),
        (SimpleClientManager, "sample", guarded_sample),
        (SimpleClientManager, "wait_for", guarded_wait_for),
    ]
    for owner, name, guard in guards:
        setattr(owner, name, guard)


class WaitDetector:
    """Spots an app's own loop that polls for more nodes, and does nothing else.

    Only the main thread is watched, since the legacy API polls from a thread of its own.
    """

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._asks = 0
        self._since = self._cpu_since = 0.0

    def did_other_work(self) -> None:
        """The app sent or pulled messages, so it is not stuck."""
        self._asks = 0

    def asked_for_nodes(self) -> None:
        """Note one poll, and raise if they have gone on for too long."""
        if threading.current_thread() is not threading.main_thread():
            return
        now, cpu = time.monotonic(), time.process_time()
        if not self._asks:
            self._since, self._cpu_since = now, cpu
        self._asks += 1
        elapsed = now - self._since
        if self._asks < _MIN_ASKS or elapsed < _PATIENCE_SECONDS:
            return
        sleeps = cpu - self._cpu_since < 0.1 * elapsed
        spins = self._asks > 100 * elapsed
        if sleeps or spins:
            raise InputError(
                f"the ServerApp keeps waiting for more than its "
                f"{format_count(self._clients, 'node')}, and no more will come; raise --clients"
            )
        self._asks = 0
