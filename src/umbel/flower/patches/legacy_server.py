"""Makes Flower's legacy server and its default workflow run on Umbel's round loop.

A subclass with a `fit` of its own is a custom loop. It still has each phase sent in one batch,
screened, and reported.
"""

import timeit
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Protocol

from flwr.app import ArrayRecord, Context, Message
from flwr.server import History, LegacyContext, Server, ServerConfig
from flwr.server import server as server_module
from flwr.server.compat import app as compat_app
from flwr.server.compat.app_utils import start_update_client_manager_thread
from flwr.server.workflow import DefaultWorkflow, default_workflows
from flwr.serverapp import Grid

from umbel.errors import UmbelError
from umbel.flower.adapter import ServerAdapter
from umbel.flower.calls import Fault
from umbel.flower.patches.aggregation.interface import NothingToAverageError
from umbel.flower.patches.legacy_adapters import (
    LegacyServerAdapter,
    WorkflowAdapter,
    additions,
    exchange_of_phase,
)
from umbel.flower.patches.legacy_calls import (
    EVALUATE,
    FIT,
    Gathered,
    LegacyPhase,
    Pairs,
    arrays_of,
    has_own_proxies,
)

_HISTORY_SOURCES = {
    "add_metrics_distributed_fit": "train",
    "add_loss_distributed": "evaluate",
    "add_metrics_distributed": "evaluate",
    "add_loss_centralized": "server",
    "add_metrics_centralized": "server",
}


class LegacyRunObserver(Protocol):
    """Is told of the progress of a run on the legacy API."""

    def expect(self, rounds: int) -> None:
        """Record that this many more rounds are to come."""

    def measured_initially(self, metrics: object) -> None:
        """Called with the server's metrics of round 0."""

    def measured(self, source: str, metrics: object) -> None:
        """Record metrics of the current round, from "train", "evaluate" or "server"."""

    def discarded(self, cause: str) -> None:
        """Record why the current round's training gave no model."""

    def dropped(self, reply: Message, fault: Fault | None, *, has_arrived: bool) -> None:
        """Record that the strategy will not get this reply."""


class LegacyReplyScreen(Protocol):
    """Screens the replies before a legacy strategy gets them."""

    def begin(self, strategy: object) -> None:
        """Prepare to screen the next rounds for this strategy."""

    def replace_unusable(self, replies: Sequence[Message], *, is_training: bool) -> list[Message]:
        """Return the replies, with an error in place of each unusable one."""


def patch_legacy_server(
    run_rounds: Callable[[ServerAdapter, int], None],
    observer: LegacyRunObserver,
    screen: LegacyReplyScreen | None,
    on_round: Callable[[ArrayRecord], None],
    on_result: Callable[[ArrayRecord], None],
) -> None:
    """Have `run_rounds` run the rounds of the server and of the default workflow.

    `on_round` is called with the weights that `fit_round` gives, and `on_result` with the last.
    """

    def on_unreadable(reply: Message, fault: Fault) -> None:
        observer.dropped(reply, fault, has_arrived=True)

    def fit(self: Server, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        adapter, began = LegacyServerAdapter(self, timeout, on_unreadable), timeit.default_timer()
        run_rounds(adapter, num_rounds)
        return adapter.history, timeit.default_timer() - began

    def run_workflow(self: DefaultWorkflow, grid: Grid, context: Context) -> None:
        if not isinstance(context, LegacyContext):
            raise TypeError(f"DefaultWorkflow needs a LegacyContext, not {type(context).__name__}")
        start_update_client_manager_thread(grid, context.client_manager)[0].join()
        run_rounds(WorkflowAdapter(self, grid, context, on_unreadable), context.config.num_rounds)

    def fit_in_workflow(grid: Grid, context: Context) -> None:
        try:
            fit_workflow(grid, context)
        except NothingToAverageError as error:
            observer.discarded(str(error))

    fit_workflow = default_workflows.default_fit_workflow  # a workflow of the app's may call it
    vars(default_workflows)["default_fit_workflow"] = fit_in_workflow
    Server.fit = fit  # type: ignore[method-assign]
    DefaultWorkflow.__call__ = run_workflow  # type: ignore[method-assign]
    vars(server_module).update(
        fit_clients=_gathering(FIT, observer, screen),
        evaluate_clients=_gathering(EVALUATE, observer, screen),
        reconnect_clients=_reconnect_clients,
    )
    for method, source in _HISTORY_SOURCES.items():
        setattr(History, method, _reporting(getattr(History, method), source, observer))
    _patch_server_steps(observer, screen, on_round, on_result)


def _patch_server_steps(
    observer: LegacyRunObserver,
    screen: LegacyReplyScreen | None,
    on_round: Callable[[ArrayRecord], None],
    on_result: Callable[[ArrayRecord], None],
) -> None:
    """Wrap the steps that the app's own code may call, within the round loop or without it."""
    run_fl, fit_round = server_module.run_fl, Server.fit_round
    trained: set[int] = set()

    def run_and_report(server: Server, config: ServerConfig) -> History:
        observer.expect(config.num_rounds)
        if screen:
            screen.begin(server.strategy)
        try:
            history = run_fl(server, config)
        except (Exception, SystemExit) as error:  # a `fit` of the app's own may stop early so
            if id(server) in trained and not isinstance(error, UmbelError):
                on_result(arrays_of(server.parameters))
            raise
        if arrays := arrays_of(server.parameters):
            on_result(arrays)
        return history

    def fit_and_report(self: Server, server_round: int, timeout: float | None) -> Any:
        try:
            result = fit_round(self, server_round, timeout)
        except NothingToAverageError as error:
            observer.discarded(str(error))
            return None
        if result and (arrays := arrays_of(result[0])):
            on_round(arrays)
            trained.add(id(self))
        return result

    vars(compat_app)["run_fl"] = run_and_report
    Server.fit_round = fit_and_report  # type: ignore[method-assign]


def _gathering(
    phase: LegacyPhase, observer: LegacyRunObserver, screen: LegacyReplyScreen | None
) -> Callable[..., Gathered]:
    """Return the replacement for Flower's `fit_clients` or `evaluate_clients`."""

    def gather(
        client_instructions: Pairs, max_workers: int | None, timeout: float | None, group_id: int
    ) -> Gathered:
        if not client_instructions or has_own_proxies(client_instructions):
            return phase.call_own_proxies(client_instructions, max_workers, timeout, group_id)
        unencoded: list[Any] = []
        messages = phase.messages(client_instructions, group_id, timeout, unencoded)
        if exchange := exchange_of_phase.get():
            replies = exchange(messages)
        else:
            replies = client_instructions[0][0].grid.send_and_receive(messages)
            if screen:
                replies = screen.replace_unusable(replies, is_training=phase is FIT)
        proxies = {proxy.node_id: proxy for proxy, _ in client_instructions}
        on_unreadable = partial(observer.dropped, has_arrived=True)
        results, failures = phase.results(replies, proxies.__getitem__, on_unreadable)
        return Gathered(results, unencoded + failures)

    return gather


def _reconnect_clients(
    client_instructions: Sequence[tuple[Any, Any]], max_workers: int | None, timeout: float | None
) -> tuple[Pairs, list[Any]]:
    # Over a Grid, reconnecting sends nothing, so Flower's future for every client is wasted.
    return [(p, p.reconnect(ins, timeout, None)) for p, ins in client_instructions], []


def _reporting(
    add: Callable[..., None], source: str, observer: LegacyRunObserver
) -> Callable[..., None]:
    """Wrap one of the `add_...` methods of `History`, so that it also tells the observer."""

    @wraps(add)
    def add_and_report(self: History, server_round: int, *args: Any, **kwargs: Any) -> None:
        add(self, server_round, *args, **kwargs)
        (value,) = (*args, *kwargs.values())
        if self in additions:
            additions[self][server_round].append((add.__name__, value))
        metrics = {"loss": value} if "loss" in add.__name__ else value
        if server_round:
            observer.measured(source, metrics)
        elif source == "server":  # round 0 is the model before training
            observer.measured_initially(metrics)

    return add_and_report
