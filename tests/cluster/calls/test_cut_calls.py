"""A client whose link breaks again and again, and which is restarted in the middle of transfers."""

import socket
import threading
import time
from contextlib import suppress

from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.node_folder import NodeFolder

MODEL_BYTES = 4_000_000
CUT_BYTES = 700_000

CLIENT = """
    app = ClientApp()

    @app.train()
    def train(message, context):
        note("calls")
        weights = message.content["arrays"]["w"].numpy() + np.random.default_rng().random()
        content = {"arrays": model(weights), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)
"""
SERVER = f"""
    from flwr.serverapp.strategy import FedAvg

    app = ServerApp()

    @app.main()
    def main(grid, context):
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
        strategy.start(grid, model(np.random.default_rng(0).random({MODEL_BYTES // 8})), 1)
"""


def test_message_reply_and_weights_each_cross_a_bad_link_about_once(make_app, make_pair):
    app = make_app(client=CLIENT, server=SERVER)
    lab = make_pair(app, seed=None, flags=["--no-aggregator-training", "--linger", "5min"])

    def restart_after(direction, size_bytes):
        router.hold_at = direction, size_bytes
        lab.wait_until(lambda: router.is_holding)
        lab.start_nodes("b")

    with CuttingRouter(NodeFolder(lab.directory / "a")) as router:
        router.hold_at = "down", MODEL_BYTES // 2
        lab.start_nodes()
        restart_after("down", MODEL_BYTES // 2)
        restart_after("up", MODEL_BYTES // 2)
        restart_after("down", 2 * MODEL_BYTES - 2 * CUT_BYTES)
        router.hold_at = None
        lab.finish()
    assert (lab.clients_by_round(), len(app.notes("calls"))) == ({1: [1]}, 1)
    # Starting over would never end, and doing so only after a restart would cost a half more.
    assert MODEL_BYTES < router.carried["up"] < 1.4 * MODEL_BYTES
    assert 2 * MODEL_BYTES < router.carried["down"] < 2.4 * MODEL_BYTES
    assert not list(lab.directory.rglob("*.partial"))


class CuttingRouter:
    """Ends a connection after CUT_BYTES. Past `hold_at`, it lets nothing through."""

    def __init__(self, folder):
        self.carried, self.hold_at = {"up": 0, "down": 0}, None
        self._target = ("127.0.0.1", next(free_ports()))
        with (folder.path / "node.toml").open("a") as settings:
            settings.write(f'listen = "127.0.0.1:{self._target[1]}"\n')
        self._listener = socket.create_server(folder.me.address)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @property
    def is_holding(self):
        return (hold_at := self.hold_at) and self.carried[hold_at[0]] >= hold_at[1]

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            threading.Thread(target=self._copy, args=[far, near, "down"], daemon=True).start()
            self._copy(near, far, "up")

    def _copy(self, source, target, direction):
        left = CUT_BYTES
        with suppress(OSError):
            while left > 0 and not self.is_holding and (data := source.recv(1 << 14)):
                target.sendall(data)
                left -= len(data)
                self.carried[direction] += len(data)
                time.sleep(0.002)  # the link's rate
        time.sleep(0.1)  # and the time until a router's reset arrives
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
