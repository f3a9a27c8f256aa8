"""The packets on the radio. firmware/c/umbel_core.h reads and writes the same header."""

import struct
import zlib
from typing import NamedTuple, Self

WIRE_VERSION = 1
HEADER = struct.Struct("<HHBBH")
MAX_NODES = 255  # with the sink, they fill the header's byte for the sender
MIN_PACKET_BYTES, MAX_PACKET_BYTES = 20, 255
MICA2_PACKET_BYTES = 29  # the payload of a TinyOS message

# Kinds below these are stages, and carry values.
START, DONE, REQUEST, OFFER = range(0x7C, 0x80)
ASK = 0x80
"""Added to a stage, it asks for packets of that stage again."""
MISSING = struct.Struct("<BH")
"""The body of an ASK is a list of these: a sender and a part."""


class Packet(NamedTuple):
    """A header and a body."""

    tag: int
    round: int
    sender: int
    kind: int
    part: int = 0
    body: bytes = b""

    def encode(self) -> bytes:
        """As it goes on the air."""
        return HEADER.pack(*self[:-1]) + self.body

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """None for a scrap."""
        if len(data) < HEADER.size:
            return None
        return cls._make((*HEADER.unpack_from(data), data[HEADER.size :]))


def network_tag(*contents: bytes) -> int:
    """Tells these nodes' packets from those of another plan, or another version of this format."""
    return zlib.crc32(b"".join(contents), WIRE_VERSION) & 0xFFFF


def values_per_packet(packet_bytes: int, value_bytes: int) -> int:
    """How many values fit after the header."""
    return (packet_bytes - HEADER.size) // value_bytes
