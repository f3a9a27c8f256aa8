"""Adapts the legacy `Server.fit` and `DefaultWorkflow` to the round loop."""

import timeit
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.common import Parameters
from flwr.server import ClientManager, History, LegacyContext, Server
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, default_workflows
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from umbel.flower.adapter import Aggregated, Exchange, Phase, ServerAdapter
from umbel.flower.calls import Fault
from umbel.flower.codec.variables import constant
from umbel.flower.patches.client_manager import registry_of
from umbel.flower.patches.legacy_calls import (
    EVALUATE,
    FIT,
    Gathered,
    LegacyPhase,
    Pairs,
    arrays_of,
    has_own_proxies,
)
from umbel.flower.patches.versions import recorddict_compat as compat

OnUnreadable = Callable[[Message, Fault], None]

exchange_of_phase: ContextVar[Exchange | None] = ContextVar("exchange_of_phase", default=None)
"""Set while a subclass's `fit_round` or `evaluate_round` runs, for its call of `fit_clients`."""

additions: WeakKeyDictionary[History, dict[int, list[tuple[str, object]]]] = WeakKeyDictionary()
"""For a history in the round loop: by round, each `add_...` method called, with its value."""


class _LegacyAdapter(ServerAdapter):
    """The steps that the server and the workflow have in common."""

    strategy: Any
    evaluates_on_server_first = True
    parameters: Parameters

    def __init__(
        self,
        strategy: object,
        manager: ClientManager,
        history: History,
        ttl: float | None,
        on_unreadable: OnUnreadable,
    ) -> None:
        self.strategy, self.name, self.history = strategy, type(strategy).__qualname__, history
        self._registry = registry_of(manager)
        self.grid = self._registry.grid
        self._ttl = ttl
        self._on_unreadable = on_unreadable
        self._additions = additions.setdefault(history, defaultdict(list))
        self._unsent: Pairs = []
        self._unencoded: list[Any] = []

    def configure(self, phase: Phase, number: int) -> list[Message]:
        self._registry.update()
        configure = getattr(
            self.strategy, "configure_fit" if phase == "train" else "configure_evaluate"
        )
        instructions = configure(
            server_round=number, parameters=self.parameters, client_manager=self._registry.manager
        )
        if has_own_proxies(instructions := list(instructions or ())):
            self._unsent, self.calls_own_proxies = instructions, True
            return []
        legacy_phase = FIT if phase == "train" else EVALUATE
        return legacy_phase.messages(instructions, number, self._ttl, self._unencoded)

    def aggregate_train(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> Aggregated:
        if not (messages or self._unsent):
            return Aggregated(has_model=False, has_metrics=False)
        parameters, metrics = self.strategy.aggregate_fit(
            number, *self._gather(FIT, number, replies)
        )
        self._keep_training(number, parameters, metrics)
        return Aggregated(bool(parameters), bool(metrics))

    def aggregate_evaluate(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> None:
        if messages or self._unsent:
            gathered = self._gather(EVALUATE, number, replies)
            self._keep_evaluation(number, *self.strategy.aggregate_evaluate(number, *gathered))

    def evaluate_on_server(self, number: int) -> None:
        if (result := self.strategy.evaluate(number, parameters=self.parameters)) is not None:
            self.history.add_loss_centralized(server_round=number, loss=result[0])
            self.history.add_metrics_centralized(server_round=number, metrics=result[1])

    def state(self) -> Mapping[str, object]:
        return {"registry": self._registry.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._registry.restore(state["registry"])

    def metrics_of(self, number: int) -> object:
        return self._additions.get(number, [])

    def restore_metrics(self, number: int, metrics: Any) -> None:
        for method, value in metrics:
            getattr(self.history, method)(number, value)

    @abstractmethod
    def _keep_training(self, number: int, parameters: Parameters | None, metrics: Any) -> None: ...

    def _keep_evaluation(self, number: int, loss: float | None, metrics: Any) -> None:
        if loss is not None:
            self.history.add_loss_distributed(server_round=number, loss=loss)
            self.history.add_metrics_distributed(server_round=number, metrics=metrics)

    def _gather(self, phase: LegacyPhase, number: int, replies: list[Message]) -> Gathered:
        unsent, unencoded, self._unsent, self._unencoded = self._unsent, self._unencoded, [], []
        if unsent:
            return phase.call_own_proxies(unsent, None, self._ttl, number)
        results, failures = phase.results(replies, self._registry.proxy_for, self._on_unreadable)
        return Gathered(results, unencoded + failures)


class LegacyServerAdapter(_LegacyAdapter):
    """Stands in for `Server.fit`. A subclass's `fit_round` or `evaluate_round` runs as it is."""

    def __init__(self, server: Server, ttl: float | None, on_unreadable: OnUnreadable) -> None:
        super().__init__(server.strategy, server.client_manager(), History(), ttl, on_unreadable)
        self.roots, self.variables = {"strategy": server.strategy, "server": server}, {}
        self._server = server

    @property
    def parameters(self) -> Parameters:  # type: ignore[override]
        """The present weights, as the legacy API holds them."""
        return self._server.parameters

    @property
    def arrays(self) -> ArrayRecord:
        """The present weights."""
        return arrays_of(self.parameters)

    def begin(self) -> None:
        """Get the first weights, and evaluate them on the server."""
        server = self._server
        server.parameters = server._get_initial_parameters(server_round=0, timeout=self._ttl)
        self.evaluate_on_server(0)

    def custom_phase(self, phase: Phase) -> Callable[[int, Exchange], object] | None:
        """The subclass's method for the phase, if it has one."""
        name = "fit_round" if phase == "train" else "evaluate_round"
        is_stock = getattr(getattr(self._server, name), "__func__", None) is vars(Server)[name]
        return None if is_stock else partial(self._run_method, name)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        super().restore(state)
        self.strategy = self._server.strategy

    def _run_method(self, name: str, number: int, exchange: Exchange) -> None:
        self._registry.update()
        (scope := copy_context()).run(exchange_of_phase.set, exchange)
        result = scope.run(getattr(self._server, name), server_round=number, timeout=self._ttl)
        self.strategy = self._server.strategy  # it may have set another
        if result is not None:
            keep = self._keep_training if name == "fit_round" else self._keep_evaluation
            keep(number, result[0], result[1])

    def _keep_training(self, number: int, parameters: Parameters | None, metrics: Any) -> None:
        self._server.parameters = parameters or self._server.parameters
        self.history.add_metrics_distributed_fit(server_round=number, metrics=metrics)


class WorkflowAdapter(_LegacyAdapter):
    """Stands in for `DefaultWorkflow`. A workflow in it, such as SecAgg+, runs as it is."""

    def __init__(
        self,
        workflow: DefaultWorkflow,
        grid: Grid,
        context: LegacyContext,
        on_unreadable: OnUnreadable,
    ) -> None:
        manager = context.client_manager
        super().__init__(context.strategy, manager, context.history, None, on_unreadable)
        self.grid, self._context, self._workflow = grid, context, workflow
        self.roots = {"strategy": self.strategy, "client_manager": manager}
        self.variables = {"workflow": constant(workflow), "grid": constant(grid)}
        self.is_secure = isinstance(workflow.fit_workflow, SecAggPlusWorkflow)
        self.takes_cutoff = not self.custom_phase("train")

    @property
    def parameters(self) -> Parameters:  # type: ignore[override]
        """The present weights, as the legacy API holds them."""
        return compat.arrayrecord_to_parameters(self.arrays, keep_input=True)

    @property
    def arrays(self) -> ArrayRecord:
        """The present weights."""
        record = self._context.state.get(MAIN_PARAMS_RECORD)
        return record if isinstance(record, ArrayRecord) else ArrayRecord()

    def begin(self) -> None:
        """Get the first weights, and evaluate them on the server."""
        default_workflows.default_init_params_workflow(self.grid, self._context)
        config = ConfigRecord({Key.START_TIME: timeit.default_timer()})
        self._context.state[MAIN_CONFIGS_RECORD] = config

    def configure(self, phase: Phase, number: int) -> list[Message]:
        """Have the strategy make a phase's messages."""
        self._set_round(number)
        return super().configure(phase, number)

    def custom_phase(self, phase: Phase) -> Callable[[int, Exchange], object] | None:
        """The workflow for the phase, unless it is Flower's default."""
        name = "fit_workflow" if phase == "train" else "evaluate_workflow"
        workflow = getattr(self._workflow, name)
        is_stock = workflow is getattr(default_workflows, f"default_{name}")
        return None if is_stock else partial(self._run_workflow, workflow)

    def _run_workflow(self, workflow: Callable[..., None], number: int, _: Exchange) -> None:
        self._set_round(number)
        self._registry.update()
        workflow(self.grid, self._context)

    def _set_round(self, number: int) -> None:
        self._context.state.config_records[MAIN_CONFIGS_RECORD][Key.CURRENT_ROUND] = number

    def _keep_training(self, number: int, parameters: Parameters | None, metrics: Any) -> None:
        if parameters:
            record = compat.parameters_to_arrayrecord(parameters, keep_input=True)
            self._context.state[MAIN_PARAMS_RECORD] = record
            self.history.add_metrics_distributed_fit(server_round=number, metrics=metrics)
