"""The process in which a node's ClientApp runs, one call at a time."""

import math
import shutil
import signal
from dataclasses import replace

from flwr.app import RecordDict

from umbel.cluster.app.client_state import ClientStateFiles, LostStateError
from umbel.cluster.app.contents import compression_in
from umbel.cluster.app.ipc import AppSetup, CallDone, Ready, RunCall
from umbel.cluster.app.reply_cache import ReplyCache, damaged_state
from umbel.cluster.rpc.protocol import MAX_TEXT, CallRequest, CallResponse, RemoteFault
from umbel.errors import RunError
from umbel.flower.app.client import ClientRunner
from umbel.flower.app.identity import client_context
from umbel.flower.app.seeding import use_system_entropy
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.flower.codec import wire
from umbel.flower.codec.content import examples_in
from umbel.flower.codec.packing import Packed, pack, unpack
from umbel.profiling.monitor import CallMonitor
from umbel.runs.blobs import Document
from umbel.runs.disk import DiskFullError, writing
from umbel.runs.events import Notice
from umbel.runtime.ipc import Channel
from umbel.runtime.processes import flush_output
from umbel.runtime.shutdown import shut_down


def run(setup: AppSetup, channel: Channel) -> None:
    """Run the node's calls until it sends None. SIGINT ends a call, but not the process."""
    worker = _NodeWorker(setup, channel)
    channel.send(Ready())
    while command := channel.receive():
        channel.send(worker.handle(command))
        worker.monitor.release_memory()
    shut_down()


class _NodeWorker:
    def __init__(self, setup: AppSetup, channel: Channel) -> None:
        self._setup = setup
        self._channel = channel
        self._client = ClientRunner(setup.options.project, 0, setup.options.seed or 0)
        self._states = ClientStateFiles(setup.run_folder.states)
        # More rounds are no change to the ClientApp, after which it could answer a call anew.
        project = setup.options.project
        project = replace(project, run_config=setup.first_config or project.run_config)
        self._reply_cache = ReplyCache(setup.run_folder, project)
        self.monitor = CallMonitor()

    def handle(self, command: RunCall) -> CallDone | DiskFullError:
        request = command.request
        try:
            return self._answer(command)
        except DiskFullError as error:  # no failure: the call runs again once there is room
            return error
        except (Exception, KeyboardInterrupt) as error:
            cause = error if isinstance(error, RunError) else repr(error)
            return _failed(request, Fault("error", f"client {self._setup.partition}: {cause}"))

    def _answer(self, command: RunCall) -> CallDone:
        request = command.request
        with command.content.open("rb") as file:
            content = Document.read(file)
        digest = request.sha256  # which the node has checked
        if earlier := self._reply_cache.earlier_reply(request, digest):
            with writing(command.reply):
                size_bytes = shutil.copyfile(earlier, command.reply).stat().st_size
            response = CallResponse(
                epoch=request.epoch,
                id=request.id,
                size_bytes=size_bytes,
                sha256=earlier.stem,
                state=self._reply_cache.state_for(request),
            )
            return CallDone(response)
        return self._compute(command, _call_of(request, content, self._setup.partition), digest)

    def _compute(self, command: RunCall, call: Call, digest: str) -> CallDone:
        request, setup = command.request, self._setup
        if request.seed_key is None:
            use_system_entropy()
        context = client_context(setup.options.project, setup.partition, request.partitions)
        config = {**context.node_config, **(setup.options.node_config or {})}
        state, changes = self._state_for(request)
        self.monitor.start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            answer = self._client.answer(call, ClientState(state, config | changes))
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        profile = self.monitor.stop()
        flush_output()
        if not isinstance(answer, PackedReply):
            return _failed(request, answer)
        body = unpack(answer.body) if isinstance(answer.body, Packed) else answer.body
        reply = wire.encode(body)
        size_bytes = reply.write(command.reply)
        client_state = answer.state or ClientState(pack(RecordDict()), config)
        changes = {
            key: value
            for key, value in client_state.node_config.items()
            if config.get(key) != value
        }
        name = self._states.put(client_state.state, changes)
        sha256 = self._reply_cache.add(request, digest, reply, name)
        self._states.keep_only({name})
        response = CallResponse(
            epoch=request.epoch,
            id=request.id,
            size_bytes=size_bytes,
            sha256=sha256,
            state=name,
            app_seconds=profile.wall_seconds if profile else None,
        )
        return CallDone(
            response, profile, examples_in(body, "") if isinstance(body, RecordDict) else 0
        )

    def _state_for(self, request: CallRequest) -> ClientState:
        try:
            return self._states.get(self._reply_cache.state_for(request))
        except LostStateError:
            if not self._states.is_blank:
                raise RunError(damaged_state(self._setup.run_folder.states)) from None
            text = "this node's Context.state is missing from its disk, and starts empty"
            self._channel.send(Notice(round=0, text=text))
            return self._states.get(None)


def _call_of(request: CallRequest, document: Document, client: int) -> Call:
    content = wire.decode(document)
    if not isinstance(content, RecordDict):
        raise RunError("the message has no content")
    ttl = math.inf if request.ttl is None else request.ttl
    ids = request.message_id, request.message_type, request.group_id
    metadata, compression = wire.received_metadata(client, *ids, ttl), compression_in(document)
    return Call(client, metadata, pack(content), request.seed_key or (), compression=compression)


def _failed(request: CallRequest, fault: Fault) -> CallDone:
    def fit(text: str | None) -> str | None:
        return text and text.encode(errors="backslashreplace").decode()[-MAX_TEXT:]

    trouble = RemoteFault(
        cause=fault.cause,
        reason=fit(fault.reason[: MAX_TEXT // 8]) or "",
        traceback=fit(fault.traceback),
        place=fit(fault.place),
    )
    return CallDone(CallResponse(epoch=request.epoch, id=request.id, trouble=trouble))
