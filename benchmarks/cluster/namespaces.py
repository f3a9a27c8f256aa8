"""A network namespace for each node, and a router between them that delays and drops packets.

The router reads each namespace's TUN device, so it works on kernels that lack netem. TCP sees real
loss, and no packet can leave the machine.
"""

import heapq
import itertools
import os
import random
import selectors
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from umbel.cluster.demo.proxy import LinkDelay

PAYLOAD_SHARE = 1448 / 1500
"""How much of a full packet is left after the headers of IP and TCP."""

_QUEUE_PACKETS = 16
_RST = 4
_IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
# Run in a new namespace. It makes the TUN device, sends that to the router over a socket, and keeps
# the namespace alive until the socket closes.
_HOLDER_SCRIPT = """
import fcntl, os, socket, struct, subprocess, sys
ip, host, mtu, fd = sys.argv[1:]
tun = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH", b"wan", 0x1001))  # TUNSETIFF, bare IP packets
for step in ("link set lo up", f"address add {host}/24 dev wan", f"link set wan mtu {mtu} up"):
    subprocess.run([ip, *step.split()], check=True)
owner = socket.socket(fileno=int(fd))
socket.send_fds(owner, [b"."], [tun])
owner.recv(1)
"""


@cache
def can_make_namespaces() -> bool:
    """Whether this process may make network namespaces, which needs Linux and root."""
    if not (_IP and shutil.which("unshare") and shutil.which("nsenter")):
        return False
    trial = ["unshare", "-n", _IP, "tuntap", "add", "wan", "mode", "tun"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


class Namespaces:
    """The namespaces of some nodes, and the thread that routes packets between them.

    `links` has the delay from one node to another, and may be changed at any time. So may
    `rates_bps`, which limits a link's rate. Packets then wait their turn, or find the queue full.
    With a larger `packet_bytes`, the router needs less CPU.
    """

    def __init__(self, names: Sequence[str], packet_bytes: int = 1500) -> None:
        self.resets = 0
        """How many connections `reset_transfers` has broken."""
        self._packet_bytes = packet_bytes
        self._resetting: tuple[str, int, Counter[bytes]] | None = None
        self.links: dict[tuple[str, str], LinkDelay] = {}
        self.rates_bps: dict[tuple[str, str], float] = {}
        self._sent_by: dict[tuple[str, str], float] = {}
        self.same_link: dict[tuple[str, str], tuple[str, str]] = {}
        """For a pair whose packets go over another pair's link, with its rate and its queue."""
        self.carried_bytes: dict[tuple[str, str], int] = {}
        """What each link with a rate has carried, including the packets that it then lost."""
        self.hosts = {name: f"192.0.2.{number}" for number, name in enumerate(names, start=1)}
        self._holders = {name: self._make(host) for name, host in self.hosts.items()}
        self._is_open = True
        self._router = threading.Thread(target=self._route, daemon=True)
        self._router.start()

    def prefix(self, name: str) -> list[str]:
        """The words that, put before a command, run it in a node's namespace."""
        return ["nsenter", f"--net=/proc/{self._holders[name][0].pid}/ns/net"]

    @contextmanager
    def reset_transfers(self, name: str, after_bytes: int) -> Iterator[None]:
        """Reset each TCP connection of a node once it has carried so much in full packets.

        Only a transfer fills packets, so the connection breaks in the middle of one.
        """
        self._resetting = name, after_bytes, Counter()
        try:
            yield
        finally:
            self._resetting = None

    def close(self) -> None:
        """Remove the namespaces."""
        self._is_open = False
        self._router.join()
        for process, owner, tun in self._holders.values():
            os.close(tun)
            owner.close()
            process.wait()

    def _make(self, host: str) -> tuple[subprocess.Popen[bytes], socket.socket, int]:
        owner, theirs = socket.socketpair()
        with theirs:
            arguments = _IP, host, self._packet_bytes, theirs.fileno()
            script = [sys.executable, "-c", _HOLDER_SCRIPT, *map(str, arguments)]
            process = subprocess.Popen(["unshare", "-n", *script], pass_fds=[theirs.fileno()])
        (tun,) = socket.recv_fds(owner, 1, 1)[1]
        os.set_inheritable(tun, False)
        return process, owner, tun

    def _enqueue(self, pair: tuple[str, str], size_bytes: int) -> float | None:
        """When a link will have sent this packet, or None if it has no room for it."""
        now, pair = time.monotonic(), self.same_link.get(pair, pair)
        if not (rate_bps := self.rates_bps.get(pair)):
            return now
        start = max(now, self._sent_by.get(pair, 0))
        if (start - now) * rate_bps / 8 > _QUEUE_PACKETS * 1500:
            return None
        self.carried_bytes[pair] = self.carried_bytes.get(pair, 0) + size_bytes
        self._sent_by[pair] = start + 8 * size_bytes / rate_bps
        return self._sent_by[pair]

    def _reset_if_due(self, pair: tuple[str, str], packet: bytes) -> bytes:
        if not (resetting := self._resetting) or len(packet) < self._packet_bytes:
            return packet
        name, after_bytes, carried = resetting
        ends = packet[12:24]  # the two addresses and the two ports
        before, carried[ends] = carried[ends], carried[ends] + len(packet)
        if name not in pair or not before < after_bytes <= carried[ends]:
            return packet
        self.resets += 1
        return _with_reset_flag(packet)

    def _route(self) -> None:
        chance, order = random.Random(0), itertools.count()
        names = {socket.inet_aton(host): name for name, host in self.hosts.items()}
        in_flight: list[tuple[float, int, str, bytes]] = []
        last_due: dict[tuple[str, str], float] = {}
        with selectors.DefaultSelector() as selector:
            for name, (*_, tun) in self._holders.items():
                selector.register(tun, selectors.EVENT_READ, name)
            while self._is_open:
                for key, _ in selector.select(
                    in_flight[0][0] - time.monotonic() if in_flight else 0.1
                ):
                    packet = os.read(key.fd, 1 << 16)
                    pair = key.data, names.get(packet[16:20], "")
                    packet = self._reset_if_due(pair, packet)
                    link = self.links.get(pair, LinkDelay())
                    sent_at = self._enqueue(pair, len(packet))
                    if pair[1] and sent_at and chance.random() >= link.loss:
                        # As on a real link, jitter does not reorder the packets.
                        due = max(sent_at + link.one_way_seconds(chance), last_due.get(pair, 0))
                        last_due[pair] = due
                        heapq.heappush(in_flight, (due, next(order), pair[1], packet))
                while in_flight and in_flight[0][0] <= time.monotonic():
                    *_, target, packet = heapq.heappop(in_flight)
                    with suppress(OSError):
                        os.write(self._holders[target][2], packet)


def _with_reset_flag(packet: bytes) -> bytes:
    """Set RST in a TCP packet whose IP header has 20 bytes, and adjust its checksum (RFC 1624)."""
    changed = bytearray(packet)
    changed[33] |= _RST
    changed[36:38] = ((int.from_bytes(packet[36:38]) - _RST) % 0xFFFF).to_bytes(2)
    return bytes(changed)
