"""Makes Flower's strategies raise an error where they would wait for ever for more nodes."""

from collections.abc import Callable
from typing import Any

from flwr.server import SimpleClientManager
from flwr.server.criterion import Criterion
from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, fedxgb_cyclic, strategy_utils

from umbel.flower.patches.client_manager import GridClientProxy, patch_client_manager
from umbel.flower.patches.sampling import Sample, Sampler, patch_sample_nodes, sample_among


def patch_node_waits(wait_for: Callable[[int], object]) -> None:
    """Make Flower's waits for nodes, on both of its APIs, call `wait_for`.

    `wait_for(count)` must return once that many nodes are online, or raise if they never will be.
    """
    patch_sample_nodes()
    sample_nodes = strategy_utils.sample_nodes
    sample = SimpleClientManager.sample
    patch_client_manager(wait_for)

    def guarded(sampler: Sampler) -> Sampler:
        def guarded_sample_nodes(grid: Grid, min_available_nodes: int, sample_size: int) -> Sample:
            wait_for(max(min_available_nodes, sample_size))
            return sampler(grid, min_available_nodes, sample_size)

        return guarded_sample_nodes

    def guarded_sample(
        self: SimpleClientManager,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> Any:
        self.wait_for(max(num_clients, min_num_clients or 0))
        return _selected(self, num_clients, criterion) or sample(
            self, num_clients, min_num_clients, criterion
        )

    guards: list[tuple[object, str, Callable[..., object]]] = [
        (strategy_utils, "sample_nodes", guarded(sample_nodes)),
        (fedavg, "sample_nodes", guarded(sample_nodes)),
        (fedxgb_cyclic, "sample_nodes", guarded(vars(fedxgb_cyclic)["sample_nodes"])),
        (SimpleClientManager, "sample", guarded_sample),
    ]
    for owner, name, guard in guards:
        setattr(owner, name, guard)


def _selected(manager: SimpleClientManager, count: int, criterion: Criterion | None) -> list[Any]:
    """The selector's choice among the clients that meet the criterion, if it makes one."""
    proxies: dict[int, Any] = {}

    def candidates() -> list[int]:
        listed = (proxy for proxy in manager.clients.values() if isinstance(proxy, GridClientProxy))
        proxies.update({p.node_id: p for p in listed if not criterion or criterion.select(p)})
        return sorted(proxies)

    nodes = sample_among(candidates, count) or []
    return [proxies[node] for node in nodes] if len(nodes) >= count else []
