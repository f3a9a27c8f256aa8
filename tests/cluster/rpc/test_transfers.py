"""Transfers that break, over real connections between two nodes' parts in one process."""

import asyncio
import hashlib
import os
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest

import umbel
from tests.cluster.lab import loopback_nodes
from tests.cluster.rpc_calls import chunks
from umbel.cluster.app.ipc import Dispatch
from umbel.cluster.calls.dispatcher import CallDispatcher
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.replication import weights
from umbel.cluster.replication.replica_store import ReplicaStore
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.partials import PartialFiles
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import CallRequest, CallResponse, FileHeader, WeightsHeader
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.rpc.transfers import BrokenTransferError, Transfers
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import ChangeSignal
from umbel.cluster.telemetry.liveness import Liveness
from umbel.runs.blobs import Blobs

DATA, OTHER = os.urandom(300_000), os.urandom(300_000)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def folders(tmp_path):
    made = umbel.init_cluster(tmp_path / "lab", loopback_nodes(3), ledger="sqlite")
    return [NodeFolder(node.folder) for node in made]


def run_folder_of(folder):
    (run_folder := NodeRunFolder(folder.path, "default")).prepare()
    return run_folder


class CutLink:
    """Ends each download after `frames` frames, and counts the bytes that follow the headers."""

    def __init__(self, frames):
        self.frames, self.sent_bytes, self.attempts_left = frames, 0, 1000

    @asynccontextmanager
    async def serving(self, folder, method, handle):
        async def cut(sender, request):
            self.attempts_left -= 1
            async with aclosing(handle(sender, request)) as frames:
                for number in range(self.frames if self.attempts_left >= 0 else 0):
                    if frame := await anext(frames, None):
                        self.sent_bytes += len(frame) if number else 0
                        yield frame

        (server := RpcServer(folder)).add_download(method, cut)
        async with server.listening(folder.listen):
            yield


@pytest.mark.parametrize("is_damaged", [False, True], ids=["intact", "damaged by a power cut"])
def test_blob_goes_on_after_cuts_and_a_restart(folders, is_damaged):
    source, target, _ = folders
    theirs, ours = map(run_folder_of, (source, target))
    name, link = Blobs(theirs.blobs).put_bytes([DATA]), CutLink(frames=3)

    async def main():
        peers, breaks = PeerPool(target), []

        def fetch_in_a_new_process():
            store = ReplicaStore(ours, None, peers, Transfers(lambda: breaks.append(1)))
            return store.ensure({name: len(DATA)}, [source.me])

        serve = ReplicaStore(theirs, None, None, Transfers()).serve_blob
        async with link.serving(source, protocol.BLOB, serve):
            link.attempts_left = 2
            assert not await fetch_in_a_new_process()
            (partial,) = ours.incoming.iterdir()
            assert (partial.read_bytes(), len(breaks)) == (DATA[: link.sent_bytes], 2)
            if is_damaged:
                partial.write_bytes(bytes(link.sent_bytes))
            link.attempts_left = 1000
            assert await fetch_in_a_new_process()
            await peers.hang_up()

    asyncio.run(main())
    assert Blobs(ours.blobs).path(name).read_bytes() == DATA
    assert link.sent_bytes == len(DATA) * (2 if is_damaged else 1)
    assert not list(ours.incoming.iterdir())


def test_pull_ends_although_rounds_outrun_it_and_a_later_pull_gets_the_newest(
    folders, tmp_path, monkeypatch
):
    source, target, _ = folders
    link, out = CutLink(frames=5), tmp_path / "out" / "my [best].safetensors"
    out.parent.mkdir()

    def model_of(number):
        return bytes([number]) + DATA

    def export(_run_folder, view):
        (file := tmp_path / f"export-{view.model}").write_bytes(data := model_of(view.model))
        header = WeightsHeader(size_bytes=len(data), sha256=sha256(data), round=view.model)
        return header, files.append(file.open("rb")) or files[-1]

    files, rounds = [], iter(range(1, 100))
    monkeypatch.setattr(weights, "open_weights", export)
    server = weights.WeightsServer(None, Transfers())

    def serve(_sender, request):
        return server.send(SimpleNamespace(ending=None, model=next(rounds)), request)

    async def main():
        peer = PeerPool(target)[source.me]
        async with link.serving(source, protocol.WEIGHTS, serve):
            link.attempts_left = 1
            with pytest.raises(PeerError, match="have arrived, and are kept"):
                await weights.fetch_weights(peer, Transfers(), out)
            assert not out.exists()
            link.attempts_left, link.sent_bytes = 1000, 0
            header = await weights.fetch_weights(peer, Transfers(), out)
            await peer.hang_up()
        return header

    header = asyncio.run(main())
    for file in files:
        file.close()
    assert (header.round, out.read_bytes()) == (3, model_of(3))
    assert link.sent_bytes == len(model_of(3))
    assert list(out.parent.iterdir()) == [out]


def test_only_the_latest_partials_are_kept_and_no_offset_is_believed(tmp_path):
    names = [sha256(bytes([number])) for number in range(4)]
    for name in names:
        with PartialFiles(tmp_path / "blob", limit=2).open(name) as file:
            file.write(b"abc")
        os.utime(file_of := PartialFiles(tmp_path / "blob").path(name), (0, names.index(name)))
    assert sorted(path.name.split(".")[1] for path in tmp_path.iterdir()) == sorted(names[2:])
    header = FileHeader(size_bytes=9, sha256=names[-1], offset=4)
    with pytest.raises(BrokenTransferError, match="not here"):
        asyncio.run(Transfers().receive(chunks(b"12345"), header, PartialFiles(tmp_path / "blob")))
    assert file_of.read_bytes() == b"abc"


def test_reply_goes_on_only_from_its_own_bytes_and_is_passed_on_once(folders):
    leader, client = folders[0], folders[1].me
    run_folder, replies = run_folder_of(leader), []

    def response(data, offset=0, call=1):
        fields = {"size_bytes": len(data), "sha256": sha256(data), "offset": offset}
        return CallResponse(epoch=1, id=call, **fields)

    async def main():
        parts = ChangeSignal(), Transfers(), Liveness(leader, None)
        dispatcher = CallDispatcher(leader, run_folder, *parts, "app", 1, replies.append)

        def open_call(number):
            request = CallRequest.model_construct(epoch=1, id=number)
            dispatcher.dispatch(Dispatch(client.partition, request))

        async def send_a_part(data, call=1):
            with pytest.raises(RefusedError):
                await dispatcher.receive_reply(client, response(data, 0, call), chunks(data[:1000]))

        async def stalled():
            yield DATA[:2000]
            await asyncio.Event().wait()

        open_call(1)
        await send_a_part(OTHER)
        assert dispatcher.reply_held(client, response(DATA)).offset == 0
        with pytest.raises(RefusedError, match="not here"):
            await dispatcher.receive_reply(client, response(DATA, 1000), chunks(DATA[1000:]))

        dead = asyncio.create_task(dispatcher.receive_reply(client, response(DATA), stalled()))
        while dispatcher.reply_held(client, response(DATA)).offset != 2000:
            await asyncio.sleep(0.001)
        assert len(list(run_folder.spool.iterdir())) == 1
        await dispatcher.receive_reply(client, response(DATA, 2000), chunks(DATA[2000:]))
        with pytest.raises(RefusedError, match="later upload"):
            await dead
        with pytest.raises(RefusedError, match="no such call"):
            dispatcher.reply_held(client, response(DATA))
        (reply,) = replies
        assert reply.reply.read_bytes() == DATA
        reply.reply.unlink()

        open_call(2)
        await send_a_part(DATA, call=2)
        with pytest.raises(RefusedError, match="damaged"):
            await dispatcher.receive_reply(client, response(DATA, 1000, 2), chunks(OTHER[1000:]))
        assert dispatcher.reply_held(client, response(DATA, 0, 2)).offset == 0
        await dispatcher.receive_reply(client, response(DATA, 0, 2), chunks(OTHER))
        assert replies[1].response.trouble.reason == "client 1's reply is damaged"

        open_call(3)
        await send_a_part(DATA, call=3)
        dispatcher.dispatch(Dispatch(client.partition, None))
        assert not list(run_folder.spool.iterdir())

    asyncio.run(main())
