"""Replaces `start_simulation` and `run_simulation`, for a script that `umbel run` runs."""

import inspect
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flwr.simulation
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server import History
from flwr.server.compat import app as compat_app
from flwr.server.server import init_defaults
from flwr.serverapp import Grid

from umbel.errors import InputError
from umbel.flower.app.identity import client_of
from umbel.flower.patches.client_manager import attach
from umbel.flower.patches.internals import NUM_PARTITIONS_KEY, PARTITION_ID_KEY


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptSimulation:
    """A simulation that a script has asked Flower for."""

    server_app: Callable[[Grid, Context], object]
    client_app: ClientApp
    clients: int
    on_worker_start: Callable[[], object] | None = None
    ignored: Mapping[str, object]
    """The settings for Ray that the script has given, by name."""


def patch_simulation(simulate: Callable[[ScriptSimulation], None]) -> None:
    """Have `simulate` run whatever Flower's two functions are asked for. Ray is not imported."""

    def start_simulation(
        *,
        client_fn: Callable[..., Any],
        num_clients: int | None = None,
        clients_ids: list[str] | None = None,
        client_resources: object = None,
        server: Any = None,
        config: Any = None,
        strategy: Any = None,
        client_manager: Any = None,
        ray_init_args: object = None,
        keep_initialised: object = None,
        actor_type: object = None,
        actor_kwargs: Mapping[str, Any] | None = None,
        actor_scheduling: object = None,
    ) -> History:
        if num_clients is None or clients_ids is not None:
            raise InputError("start_simulation needs num_clients; Flower has dropped clients_ids")
        for_actors, histories = dict(actor_kwargs or {}), []

        def serve(grid: Grid, _context: Context) -> None:
            parts = init_defaults(server, config, strategy, client_manager)
            _register_clients(grid, parts[0].client_manager(), uses_cid=_takes_cid(client_fn))
            histories.append(vars(compat_app)["run_fl"](*parts))

        simulate(
            ScriptSimulation(
                server_app=serve,
                client_app=ClientApp(client_fn, mods=[_with_partition_as_text]),
                clients=num_clients,
                on_worker_start=for_actors.pop("on_actor_init_fn", None),
                ignored=_given(
                    client_resources=client_resources,
                    ray_init_args=ray_init_args,
                    keep_initialised=keep_initialised,
                    actor_type=actor_type,
                    actor_kwargs=for_actors,
                    actor_scheduling=actor_scheduling,
                ),
            )
        )
        if not histories:  # the server has called `sys.exit()`
            sys.exit()
        history: History = histories[0]
        return history

    def run_simulation(
        server_app: Callable[[Grid, Context], object],
        client_app: ClientApp,
        num_supernodes: int,
        backend_name: str = "ray",
        backend_config: Mapping[str, object] | None = None,
        enable_tf_gpu_growth: bool = False,  # Umbel's environment has that on
        verbose_logging: bool = False,
    ) -> None:
        ignored = _given(**backend_config or {})
        simulate(
            ScriptSimulation(
                server_app=server_app,
                client_app=client_app,
                clients=num_supernodes,
                ignored={f'backend_config["{key}"]': value for key, value in ignored.items()},
            )
        )

    vars(flwr.simulation).update(start_simulation=start_simulation, run_simulation=run_simulation)
    vars(sys.modules["flwr.simulation.run_simulation"])["run_simulation"] = run_simulation
    legacy_app = types.ModuleType("flwr.simulation.legacy_app")  # the real one imports Ray
    vars(legacy_app)["start_simulation"] = start_simulation
    sys.modules[legacy_app.__name__] = vars(flwr.simulation)["legacy_app"] = legacy_app


def _given(**settings: object) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value}


def _takes_cid(client_fn: Callable[..., Any]) -> bool:
    """Flower's own test for the old signature, `client_fn(cid)`."""
    first = next(iter(inspect.signature(client_fn).parameters.values()))
    return first.name == "cid" or first.annotation is str


def _register_clients(grid: Grid, manager: Any, *, uses_cid: bool) -> None:
    """Give the manager proxies like those of `start_simulation`, before the server begins.

    A script with `client_fn(cid)` was written when the server knew a client by that same `cid`.
    """
    registry = attach(grid, manager)

    def label(proxy: Any) -> None:
        proxy.partition_id = client_of(proxy.node_id)
        proxy.cid = str(proxy.partition_id if uses_cid else proxy.node_id)

    registry.on_new_proxy = label
    registry.update()


def _with_partition_as_text(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Unlike Flower's other ways to run an app, `start_simulation` gives these two as text."""
    numbers = {key: context.node_config[key] for key in (PARTITION_ID_KEY, NUM_PARTITIONS_KEY)}
    context.node_config.update({key: str(number) for key, number in numbers.items()})
    reply = call_next(message, context)
    context.node_config.update(numbers)
    return reply
