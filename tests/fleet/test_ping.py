from pathlib import Path

import pytest

import umbel
from umbel.fleet.ping import Ping, read_pings

LINUX = """\
PING pi-2.lan (192.0.2.2) 56(84) bytes of data.
64 bytes from pi-2.lan (192.0.2.2): icmp_seq=1 ttl=64 time=10.0 ms
64 bytes from pi-2.lan (192.0.2.2): icmp_seq=2 ttl=64 time=14.0 ms
64 bytes from pi-2.lan (192.0.2.2): icmp_seq=2 ttl=64 time=99.0 ms (DUP!)
64 bytes from pi-2.lan (192.0.2.2): icmp_seq=4 ttl=64 time=12.0 ms
"""
SUMMARY = """
--- pi-2.lan ping statistics ---
4 packets transmitted, 3 received, +1 duplicates, 25% packet loss, time 3004ms
rtt min/avg/max/mdev = 10.001/12.004/14.002/1.633 ms
"""
LOST = """\
PING 192.0.2.9 (192.0.2.9) 56(84) bytes of data.
From 192.0.2.1 icmp_seq=1 Destination Host Unreachable

--- 192.0.2.9 ping statistics ---
3 packets transmitted, 0 received, +1 errors, 100% packet loss, time 2040ms
"""
BUSYBOX = """\
PING 192.0.2.3 (192.0.2.3): 56 data bytes
64 bytes from 192.0.2.3: seq=0 ttl=42 time=2.000 ms
64 bytes from 192.0.2.3: seq=1 ttl=42 time=4.000 ms

--- 192.0.2.3 ping statistics ---
2 packets transmitted, 2 packets received, 0% packet loss
round-trip min/avg/max = 2.000/3.000/4.000 ms
"""
WINDOWS = """
Pinging gateway [192.0.2.1] with 32 bytes of data:\r
Reply from 192.0.2.1: bytes=32 time<1ms TTL=64\r
Reply from 192.0.2.7: Destination host unreachable.\r

Ping statistics for 192.0.2.1:\r
    Packets: Sent = 2, Received = 2, Lost = 0 (0% loss),\r
"""


def read(text, encoding="utf-8"):
    Path("ping.txt").write_bytes(text.encode(encoding))
    return list(read_pings(Path("ping.txt")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LINUX + SUMMARY, Ping("pi-2.lan", "192.0.2.2", 12.004, 1.633, 0.25)),
        (LINUX, Ping("pi-2.lan", "192.0.2.2", 12, pytest.approx(1.633, abs=1e-3), 0.25)),
        (LINUX.split("\n")[0] + SUMMARY, Ping("pi-2.lan", "192.0.2.2", 12.004, 1.633, 0.25)),
        (
            LINUX.replace("PING pi-2.lan (192.0.2.2)", "PING pi(pi.lan (fd00::2))") + SUMMARY,
            Ping("pi", "fd00::2", 12.004, 1.633, 0.25),
        ),
        (LOST, Ping("192.0.2.9", "192.0.2.9", None, 0, 1)),
        (BUSYBOX, Ping("192.0.2.3", "192.0.2.3", 3, 1, 0)),
    ],
    ids=["linux", "cut off", "quiet", "IPv6", "all lost", "busybox"],
)
def test_each_kind_of_output_gives_time_jitter_and_loss(text, expected):
    assert read(text) == [expected]


def test_windows_counts_an_unreachable_host_as_received_but_umbel_does_not():
    assert read(WINDOWS, "utf-16") == [Ping("gateway", "192.0.2.1", 0.5, 0, 0.5)]


def test_imported_captures_make_a_fleet_in_which_a_lost_node_is_not_fast():
    Path("one.txt").write_text(LINUX + SUMMARY + LOST)
    Path("two.txt").write_text(BUSYBOX)
    odd = 'the "first" \\ pi'
    names = {"192.0.2.2": "pi-2", "192.0.2.3": odd}
    text = umbel.import_pings([(odd, "one.txt"), ("pi-2", "two.txt")], names=names)
    Path("fleet.toml").write_text(text)
    found = umbel.describe_fleet("fleet.toml")
    assert found.nodes == (odd, "pi-2", "192.0.2.9")
    assert found.latency_ms == ((0, 12.004, None), (3, 0, None), (None, None, 0))
    assert found.best_aggregator == "pi-2"


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("ping: unknown host", {}, 'no line that begins with "PING"'),
        (LINUX.split("\n")[0], {}, "has no results"),
        (BUSYBOX * 2, {}, "a second ping"),
        (BUSYBOX, {"192.0.2.30": "pi"}, 'no capture has a ping of "192.0.2.30"'),
    ],
)
def test_capture_that_cannot_be_used_is_refused(text, names, message):
    Path("ping.txt").write_text(text)
    with pytest.raises(umbel.InputError, match=message):
        umbel.import_pings([("here", "ping.txt")], names=names)
