"""Bad requests go to a cluster in the middle of a round, which must end as if none had."""

import asyncio
import socket
import ssl
import stat

import grpc
import httpx
import pytest

import umbel
from tests.cluster.labs import telltale
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.membership.node_folder import LEDGER_FILES, NODE_FILES, NodeFolder
from umbel.cluster.membership.roster import SignedRoster
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import MAX_FRAME_BYTES, CallResponse, EmptyMessage

WAITS = 'if (client, round) == (3, 2): note("working"); wait_until(lambda: notes("go on"))'


class Raw:
    def __init__(self, data):
        self.encode = lambda: data


async def chunks(*parts):
    for part in parts:
        yield part


def refusal(target, credentials, method, request, *body, at=None):
    async def call():
        peer = Peer(target, credentials, at)
        try:
            if method is protocol.REPLY:
                await peer.upload(method, request, chunks(*body))
            elif method in (protocol.BLOB, protocol.CALLS):
                async with peer.download(method, request) as download:
                    await download.next()
            else:
                await peer.ask(method, request, 20)
        except PeerError as error:
            return error
        finally:
            await peer.hang_up()

    return asyncio.run(call())


def speaks_to(port, folder=None, files=NODE_FILES):
    """Whether etcd answers over TLS, with the certificate in a folder or with none."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if folder:
        tls.load_cert_chain(folder / files[1], folder / files[2])
    try:
        with tls.wrap_socket(socket.create_connection(("127.0.0.1", port), 20)) as connection:
            connection.sendall(b"GET /version HTTP/1.0\r\n\r\n")
            return b"200 OK" in connection.recv(100)
    except OSError:
        return False


def check_strangers(a, stranger):
    assert refusal(a.me, a.credentials, protocol.VIEW, EmptyMessage()) is None
    disguised = stranger.credentials._replace(authority=a.credentials.authority)
    assert refusal(a.me, disguised, protocol.VIEW, EmptyMessage()).code == "UNAVAILABLE"
    anonymous = disguised._replace(certificate=None, key=None)
    assert refusal(a.me, anonymous, protocol.VIEW, EmptyMessage()).code == "UNAVAILABLE"
    with grpc.insecure_channel(str(a.me.address)) as plain, pytest.raises(grpc.RpcError):
        plain.unary_unary(f"/{protocol.SERVICE}/View")(b"{}", timeout=20)


def check_etcds_ports(a, client, stranger):
    for port in (a.me.address.port + 1, a.me.address.port + 2):
        assert speaks_to(port, a.path, LEDGER_FILES)
        assert not speaks_to(port)
        assert not speaks_to(port, client.path)
        assert not speaks_to(port, stranger.path, LEDGER_FILES)


def check_what_a_client_may_not(a, client):
    digest = "0" * 64
    for method, request in (
        (protocol.REPLICATE, protocol.ReplicateRequest(number=9, blobs={digest: 1})),
        (protocol.HANDOVER, protocol.HandoverRequest(epoch=1, commits=1, reason="")),
        (protocol.BLOB, protocol.BlobRequest(name=digest)),
        (protocol.ADMIT, EmptyMessage()),
        (protocol.TRANSFER_RAFT_LEADER, EmptyMessage()),
    ):
        assert (
            str(refusal(a.me, client.credentials, method, request)) == "only a voter may ask that"
        )
    promoted = (
        client.roster.model_copy(update={"version": 9}).model_dump_json().replace("false", "true")
    )
    forged = SignedRoster(text=promoted, signature=client.signed_roster.signature)
    assert "has not signed it" in str(refusal(a.me, client.credentials, protocol.ROSTER, forged))


def check_that_none_speaks_for_another(a, b, d):
    outcomes = [CallResponse(epoch=1, id=call, size_bytes=1) for call in range(1, 30)]
    (of_d,) = (o for o in outcomes if not refusal(a.me, d.credentials, protocol.IS_CALL_OPEN, o))
    assert refusal(a.me, b.credentials, protocol.REPLY, of_d, b".")
    assert refusal(a.me, d.credentials, protocol.IS_CALL_OPEN, of_d) is None
    assert "not this cluster's node" in str(
        refusal(a.me, a.credentials, protocol.VIEW, EmptyMessage(), at=b.me.address)
    )


def check_malformed_requests(a, b):
    methods = [m for m in vars(protocol).values() if isinstance(m, protocol.RpcMethod)]
    for method in methods:
        for data in (b"", b"\x80\x04pickle", b"[]", b"[" * 100_000):
            code = refusal(a.me, b.credentials, method, Raw(data)).code
            assert code == "INVALID_ARGUMENT" or method is protocol.REPLY  # see protocol.WANTED
    sneaky = Raw(b'{"name": "../../../node.key"}')
    assert refusal(a.me, b.credentials, protocol.BLOB, sneaky).code == "INVALID_ARGUMENT"
    huge = Raw(b" " * MAX_FRAME_BYTES + b"{}")
    assert refusal(a.me, b.credentials, protocol.VIEW, huge).code == "RESOURCE_EXHAUSTED"
    with socket.create_connection(a.me.address) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")


def test_bad_requests_are_refused_and_harm_nothing(make_app, make_lab, tmp_path):
    lab = make_lab(telltale(make_app, needs=4, train=WAITS), "abc", "d")
    (lab.directory / "d" / "node.key").chmod(0o644)
    lab.up()
    stranger = NodeFolder(umbel.init_cluster(tmp_path / "other", {"a": "127.0.0.1:1"})[0].folder)
    a, b, d = (NodeFolder(lab.directory / name) for name in "abd")
    lab.wait_until(lambda: lab.app.notes("working") and "b" in lab.view("a").table.profiles)
    lab.wait_until(lambda: lab.view("a").table.profiles["b"].calls == 2)

    check_strangers(a, stranger)
    check_etcds_ports(a, d, stranger)
    check_what_a_client_may_not(a, d)
    check_that_none_speaks_for_another(a, b, d)
    check_malformed_requests(a, b)
    assert not [c for p in lab.family("d") for c in p.net_connections() if c.status == "LISTEN"]
    assert stat.S_IMODE((d.path / "node.key").stat().st_mode) == 0o600
    assert "others could read node.key" in lab.printed("d")

    lab.app.note("go on")
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 1


def test_reply_that_is_malformed_or_too_large_costs_only_its_sender(make_app, make_lab):
    top = "from umbel.flower.codec import wire; encode = wire.encode"
    train = """
        wire.encode = encode
        if (client, round) == (1, 1):
            wire.encode = lambda body: encode(body)._replace(parts=[b"not protobuf"])
        if (client, round) == (1, 2):
            weights = np.zeros(100_000)
    """
    lab = make_lab(make_app(top=top, train=train), "a", "b", ledger="sqlite")
    settings = lab.directory / "a" / "node.toml"
    settings.write_text(settings.read_text().replace("4GB", "100kB"))
    lab.up()
    lab.finish()
    assert lab.clients_by_round() == {1: [0], 2: [0], 3: [0, 1]}
    assert "client 1 sent a reply that is malformed" in lab.printed("a")
    assert "has 800 kB, and message_limit in the node.toml of a is 100 kB" in lab.printed("a")


def test_nodes_are_added_and_revoked_while_training_runs(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=1), rounds=12, flags=["--linger", 0])
    lab.allow(1)
    lab.up()
    lab.run_to(1)
    added = umbel.add_node(lab.directory, "v", f"127.0.0.1:{next(free_ports())}", voter=True)
    assert (added.node.partition, added.told) == (3, ("a", "b", "c"))
    umbel.add_node(lab.directory, "phone")
    lab.run_to(2)  # a voter that has never run costs no majority
    lab.names += ["v", "phone"]
    lab.up("v", "phone")
    lab.wait_until(lambda: len(lab.view("a").table.online) == 5 and lab.view("v").model)
    lab.run_to(5)
    assert lab.clients_by_round()[5] == [0, 1, 2, 3, 4]

    old = NodeFolder(lab.directory / "a")
    for name in ("phone", "a"):
        umbel.revoke_node(lab.directory, name)
        assert lab.exits(name) == {name: 1}
        assert "error: this node has been revoked" in lab.printed(name)
        lab.kill(name)
    b = NodeFolder(lab.directory / "b")
    assert "revoked" in str(refusal(b.me, old.credentials, protocol.VIEW, EmptyMessage()))
    with pytest.raises(umbel.RunError, match="phone has been revoked"):
        umbel.cluster_status(lab.directory / "phone")
    lab.wait_until(lambda: not speaks_to(b.me.address.port + 2, old.path, LEDGER_FILES))
    lab.run_to(8)
    assert lab.clients_by_round()[8] == [1, 2, 3]

    # The newcomer is a full member in a's place: with one more gone, there is still a majority.
    lab.wait_until(lambda: etcd_members(b) == ["b", "c", "v"])
    lab.kill("c")
    lab.finish()


def etcd_members(folder):
    tls = ssl.create_default_context(cafile=folder.path / "ledger-ca.crt")
    tls.load_cert_chain(folder.path / "ledger.crt", folder.path / "ledger.key")
    url = f"https://127.0.0.1:{folder.listen.port + 1}/v3/cluster/member/list"
    members = httpx.post(url, json={}, verify=tls, trust_env=False).json()["members"]
    return sorted(m["name"].partition("-")[0] for m in members if not m.get("isLearner"))
