"""The paper's service discovery: a request is broadcast, and each provider answers by unicast.

A service is one stage's values for some neurons. An offer describes it: a bit for each neuron, in
the order in which the provider will send them.
"""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.packets import HEADER, values_per_packet
from umbel.splitting.runtime.link import PacketId
from umbel.splitting.runtime.mote_config import StageRole

VALUE = np.dtype("<f4")

_REQUEST = struct.Struct("<HH")
"""The body of a request: the first and the last neuron wanted."""
_OFFER = struct.Struct("<HH")
"""The start of an offer: its first neuron, and how many values the provider sends before that."""


class ServiceDirectory:
    """What a mote has learned about which peer sends which value in which packet."""

    def __init__(self, roles: Sequence[StageRole], packet_bytes: int) -> None:
        self._roles = roles
        self._bits_per_offer = 8 * (packet_bytes - HEADER.size - _OFFER.size)
        self._values_per_packet = values_per_packet(packet_bytes, VALUE.itemsize)
        self._unknown = [int(role.expected.sum()) for role in roles]
        self.contents: dict[PacketId, dict[int, int]] = {}
        """For each packet that the mote needs: the neuron at each index that it uses."""

    def requests(self) -> Iterator[tuple[int, bytes]]:
        """Yield the stage and the body of a request, for each stage with unknown providers."""
        for stage, role in enumerate(self._roles):
            if self._unknown[stage]:
                yield stage, _REQUEST.pack(*np.flatnonzero(role.expected)[[0, -1]])

    @property
    def is_complete(self) -> bool:
        """Whether a provider is known for every value that the mote needs."""
        return not any(self._unknown)

    def offers(self, stage: int, request: bytes) -> Iterator[bytes]:
        """Yield the bodies of the offers that answer a peer's request."""
        if stage >= len(self._roles) or len(request) != _REQUEST.size:
            return
        first, last = _REQUEST.unpack(request)
        sends = self._roles[stage].sends
        start, end = np.searchsorted(sends, [first, last + 1])
        while start < end:
            stop = min(end, np.searchsorted(sends, sends[start] + self._bits_per_offer))
            bits = np.bincount(sends[start:stop] - sends[start])
            yield _OFFER.pack(sends[start], start) + np.packbits(bits).tobytes()
            start = stop

    def learn(self, stage: int, provider: int, offer: bytes) -> bool:
        """Record a peer's offer. Returns whether it held anything new."""
        if stage >= len(self._roles) or len(offer) < _OFFER.size:
            return False
        first, before = _OFFER.unpack_from(offer)
        bits = np.unpackbits(np.frombuffer(offer, np.uint8, offset=_OFFER.size))
        neurons: Ints = first + np.flatnonzero(bits)
        expected, unknown = self._roles[stage].expected, self._unknown[stage]
        for position, neuron in enumerate(neurons[neurons < len(expected)].tolist(), start=before):
            if expected[neuron]:
                part, index = divmod(position, self._values_per_packet)
                indices = self.contents.setdefault(PacketId(stage, provider, part), {})
                self._unknown[stage] -= index not in indices
                indices[index] = neuron
        return self._unknown[stage] < unknown
