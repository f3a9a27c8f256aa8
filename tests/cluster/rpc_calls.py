"""Calls that a test makes to a running node, or to its etcd, with any credentials."""

import asyncio
import socket
import ssl

from umbel.cluster.membership.node_folder import NODE_FILES
from umbel.cluster.rpc import protocol
from umbel.cluster.rpc.peer import Peer, PeerError

UPLOADS = (protocol.REPLY, protocol.TEST_UPLINK)


async def chunks(*parts):
    for part in parts:
        yield part


def refusal(target, credentials, method, request, *body, at=None):
    async def call():
        peer = Peer(target, credentials, at)
        try:
            if method in UPLOADS:
                await peer.upload(method, request, chunks(*body))
            elif method in (protocol.BLOB, protocol.CALLS, protocol.TEST_DOWNLINK):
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
