"""The format of the radio's packets, which firmware/c/umbel_packets.h reads and writes too."""

import struct
import zlib
from typing import NamedTuple, Self

WIRE_VERSION = 2
HEADER = struct.Struct("<HHBBH")
MAX_NODES = 255  # the header numbers the sender, a node or the sink, in one byte
MIN_PACKET_BYTES, MAX_PACKET_BYTES = 20, 255
MICA2_PACKET_BYTES = 29  # the payload of a TinyOS message

# The kinds of control packet. A lower kind is the number of a stage, whose values the packet has.
PROGRESS, PROBE, RESET, CLEARED, START, DONE, REQUEST, OFFER = range(0x78, 0x80)
ASK = 0x80
"""A packet whose kind is ASK plus a stage asks for lost packets of that stage to be sent again."""
MISSING = struct.Struct("<BH")
"""One entry in the body of an ASK packet: the sender and the part of a lost packet."""


class Packet(NamedTuple):
    """One radio packet. `part` numbers the packets that a sender needs for one stage."""

    tag: int
    round: int
    sender: int
    kind: int
    part: int = 0
    body: bytes = b""

    def encode(self) -> bytes:
        """Return the bytes that are transmitted."""
        return HEADER.pack(*self[:-1]) + self.body

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """Parse received bytes. Returns None if they are shorter than a header."""
        if len(data) < HEADER.size:
            return None
        return cls._make((*HEADER.unpack_from(data), data[HEADER.size :]))


def network_tag(*contents: bytes) -> int:
    """Compute the 16-bit tag by which nodes ignore packets of another plan or wire version."""
    return zlib.crc32(b"".join(contents), WIRE_VERSION) & 0xFFFF


def values_per_packet(packet_bytes: int, value_bytes: int) -> int:
    """Return how many values fit in a packet after its header."""
    return (packet_bytes - HEADER.size) // value_bytes
