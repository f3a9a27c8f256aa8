"""Makes Flower's strategies raise an error where they would wait for ever for more nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.server import SimpleClientManager
from flwr.server.criterion import Criterion
from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, fedxgb_cyclic, strategy_utils

from umbel.errors import InputError
from umbel.flower.patches.sampling import Sample, Sampler, patch_sample_nodes

_LONG_WAIT_SECONDS = 60


def _require_nodes(wanted: int, clients: int) -> None:
    """Raise if a strategy wants more nodes than the run has."""
    if wanted > clients:
        raise InputError(
            f"the strategy needs {wanted:,} nodes, but --clients is {clients:,}; "
            "raise --clients, or lower the strategy's minimum"
        )


def patch_node_waits(clients: int, await_nodes: Callable[[int], object]) -> None:
    """Make Flower's waits for nodes, on both of its APIs, raise if they need more than `clients`.

    `await_nodes(count)` must return once that many nodes are online.
    """
    patch_sample_nodes()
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
        if timeout is None or timeout > _LONG_WAIT_SECONDS:  # a short wait ends by itself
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
