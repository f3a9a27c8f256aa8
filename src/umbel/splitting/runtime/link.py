"""Carries a mote's values to its peers, and theirs to it, each exactly once.

Nothing is acknowledged, since most packets are broadcasts. A receiver knows which packets it needs,
and asks for those that do not come.
"""

from collections import defaultdict

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.packets import ASK, MISSING, OFFER, REQUEST, Packet, values_per_packet
from umbel.splitting.runtime.discovery import VALUE, PacketId, ServiceDirectory
from umbel.splitting.runtime.mote_config import MoteConfig, OutgoingPacket, TrafficCounters

_MAX_ASKS = 16


class MoteLink:
    """The state of one round on the radio."""

    def __init__(self, config: MoteConfig) -> None:
        self._config = config
        self._forward_stages = 2 * (len(config.shards) + 1)
        self.directory = ServiceDirectory(config.roles, config.packet_bytes)
        self.counters = TrafficCounters()
        self.outbox: list[OutgoingPacket] = []
        self.round = 0
        self._sent: dict[tuple[int, int], bytes] = {}
        self._awaited: dict[int, set[PacketId]] = defaultdict(set)
        self._heard: dict[int, Floats] = {}

    def begin(self, number: int) -> None:
        """Forget the last round."""
        self.round = number
        self._sent.clear()
        self._heard.clear()
        for source in self.directory.contents:
            self._awaited[source.stage].add(source)

    def signal(self, kind: int, part: int = 0, body: bytes = b"", to: int | None = None) -> None:
        """Send a packet that carries no values."""
        self.outbox.append(OutgoingPacket(self._encode(kind, part, body), to))
        self.counters.control_packets += 1

    def request(self) -> None:
        """Ask who provides the values that it needs."""
        for stage, body in self.directory.requests():
            self.signal(REQUEST, stage, body)

    def send(self, stage: int, level: Floats) -> None:
        """Broadcast the values that are its duty, of those for a whole level."""
        values = level[self._config.roles[stage].sends].astype(VALUE)
        size = values_per_packet(self._config.packet_bytes, VALUE.itemsize)
        for part, start in enumerate(range(0, len(values), size)):
            data = self._encode(stage, part, values[start : start + size].tobytes())
            self._sent[stage, part] = data
            self.outbox.append(OutgoingPacket(data))
            self.counters.packets += 1
        if stage < self._forward_stages:
            self.counters.tx += len(values)
        else:
            self.counters.backward_tx += len(values)

    def awaits(self, stage: int) -> bool:
        """Whether some of this stage's packets have yet to come."""
        return bool(self._awaited[stage])

    def heard(self, stage: int) -> Floats:
        """For each neuron, the sum of what has come."""
        if stage not in self._heard:
            self._heard[stage] = np.zeros(len(self._config.roles[stage].expected))
        return self._heard[stage]

    def ask_again(self, stage: int) -> None:
        """Name the packets that are missing."""
        missing = [MISSING.pack(each.sender, each.part) for each in sorted(self._awaited[stage])]
        size = values_per_packet(self._config.packet_bytes, MISSING.size)
        for start in range(0, len(missing), size)[:_MAX_ASKS]:
            self.signal(ASK + stage, body=b"".join(missing[start : start + size]))

    def hear(self, packet: Packet) -> bool:
        """Take in a packet of this round. Returns whether it brought something needed."""
        if packet.kind == OFFER:
            return self.directory.learn(packet.part, packet.sender, packet.body)
        if packet.kind == REQUEST:
            for offer in self.directory.offers(packet.part, packet.body):
                self.signal(OFFER, packet.part, offer, to=packet.sender)
        elif packet.kind >= ASK and len(packet.body) % MISSING.size == 0:
            for sender, part in MISSING.iter_unpack(packet.body):
                if sender == self._config.number and (
                    data := self._sent.get((packet.kind - ASK, part))
                ):
                    self.outbox.append(OutgoingPacket(data))
                    self.counters.resent_packets += 1
        elif (source := PacketId(packet.kind, packet.sender, packet.part)) in self._awaited[
            packet.kind
        ]:
            return self._take(source, packet.body)
        return False

    def _take(self, source: PacketId, body: bytes) -> bool:
        places = self.directory.contents[source]
        if len(body) % VALUE.itemsize or len(body) <= max(places) * VALUE.itemsize:
            return False
        self._awaited[source.stage].remove(source)
        self.heard(source.stage)[list(places.values())] += np.frombuffer(body, VALUE)[list(places)]
        if source.stage < self._forward_stages:
            self.counters.rx += len(places)
        else:
            self.counters.backward_rx += len(places)
        return True

    def _encode(self, kind: int, part: int, body: bytes) -> bytes:
        return Packet(self._config.tag, self.round, self._config.number, kind, part, body).encode()
