"""Runs the ClientApp for one call."""

import traceback
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from umbel.flower.app.file_watch import watching_files
from umbel.flower.app.identity import act_as, client_context
from umbel.flower.app.loading import app_traceback, load_client_app
from umbel.flower.app.module_state import ModuleState
from umbel.flower.app.out_of_memory import out_of_memory
from umbel.flower.app.pickled_client import PickledClient
from umbel.flower.app.project import Project
from umbel.flower.app.seeding import seed_everything
from umbel.flower.calls import Call, ClientState, Fault, PackedReply, build_message, damaged_fault
from umbel.flower.codec.compression.client import compress_reply, take_residuals
from umbel.flower.codec.compression.model import ModelCodec
from umbel.flower.codec.compression.update import decompress_update
from umbel.flower.codec.compression.vectors import PayloadError
from umbel.flower.codec.content import size_of
from umbel.flower.codec.legacy import legacy_metrics_in
from umbel.flower.codec.packing import Packed, pack, unpack
from umbel.flower.patches.clipping import patch_clipping


class ClientRunner:
    """Runs the ClientApp as whichever client a call is for.

    It imports the project's app once, or else makes a copy of the `pickled` app for each call.
    """

    def __init__(
        self, project: Project, clients: int, seed: int, pickled: PickledClient | None = None
    ) -> None:
        seed_everything(seed, "import")  # for a model that is built when its module is imported
        patch_clipping()
        self._app = pickled or load_client_app(project)
        if pickled:
            pickled.prepare(project)
            if on_worker_start := pickled.load().on_worker_start:
                on_worker_start()
        self._module_state = ModuleState()
        self._model_codec = ModelCodec()
        self._project = project
        self._clients = clients
        self._on_error: Callable[[int, BaseException], None] | None = None

    def debug(self, on_error: Callable[[int, BaseException], None]) -> None:
        """Leave tracing to a debugger, and give each exception to `on_error`, with its client."""
        self._on_error, self._module_state.leaves_tracing = on_error, True

    def answer_repeatably(self, call: Call, state: ClientState | None) -> PackedReply | Fault:
        """As `answer`, but the same whichever calls this process has run before, or with a warning.

        This may run the call more than once, so it is for simulations alone.
        """
        answer = self._answer_compressed if call.compression else self.answer
        with watching_files() as watch:
            outcome = self._module_state.run(call, lambda again: answer(again, state))
        files = watch.written()
        return (
            outcome._replace(files=files) if files and isinstance(outcome, PackedReply) else outcome
        )

    def answer(self, call: Call, client_state: ClientState | None) -> PackedReply | Fault:
        """Run one call for a client whose state so far is `client_state`.

        As in Flower, a call that raises leaves the client's state as it was. If the call has a
        `compression`, its content and its reply are in the form in which they travel.
        """
        context = client_context(self._project, call.client, self._clients)
        first_node_config = dict(context.node_config)
        if client_state:
            context.state, context.node_config = (
                unpack(client_state.state),
                dict(client_state.node_config),
            )
        message, residuals = (
            build_message(call.metadata, call.content),
            take_residuals(context.state),
        )
        act_as(context.node_id)
        try:
            if call.compression:
                message.content = self._model_codec.decompress(message.content)
                received = pack(message.content)  # the app may change or empty its message
            reply = self._run_app(call, message, context)
            self._check_reply(reply, context)
            body = reply.error if reply.has_error() else reply.content
            if call.compression and isinstance(body, RecordDict):
                body, residuals = compress_reply(body, unpack(received), call, residuals)
            for name, record in residuals.items():
                context.state[name] = record
            has_state = context.state or context.node_config != first_node_config
            return PackedReply(
                reply.metadata,
                pack(body) if isinstance(body, RecordDict) else body,
                ClientState(pack(context.state), context.node_config) if has_state else None,
            )
        except BaseException as error:  # `sys.exit()` in a client must not end its worker
            if self._on_error:
                self._on_error(call.client, error)
            return _fault_from(call.client, error, self._project.directory)

    def _answer_compressed(self, call: Call, state: ClientState | None) -> PackedReply | Fault:
        """Run the server's end of a compressed call too, so that the workers share that work."""
        assert call.compression
        sent = unpack(call.content)
        compressed = self._model_codec.compress(sent) or sent
        outcome = self.answer(call.with_content(pack(compressed)), state)
        if not (isinstance(outcome, PackedReply) and isinstance(outcome.body, Packed)):
            return outcome
        reply = unpack(outcome.body)
        try:
            body = decompress_update(reply, sent, call.compression.scheme)
        except PayloadError as error:
            return damaged_fault(call.client, error)
        return outcome._replace(body=pack(body), wire_bytes=size_of(reply))

    def _run_app(self, call: Call, message: Message, context: Context) -> Message:
        if not isinstance(app := self._app, PickledClient):
            seed_everything(*call.seed_key, in_worker=True)
            return app(message, context)
        copy = app.load(call.app_update).app
        seed_everything(*call.seed_key, in_worker=True)
        try:
            return copy(message, context)
        finally:
            del copy
            app.free_copies()

    def _check_reply(self, reply: object, context: Context) -> None:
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


def _fault_from(client: int, error: BaseException, app_directory: Path) -> Fault:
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
