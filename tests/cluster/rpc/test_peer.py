import socket
import threading
from contextlib import suppress

from tests.cluster.lab import stateful_app
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.node_folder import NodeFolder


def test_client_whose_connection_was_forgotten_by_a_router_dials_again(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=2), "a", "b")
    # A router that forgets drops its far side, and resets the near one when that next sends.
    with Router(NodeFolder(lab.directory / "a")) as router:
        lab.allow(1)
        lab.start_nodes()
        lab.run_to(1)
        router.forget()
        assert lab.finish() == lab.simulated()


class Router:
    def __init__(self, folder):
        self._target = ("127.0.0.1", next(free_ports()))
        with (folder.path / "node.toml").open("a") as settings:
            settings.write(f'listen = "127.0.0.1:{self._target[1]}"\n')
        self._listener = socket.create_server(folder.me.address)
        self._far_sides = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def forget(self):
        for far in list(self._far_sides):
            with suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            self._far_sides.append(far)
            threading.Thread(target=self._copy, args=[far, near], daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
