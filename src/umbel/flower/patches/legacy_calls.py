"""Turns the legacy API's instructions into messages, and the replies into its results.

Flower calls each client from a pool of cores + 4 threads, and reads the results out of a set. That
limits the clients in flight, and sums their updates in a different order each time. Here all of a
phase's messages go to the Grid together, and the results come in the order of the clients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Parameters
from flwr.server import server as server_module

from umbel.errors import RunError
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.flower.codec.legacy import FIT_PARAMETERS, SpilledTensors
from umbel.flower.codec.spill import is_spilled
from umbel.flower.patches.client_manager import GridClientProxy
from umbel.flower.patches.versions import recorddict_compat as compat

Pairs = list[tuple[Any, Any]]
"""Proxies, each with its instructions or its result."""


class Gathered(NamedTuple):
    """What a legacy strategy aggregates."""

    results: Pairs
    failures: list[Any]


@dataclass(frozen=True, slots=True)
class LegacyPhase:
    """How `fit` or `evaluate` is carried in messages."""

    message_type: str
    encode: Callable[[Any], RecordDict]
    decode: Callable[[RecordDict], Any]
    call_proxies: Callable[..., tuple[Pairs, list[Any]]]
    """Flower's own function, which calls each proxy from a thread."""

    def messages(
        self, instructions: Pairs, number: int, ttl: float | None, failures: list[Any]
    ) -> list[Message]:
        """Make the messages. An instruction that cannot be encoded is added to `failures`."""
        group, contents, messages = str(number) if number else "", {}, []
        for proxy, ins in instructions:
            try:
                if id(ins) not in contents:
                    contents[id(ins)] = self.encode(ins)
            except Exception as error:
                failures.append(error)
                continue
            content = contents[id(ins)]
            messages.append(
                Message(content, proxy.node_id, self.message_type, group_id=group, ttl=ttl)
            )
        if failures and not messages:  # Flower would go on, and never say why
            raise RunError(
                f"no client can be sent its config to {self.message_type}: {failures[0]}"
            )
        return messages

    def results(
        self,
        replies: Sequence[Message],
        proxy_for: Callable[[int], Any],
        on_unreadable: Callable[[Message, Fault], None],
    ) -> Gathered:
        """Sort the replies into results and failures, as Flower does."""
        gathered = Gathered([], [])
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if reply.has_error():
                    raise ValueError(f"Message contains an Error (reason: {reply.error.reason}).")
                result = self.decode(reply.content)
            except Exception as error:
                if not reply.has_error():
                    reason = f"client {client_of(node)} sent a reply that cannot be read: {error!r}"
                    on_unreadable(reply, Fault("error", reason))
                gathered.failures.append(error)
                continue
            is_ok = result.status.code == Code.OK
            (gathered.results if is_ok else gathered.failures).append((proxy_for(node), result))
        return gathered

    def call_own_proxies(
        self, instructions: Pairs, max_workers: int | None, timeout: float | None, number: int
    ) -> Gathered:
        """The app's own proxies may do anything, so they are called as Flower calls them."""
        results, failures = self.call_proxies(instructions, max_workers, timeout, number)
        return Gathered(sorted(results, key=lambda result: result[0].cid), failures)


def has_own_proxies(instructions: Pairs) -> bool:
    """Whether any instruction is for a proxy of the app's own class."""
    return any(type(proxy) is not GridClientProxy for proxy, _ in instructions)


def arrays_of(parameters: object) -> ArrayRecord:
    """The weights in a `Parameters`. A subclass of `Server` may keep anything in its place."""
    if isinstance(parameters, Parameters) and parameters.tensors:
        return compat.parameters_to_arrayrecord(parameters, keep_input=True)
    return ArrayRecord()


def _fit_result(records: RecordDict) -> FitRes:
    """Decode a reply to `fit`, leaving spilled arrays on disk."""
    arrays = list(records.array_records[FIT_PARAMETERS].values())
    if not any(map(is_spilled, arrays)):
        return compat.recorddict_to_fitres(records, keep_input=False)
    records[FIT_PARAMETERS] = ArrayRecord()
    result = compat.recorddict_to_fitres(records, keep_input=False)
    result.parameters = Parameters(SpilledTensors(arrays), arrays[0].stype)
    return result


FIT = LegacyPhase(
    MessageType.TRAIN,
    lambda ins: compat.fitins_to_recorddict(ins, keep_input=True),
    _fit_result,
    server_module.fit_clients,
)
EVALUATE = LegacyPhase(
    MessageType.EVALUATE,
    lambda ins: compat.evaluateins_to_recorddict(ins, keep_input=True),
    compat.recorddict_to_evaluateres,
    server_module.evaluate_clients,
)
