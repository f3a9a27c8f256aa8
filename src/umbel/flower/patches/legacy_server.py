"""Makes Flower's legacy server repeatable, and lets the scheduler see a whole round at once.

Flower calls each client from a pool of cores + 4 threads, and reads the results out of a set. That
limits the clients in flight, and sums their updates in a different order each time. Here all of a
phase's messages go to the Grid together, and the results come in the order of the clients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import History, Server, ServerConfig
from flwr.server import server as server_module
from flwr.server.compat import app as compat_app
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import default_workflows
from flwr.serverapp import Grid

from umbel.errors import RunError
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.flower.codec.legacy import FIT_PARAMETERS, SpilledTensors
from umbel.flower.codec.spill import is_spilled
from umbel.flower.patches.aggregation.interface import NothingToAverageError

_Pairs = list[tuple[Any, Any]]
_Gather = Callable[..., tuple[_Pairs, list[Any]]]


class LegacyRunObserver(Protocol):
    """Is told of the progress of a run on the legacy API."""

    def expect(self, rounds: int) -> None:
        """Record that this many more rounds are to come."""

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


@dataclass(frozen=True, slots=True)
class _LegacyPhase:
    """How `fit` or `evaluate` turns instructions into messages, and replies into results."""

    message_type: str
    encode: Callable[[Any], RecordDict]
    decode: Callable[[RecordDict], Any]


def _fit_result(records: RecordDict) -> FitRes:
    """Decode a reply to `fit`, leaving spilled arrays on disk."""
    arrays = list(records.array_records[FIT_PARAMETERS].values())
    if not any(map(is_spilled, arrays)):
        return compat.recorddict_to_fitres(records, keep_input=False)
    records[FIT_PARAMETERS] = ArrayRecord()
    result = compat.recorddict_to_fitres(records, keep_input=False)
    result.parameters = Parameters(SpilledTensors(arrays), arrays[0].stype)
    return result


_FIT = _LegacyPhase(
    MessageType.TRAIN,
    lambda ins: compat.fitins_to_recorddict(ins, keep_input=True),
    _fit_result,
)
_EVALUATE = _LegacyPhase(
    MessageType.EVALUATE,
    lambda ins: compat.evaluateins_to_recorddict(ins, keep_input=True),
    compat.recorddict_to_evaluateres,
)


def patch_legacy_server(
    observer: LegacyRunObserver,
    screen: LegacyReplyScreen | None,
    on_round: Callable[[ArrayRecord], None],
    on_result: Callable[[ArrayRecord], None],
) -> None:
    """Make the legacy server send each phase in one batch, and report on its rounds.

    `on_round` is called with the weights of each round, and `on_result` with the final ones.
    """
    run_fl, fit_round = server_module.run_fl, Server.fit_round
    fit_workflow = default_workflows.default_fit_workflow

    def run_and_report(server: Server, config: ServerConfig) -> History:
        observer.expect(config.num_rounds)
        if screen:
            screen.begin(server.strategy)
        history = run_fl(server, config)
        if server.parameters.tensors:
            on_result(compat.parameters_to_arrayrecord(server.parameters, keep_input=True))
        return history

    def fit_and_report(self: Server, server_round: int, timeout: float | None) -> Any:
        try:
            result = fit_round(self, server_round, timeout)
        except NothingToAverageError as error:
            observer.discarded(str(error))
            return None
        if result and isinstance(result[0], Parameters):
            on_round(compat.parameters_to_arrayrecord(result[0], keep_input=True))
        return result

    def fit_in_workflow(grid: Grid, context: Context) -> None:
        try:
            fit_workflow(grid, context)
        except NothingToAverageError as error:
            observer.discarded(str(error))

    vars(compat_app)["run_fl"] = run_and_report
    vars(default_workflows)["default_fit_workflow"] = fit_in_workflow
    Server.fit_round = fit_and_report  # type: ignore[method-assign]
    vars(server_module).update(
        fit_clients=_gather(_FIT, server_module.fit_clients, observer, screen),
        evaluate_clients=_gather(_EVALUATE, server_module.evaluate_clients, observer, screen),
        reconnect_clients=_reconnect_clients,
    )
    for method, source in {
        "add_metrics_distributed_fit": "train",
        "add_loss_distributed": "evaluate",
        "add_metrics_distributed": "evaluate",
        "add_loss_centralized": "server",
        "add_metrics_centralized": "server",
    }.items():
        setattr(History, method, _reporting(getattr(History, method), source, observer))


def _gather(
    phase: _LegacyPhase,
    stock: _Gather,
    observer: LegacyRunObserver,
    screen: LegacyReplyScreen | None,
) -> _Gather:
    """Return the replacement for Flower's `fit_clients` or `evaluate_clients`."""

    def gather(
        client_instructions: _Pairs, max_workers: int | None, timeout: float | None, group_id: int
    ) -> tuple[_Pairs, list[Any]]:
        if client_instructions and all(type(p) is GridClientProxy for p, _ in client_instructions):
            return _call_together(phase, observer, screen, client_instructions, timeout, group_id)
        # The app's own proxies may do anything, so they are called as Flower calls them.
        results, failures = stock(client_instructions, max_workers, timeout, group_id)
        return sorted(results, key=lambda result: result[0].cid), failures

    return gather


def _call_together(
    phase: _LegacyPhase,
    observer: LegacyRunObserver,
    screen: LegacyReplyScreen | None,
    instructions: _Pairs,
    timeout: float | None,
    group_id: int,
) -> tuple[_Pairs, list[Any]]:
    """Send all instructions in one batch, and return results and failures as Flower does."""
    group = str(group_id) if group_id else ""
    proxies = {proxy.node_id: proxy for proxy, _ in instructions}
    results: _Pairs = []
    failures: list[Any] = []
    messages = []
    for proxy, ins in instructions:
        try:
            content = phase.encode(ins)
        except Exception as error:
            failures.append(error)
            continue
        messages.append(
            Message(content, proxy.node_id, phase.message_type, group_id=group, ttl=timeout)
        )
    if failures and not messages:  # Flower would go on, and never say why
        raise RunError(f"no client can be sent its config to {phase.message_type}: {failures[0]}")
    replies = instructions[0][0].grid.send_and_receive(messages)
    if screen:
        replies = screen.replace_unusable(replies, is_training=phase is _FIT)
    for reply in replies:
        try:
            if reply.has_error():
                raise ValueError(f"Message contains an Error (reason: {reply.error.reason}).")
            result = phase.decode(reply.content)
        except Exception as error:
            if not reply.has_error():
                client = client_of(reply.metadata.src_node_id)
                fault = Fault(
                    "error", f"client {client} sent a reply that cannot be read: {error!r}"
                )
                observer.dropped(reply, fault, has_arrived=True)
            failures.append(error)
            continue
        pair = (proxies[reply.metadata.src_node_id], result)
        (results if result.status.code == Code.OK else failures).append(pair)
    return results, failures


def _reconnect_clients(
    client_instructions: Sequence[tuple[Any, Any]], max_workers: int | None, timeout: float | None
) -> tuple[_Pairs, list[Any]]:
    # Over a Grid, reconnecting sends nothing, so Flower's future for every client is wasted.
    return [(p, p.reconnect(ins, timeout, None)) for p, ins in client_instructions], []


def _reporting(
    add: Callable[..., None], source: str, observer: LegacyRunObserver
) -> Callable[..., None]:
    """Wrap one of the `add_...` methods of `History`, so that it also tells the observer."""

    def add_and_report(self: History, server_round: int, *args: Any, **kwargs: Any) -> None:
        add(self, server_round, *args, **kwargs)
        (value,) = (*args, *kwargs.values())
        if server_round:  # round 0 is the model before training
            observer.measured(source, {"loss": value} if "loss" in add.__name__ else value)

    return add_and_report
