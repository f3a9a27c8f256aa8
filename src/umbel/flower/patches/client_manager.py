"""Keeps a legacy client manager's list of clients up to date, without Flower's thread.

Flower's thread looks at the Grid every five real seconds, so the order in which nodes come and go
would depend on the host. Here the list is brought up to date before each phase, and whenever
the manager is asked.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.compat import app_utils
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from umbel.errors import InputError

__all__ = [
    "NO_GRID",
    "ClientRegistry",
    "GridClientProxy",
    "SimpleClientManager",
    "attach",
    "patch_client_manager",
    "proxy_for",
    "registry_of",
]

NO_GRID = (
    "the code runs a server by itself, and not through a ServerApp, start_simulation or "
    "run_simulation, so Umbel has no clients for it"
)
_LONG_WAIT_SECONDS = 60

_registries: WeakValueDictionary[int, "ClientRegistry"] = WeakValueDictionary()
"""By the id of the manager, which holds its registry. The latest comes last."""


class ClientRegistry:
    """Registers the Grid's online nodes with one manager, which may be of any class."""

    await_nodes: ClassVar[Callable[[int], object]]

    def __init__(self, grid: Grid, manager: ClientManager) -> None:
        self.manager = manager
        self.grid = grid
        self.on_new_proxy: Callable[[GridClientProxy], object] = id
        self._proxies: dict[int, GridClientProxy] = {}
        self._registered: set[int] = set()
        self._lock = threading.RLock()
        self._is_updating = False
        for name in ("num_available", "all", "sample", "wait_for"):
            setattr(manager, name, self._updating(getattr(manager, name), waits=name == "wait_for"))

    def proxy_for(self, node: int) -> GridClientProxy:
        """A node's proxy, which stays the same object when the node goes and comes back."""
        if node not in self._proxies:
            self._proxies[node] = GridClientProxy(node, self.grid, self.grid.run.run_id)
            self.on_new_proxy(self._proxies[node])
        return self._proxies[node]

    def update(self) -> None:
        """Register the nodes that have come, and unregister those that have gone."""
        with self._lock:
            if self._is_updating:  # the manager's own `register` may count its clients
                return
            self._is_updating = True
            try:
                self._update(set(self.grid.get_node_ids()))
            finally:
                self._is_updating = False

    def move_to(self, grid: Grid) -> None:
        """Unregister all nodes, and from now on follow those of another Grid."""
        self._update(set())
        self.grid, self._proxies = grid, {}

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep. A manager of the app's own class is saved as an object."""
        is_stock = type(self.manager) is SimpleClientManager
        listed = vars(self.manager)["clients"].values() if is_stock else ()
        return {
            "registered": np.fromiter(self._registered, np.int64),
            "listed": np.array([getattr(proxy, "node_id", 0) for proxy in listed], np.int64),
            "properties": {n: p.properties for n, p in self._proxies.items() if p.properties},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave. Flower samples by the order of the listed clients."""
        self._registered = set(state["registered"].tolist())
        if type(self.manager) is SimpleClientManager:
            proxies = map(self.proxy_for, filter(None, state["listed"].tolist()))
            self.manager.clients.clear()
            self.manager.clients.update({proxy.cid: proxy for proxy in proxies})
        for node, properties in state["properties"].items():
            self.proxy_for(node).properties = properties

    def _update(self, online: set[int]) -> None:
        for node in sorted(self._registered - online):
            self.manager.unregister(self.proxy_for(node))
        for node in online.difference(self._registered):
            if not self.manager.register(self.proxy_for(node)):
                raise RuntimeError(f"the client manager has refused to register node {node}")
        self._registered = online

    def _updating(self, method: Callable[..., Any], *, waits: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def update_and_call(*args: Any, **kwargs: Any) -> Any:
            if waits:
                self._wait_and_update(*args, **kwargs)
            else:
                self.update()
            return method(*args, **kwargs)

        return update_and_call

    def _wait_and_update(self, num_clients: int, timeout: float | None = None) -> None:
        self.update()
        is_long = timeout is None or timeout > _LONG_WAIT_SECONDS  # a short wait ends by itself
        while is_long and len(self._registered) < num_clients:
            ClientRegistry.await_nodes(num_clients)
            self.update()


def registry_of(manager: ClientManager) -> ClientRegistry:
    """The registry that was made when Flower would have started its thread for this manager."""
    if id(manager) not in _registries:
        raise InputError(NO_GRID)
    return _registries[id(manager)]


def attach(grid: Grid, manager: ClientManager) -> ClientRegistry:
    """Return a manager's registry, which is made if this Grid's nodes are new to the manager."""
    registry = _registries.pop(id(manager), None) or ClientRegistry(grid, manager)
    _registries[id(manager)] = registry
    if registry.grid.run is not grid.run:  # a script uses the manager in a further simulation
        registry.move_to(grid)
    return registry


def proxy_for(node: int) -> GridClientProxy:
    """A node's proxy in the latest registry."""
    return list(_registries.values())[-1].proxy_for(node)


def patch_client_manager(await_nodes: Callable[[int], object]) -> None:
    """Give each manager a registry. `await_nodes(count)` returns once that many are online."""

    def attach_and_update(
        grid: Grid, manager: ClientManager, _stop: threading.Event, attached: threading.Event
    ) -> None:
        registry = attach(grid, manager)
        if type(manager) is SimpleClientManager:  # the app's own class could raise in this thread
            registry.update()
        attached.set()

    ClientRegistry.await_nodes = await_nodes
    vars(app_utils)["_update_client_manager"] = attach_and_update
