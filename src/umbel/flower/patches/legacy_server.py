"""Makes Flower's legacy server repeatable, and lets the scheduler see a whole round at once.

Flower calls each client from a pool of cores + 4 threads, and reads the results out of a set. That
caps the clients in flight, and sums their updates in another order each time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from flwr.app import Array, ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import History, Server, ServerConfig
from flwr.server import server as server_module
from flwr.server.compat import app as compat_app
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import default_workflows
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid

from umbel.errors import RunError
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.flower.codec.spill import is_spilled
from umbel.flower.patches.aggregation.intake import NothingToAverageError

_Pairs = list[tuple[Any, Any]]
_Gather = Callable[..., tuple[_Pairs, list[Any]]]


class Scorekeeper(Protocol):
    """Hears how a legacy run is going."""

    def expect(self, rounds: int) -> None:
        """This many rounds are to come."""

    def measured(self, source: str, metrics: object) -> None:
        """The present round has these metrics."""

    def discarded(self, cause: str) -> None:
        """The present round's training gives no model."""

    def dropped(self, reply: Message, fault: Fault | None, *, has_arrived: bool) -> None:
        """The strategy does not get this reply."""


class Sieve(Protocol):
    """Screens the replies before the strategy gets them."""

    def begin(self, strategy: object) -> None:
        """The next rounds are for this strategy."""

    def sieve(self, replies: Sequence[Message], *, is_training: bool) -> list[Message]:
        """The replies, with an error in place of each that is unfit."""


@dataclass(frozen=True, slots=True)
class _Phase:
    message_type: str
    encode: Callable[[Any], RecordDict]
    decode: Callable[[RecordDict], Any]


class _SpilledTensors(list[Any]):
    """The `tensors` of a reply that is on disk. Each is read when it is asked for."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            return _SpilledTensors(item)
        return item.data if isinstance(item, Array) else item

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Iterator[bytes]:
        return (self[index] for index in reversed(range(len(self))))

    def __eq__(self, other: object) -> bool:
        return [*self] == other

    def __ne__(self, other: object) -> bool:
        return [*self] != other

    def __add__(self, other: list[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce_ex__(self, _protocol: object) -> Any:
        return list, ([*self],)

    def copy(self) -> Any:
        return self[:]

    def pop(self, index: Any = -1) -> Any:
        tensor = self[index]
        del self[index]
        return tensor


def _fit_result(records: RecordDict) -> FitRes:
    arrays = list(records.array_records["fitres.parameters"].values())
    if not any(map(is_spilled, arrays)):
        return compat.recorddict_to_fitres(records, keep_input=False)
    records["fitres.parameters"] = ArrayRecord()
    result = compat.recorddict_to_fitres(records, keep_input=False)
    result.parameters = Parameters(_SpilledTensors(arrays), arrays[0].stype)
    return result


_FIT = _Phase(
    MessageType.TRAIN,
    lambda ins: compat.fitins_to_recorddict(ins, keep_input=True),
    _fit_result,
)
_EVALUATE = _Phase(
    MessageType.EVALUATE,
    lambda ins: compat.evaluateins_to_recorddict(ins, keep_input=True),
    compat.recorddict_to_evaluateres,
)


def install_legacy(
    score: Scorekeeper,
    sieve: Sieve | None,
    check: Callable[[ArrayRecord], None],
    keep: Callable[[ArrayRecord], None],
) -> None:
    """Adapt the legacy server. `check` is given each round's weights, and `keep` the final ones."""
    run_fl, fit_round = server_module.run_fl, Server.fit_round
    fit_workflow = default_workflows.default_fit_workflow

    def run_and_keep(server: Server, config: ServerConfig) -> History:
        score.expect(config.num_rounds)
        if sieve:
            sieve.begin(server.strategy)
        history = run_fl(server, config)
        if server.parameters.tensors:
            keep(compat.parameters_to_arrayrecord(server.parameters, keep_input=True))
        return history

    def fit_and_check(self: Server, server_round: int, timeout: float | None) -> Any:
        try:
            result = fit_round(self, server_round, timeout)
        except NothingToAverageError as error:
            score.discarded(str(error))
            return None
        if result and isinstance(result[0], Parameters):
            check(compat.parameters_to_arrayrecord(result[0], keep_input=True))
        return result

    def fit_in_workflow(grid: Grid, context: Context) -> None:
        try:
            fit_workflow(grid, context)
        except NothingToAverageError as error:
            score.discarded(str(error))

    vars(compat_app)["run_fl"] = run_and_keep
    vars(default_workflows)["default_fit_workflow"] = fit_in_workflow
    Server.fit_round = fit_and_check  # type: ignore[method-assign]
    vars(server_module).update(
        fit_clients=_gather(_FIT, server_module.fit_clients, score, sieve),
        evaluate_clients=_gather(_EVALUATE, server_module.evaluate_clients, score, sieve),
        reconnect_clients=_reconnect_clients,
    )
    for method, source in {
        "add_metrics_distributed_fit": "train",
        "add_loss_distributed": "evaluate",
        "add_metrics_distributed": "evaluate",
        "add_loss_centralized": "server",
        "add_metrics_centralized": "server",
    }.items():
        setattr(History, method, _reporting(getattr(History, method), source, score))


def weights_in_state(context: Context) -> ArrayRecord | None:
    """The weights that a workflow or a custom loop has left in the server's state."""
    records = context.state.array_records
    names = (MAIN_PARAMS_RECORD, "arrays", "weights", "model")
    return next((records[name] for name in names if name in records), None)


def is_fit_result(content: RecordDict) -> bool:
    """Whether it is what a legacy client's `fit` has returned."""
    return "fitres.parameters" in content


def refusal_in(content: RecordDict) -> str | None:
    """What a legacy client says if its status is not OK, as when it has no `fit`."""
    status = content.get("fitres.status") or content.get("evaluateres.status")
    if status and status.get("code", Code.OK.value) != Code.OK.value:
        return str(status.get("message"))
    return None


def tensors_of(parameters: object) -> dict[str, Array | bytes]:
    """A result's arrays, under the keys that a message has for them. None is read from the disk."""
    tensors = getattr(parameters, "tensors", [])
    held = list.__iter__(tensors) if isinstance(tensors, list) else tensors
    return {str(index): tensor for index, tensor in enumerate(held)}


def _gather(phase: _Phase, stock: _Gather, score: Scorekeeper, sieve: Sieve | None) -> _Gather:
    def gather(
        client_instructions: _Pairs, max_workers: int | None, timeout: float | None, group_id: int
    ) -> tuple[_Pairs, list[Any]]:
        if client_instructions and all(type(p) is GridClientProxy for p, _ in client_instructions):
            return _call_together(phase, score, sieve, client_instructions, timeout, group_id)
        # The app's own proxies may do anything, so they are called as Flower calls them.
        results, failures = stock(client_instructions, max_workers, timeout, group_id)
        return sorted(results, key=lambda result: result[0].cid), failures

    return gather


def _call_together(
    phase: _Phase,
    score: Scorekeeper,
    sieve: Sieve | None,
    instructions: _Pairs,
    timeout: float | None,
    group_id: int,
) -> tuple[_Pairs, list[Any]]:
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
    if sieve:
        replies = sieve.sieve(replies, is_training=phase is _FIT)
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
                score.dropped(reply, fault, has_arrived=True)
            failures.append(error)
            continue
        pair = (proxies[reply.metadata.src_node_id], result)
        (results if result.status.code == Code.OK else failures).append(pair)
    return results, failures


def _reconnect_clients(
    client_instructions: Sequence[tuple[Any, Any]], max_workers: int | None, timeout: float | None
) -> tuple[_Pairs, list[Any]]:
    # This sends nothing over a Grid, but Flower makes a future for every client, idle or not.
    return [(p, p.reconnect(ins, timeout, None)) for p, ins in client_instructions], []


def _reporting(add: Callable[..., None], source: str, score: Scorekeeper) -> Callable[..., None]:
    def add_and_report(self: History, server_round: int, *args: Any, **kwargs: Any) -> None:
        add(self, server_round, *args, **kwargs)
        (value,) = (*args, *kwargs.values())
        if server_round:  # round 0 is the model before training
            score.measured(source, {"loss": value} if "loss" in add.__name__ else value)

    return add_and_report
