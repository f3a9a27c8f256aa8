"""Bad requests go to a cluster in the middle of a round, which must end as if none had."""

import socket
import stat

import grpc
import pytest

import umbel
from tests.cluster.lab import stateful_app
from tests.cluster.rpc_calls import UPLOADS, refusal, speaks_to
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder
from umbel.cluster.membership.roster import SignedRoster
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.protocol import MAX_FRAME_BYTES, CallResponse, EmptyMessage

WAITS = 'if (client, round) == (3, 2): note("working"); wait_until(lambda: notes("go on"))'


class Raw:
    def __init__(self, data):
        self.encode = lambda: data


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
    assert "not been asked" in str(
        refusal(a.me, client.credentials, protocol.TEST_DOWNLINK, EmptyMessage())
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
            assert code == "INVALID_ARGUMENT" or method in UPLOADS  # gRPC may hide their refusal
    sneaky = Raw(b'{"name": "../../../node.key"}')
    assert refusal(a.me, b.credentials, protocol.BLOB, sneaky).code == "INVALID_ARGUMENT"
    huge = Raw(b" " * MAX_FRAME_BYTES + b"{}")
    assert refusal(a.me, b.credentials, protocol.VIEW, huge).code == "RESOURCE_EXHAUSTED"
    with socket.create_connection(a.me.address) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")


def test_bad_requests_are_refused_and_harm_nothing(make_app, make_lab, tmp_path):
    lab = make_lab(stateful_app(make_app, needs=4, train=WAITS), "abc", "d", ledger="etcd")
    (lab.directory / "d" / "node.key").chmod(0o644)
    lab.start_nodes()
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
    assert "others could read node.key" in lab.output_of("d")

    lab.app.note("go on")
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 1
