import asyncio
import os
import socket
import threading
import tracemalloc

import pytest

from umbel.runtime.ipc import AsyncChannel, Channel, ChannelClosedError, Spool

WEIGHTS = bytes(range(256)) * 40_000


@pytest.fixture
def channels():
    ends = [Channel(end.detach()) for end in socket.socketpair()]
    yield ends
    for end in ends:
        end.close()


def test_weights_are_sent_without_a_copy(channels):
    sender, receiver = channels
    buffer = bytearray(1 << 16)

    def drain():
        while receiver.socket.recv_into(buffer):
            pass

    (drainer := threading.Thread(target=drain)).start()
    tracemalloc.start()
    sender.send({"weights": WEIGHTS})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sender.close()
    drainer.join()
    assert peak < len(WEIGHTS) / 10


def test_descriptors_come_with_their_object(channels):
    sender, receiver = channels
    read_end, write_end = os.pipe()
    sender.send("a pipe", [write_end])
    (copy,), item = receiver.receive_fds(), receiver.receive()
    os.write(copy, b"through it")
    assert (item, os.read(read_end, 100)) == ("a pipe", b"through it")
    for fd in (read_end, write_end, copy):
        os.close(fd)


def test_half_a_frame_is_a_closed_channel(channels):
    sender, receiver = channels
    sender.send("whole")
    sender.socket.sendall(bytes(5))
    sender.close()
    assert receiver.receive() == "whole"
    with pytest.raises(ChannelClosedError):
        receiver.receive()


def test_an_event_loop_and_a_blocking_end_understand_each_other():
    ours, theirs = socket.socketpair()

    def echo_twice(channel):
        for _ in range(2):
            channel.send(channel.receive())
        channel.close()

    async def talk():
        channel = AsyncChannel(*await asyncio.open_unix_connection(sock=ours))
        channel.send([WEIGHTS, 1])
        channel.send(None)
        assert [await channel.receive(), await channel.receive()] == [[WEIGHTS, 1], None]
        with pytest.raises(ChannelClosedError):
            await channel.receive()
        assert not channel.is_open
        channel.close()

    threading.Thread(target=echo_twice, args=[Channel(theirs.detach())]).start()
    asyncio.run(talk())


def test_a_spool_gives_each_object_once_and_nothing_from_before_it_was_cleared():
    reader = Spool()
    writer = Spool(reader.fd)
    reader.clear()
    writer.append("a long first object")
    writer.append(2)
    assert (list(reader.read_new()), list(reader.read_new())) == (["a long first object", 2], [])
    reader.clear()
    writer.rewind()
    writer.append(3)
    assert list(reader.read_new()) == [3]
    os.close(reader.fd)
