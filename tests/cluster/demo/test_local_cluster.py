import os
import socket
from contextlib import ExitStack

from umbel.cluster.demo.local_cluster import _connection_ports, free_ports


def test_connections_that_share_a_local_port_are_told_apart():
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        local, expected = ("127.0.0.1", next(free_ports())), set()
        for server in servers:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            client.bind(local)
            client.connect(server.getsockname())
            expected.add((local[1], server.getsockname()[1]))
        assert expected <= dict(_connection_ports([os.getpid()])).keys()
