"""One call of a ClientApp, and the reply that the server gets for it."""

import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, Error, Message, Metadata, RecordDict, UserConfig
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE

from umbel.flower.clipping import allow_zero_updates
from umbel.flower.codec import Packed, pack, unpack
from umbel.flower.identity import RUN_ID, act_as, client_context
from umbel.flower.loading import app_traceback, load_client_app
from umbel.flower.out_of_memory import out_of_memory
from umbel.flower.project import Project
from umbel.flower.replies import legacy_metrics_in
from umbel.flower.seeding import seed_everything
from umbel.flower.spill import Extent
from umbel.runs.events import Cause

_ERROR_CODES: dict[Cause, int] = {
    "raised": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "crashed": ErrorCode.CLIENT_APP_CRASHED,
    "memory": ErrorCode.CLIENT_APP_CRASHED,
    "vram": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "timeout": ErrorCode.MESSAGE_UNAVAILABLE,
    "dropout": ErrorCode.NODE_UNAVAILABLE,
    "screened": ErrorCode.UNKNOWN,
    "error": ErrorCode.UNKNOWN,
}


class NodeState(NamedTuple):
    """What a client's context carries from one call to the next."""

    state: Packed
    node_config: UserConfig


class Call(NamedTuple):
    """A message for a client."""

    client: int
    metadata: Metadata
    content: Packed
    seed_key: tuple[int | str, ...]

    @property
    def message_type(self) -> str:
        """Such as "train" or "query.status"."""
        return self.metadata.message_type

    def with_blobs(self, blobs: tuple[bytes, ...]) -> "Call":
        """The same call, with these bytes for its arrays."""
        return Call(self.client, self.metadata, Packed(self.content.layout, blobs), self.seed_key)


class Answer(NamedTuple):
    """The reply that a ClientApp returned. `node` is None if the client has nothing to carry."""

    metadata: Metadata
    body: Packed | Error
    node: NodeState | None
    spilled: tuple[bytes | Extent, ...] = ()
    """The body's blobs, if they went by way of the disk."""

    @property
    def blobs(self) -> tuple[bytes, ...]:
        """The bytes of all its arrays."""
        body = self.body.blobs if isinstance(self.body, Packed) else ()
        return body + (self.node.state.blobs if self.node else ())


class Fault(NamedTuple):
    """Why a call gave no reply."""

    cause: Cause
    reason: str
    traceback: str | None = None
    place: str | None = None
    """The same for all errors of one type that were raised along the same lines."""
    blames_host: bool = False
    """Whether the machine is the cause, so that the same call could succeed on another."""


class Client:
    """Runs the app's ClientApp as any of its clients."""

    def __init__(self, project: Project, clients: int, seed: int) -> None:
        seed_everything(seed, "import")  # for a model that is built when its module is imported
        allow_zero_updates()
        self._app = load_client_app(project)
        self._project = project
        self._clients = clients

    def answer(self, call: Call, node: NodeState | None) -> Answer | Fault:
        """Handle one message. As in Flower, a call that raises leaves the state as it was."""
        context = client_context(self._project, call.client, self._clients)
        first_node_config = dict(context.node_config)
        if node:
            context.state, context.node_config = unpack(node.state), node.node_config
        message = _message(call.metadata, call.content)
        act_as(context.node_id)
        seed_everything(*call.seed_key, in_worker=True)
        try:
            reply = self._app(message, context)
            self._check(reply, context)
            carries = context.state or context.node_config != first_node_config
            return Answer(
                reply.metadata,
                reply.error if reply.has_error() else pack(reply.content),
                NodeState(pack(context.state), context.node_config) if carries else None,
            )
        except BaseException as error:  # `sys.exit()` in a client must not end its worker
            return _fault(call.client, error, self._project.directory)

    def _check(self, reply: object, context: Context) -> None:
        if not isinstance(reply, Message):
            raise TypeError(
                f"the ClientApp returned {type(reply).__name__}; "
                "return Message(content, reply_to=message)"
            )
        for key, value in legacy_metrics_in(reply.content).items() if reply.has_content() else ():
            if isinstance(value, list):  # the server could not read any of the reply
                raise TypeError(
                    f'the metric "{key}" is a list, and the legacy API carries only single '
                    "numbers, text and bytes"
                )
        if context.run_config != self._project.run_config:
            raise ValueError("Flower does not let a ClientApp change context.run_config")


def reply_to(call: Call, outcome: Answer | Fault) -> Message:
    """The message that the server gets: the client's own, or an error reply that names it."""
    if isinstance(outcome, Fault):
        return reply_with(call.metadata, outcome)
    reply = _message(outcome.metadata, outcome.body, outcome.spilled)
    set_message_id(reply, f"{call.metadata.message_id}-reply")
    return reply


def reply_with(asked: Metadata, body: RecordDict | Error | Fault) -> Message:
    """The reply to a message, from the node that it was sent to."""
    if isinstance(body, Fault):
        body = Error(_ERROR_CODES[body.cause], body.reason)
    reply = Message(body, reply_to=_message(asked, Error(ErrorCode.UNKNOWN)))
    set_message_id(reply, f"{asked.message_id}-reply")
    return reply


def in_place_of(reply: Message, fault: Fault) -> Message:
    """The error reply that the strategy gets instead of a client's own."""
    return _message(reply.metadata, Error(_ERROR_CODES[fault.cause], fault.reason))


def reply_to_unknown(message_id: str) -> Message:
    """What Flower's SuperLink answers when asked for the reply to a message that it lacks."""
    ids = SUPERLINK_NODE_ID, SUPERLINK_NODE_ID
    metadata = Metadata(RUN_ID, "", *ids, message_id, "", time.time(), 0, SYSTEM_MESSAGE_TYPE)
    reason = "no message with this id has been sent"
    reply = _message(metadata, Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))
    set_message_id(reply, f"{message_id}-unknown")
    return reply


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, for which Flower has no setter."""
    vars(message.metadata)["_message_id"] = message_id


def _message(
    metadata: Metadata, body: Packed | Error, spilled: Sequence[bytes | Extent] = ()
) -> Message:
    if isinstance(body, Error):
        return Message(error=body, metadata=metadata)  # type: ignore[call-overload,no-any-return]
    content = unpack(body, spilled)
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def _fault(client: int, error: BaseException, app_directory: Path) -> Fault:
    name = type(error).__name__
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    text = traceback.format_exception_only(error)[0].strip()
    shortage = out_of_memory(error, app_directory)
    return Fault(
        cause=shortage.resource if shortage else "raised",
        reason=f"client {client} raised {text}",
        traceback=app_traceback(error),
        place=f"{name} {lines}",
        blames_host=bool(shortage and shortage.is_real),
    )
