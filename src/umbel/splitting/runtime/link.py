"""A mote's link layer: delivers each value exactly once over a radio that loses packets.

Nothing is acknowledged, since most packets are broadcasts. Instead, a receiver knows which packets
it needs, and asks again for those that do not arrive.
"""

from collections import defaultdict

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.packets import ASK, MISSING, OFFER, REQUEST, Packet, values_per_packet
from umbel.splitting.runtime.discovery import VALUE, PacketId, ServiceDirectory
from umbel.splitting.runtime.mote_config import MoteConfig, OutgoingPacket, TrafficCounters

_MAX_ASKS = 16


class MoteLink:
    """Tracks what a mote has sent and received in this round, and queues packets in `outbox`."""

    def __init__(self, config: MoteConfig) -> None:
        self._config = config
        self._forward_stages = 2 * (len(config.shards) + 1)
        self.directory = ServiceDirectory(config.roles, config.packet_bytes)
        self.counters = TrafficCounters()
        self.outbox: list[OutgoingPacket] = []
        self.round = 0
        self._sent: dict[tuple[int, int], bytes] = {}
        self._awaited: dict[int, set[PacketId]] = defaultdict(set)
        self._received: dict[int, Floats] = {}

    def begin(self, number: int) -> None:
        """Start the round with this number, and forget the packets of the last one."""
        self.round = number
        self._sent.clear()
        self._received.clear()
        for packet_id in self.directory.contents:
            self._awaited[packet_id.stage].add(packet_id)

    def send_control(
        self, kind: int, part: int = 0, body: bytes = b"", to: int | None = None
    ) -> None:
        """Send a packet that carries no values, to one mote or else to all."""
        self.outbox.append(OutgoingPacket(self._encode(kind, part, body), to))
        self.counters.control_packets += 1

    def request_providers(self) -> None:
        """Broadcast a discovery request for the values whose providers are not known yet."""
        for stage, body in self.directory.requests():
            self.send_control(REQUEST, stage, body)

    def send(self, stage: int, level: Floats) -> None:
        """Given a value for each neuron of a level, broadcast those that this mote must send."""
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
        """Return whether some packets of this stage have not arrived yet."""
        return bool(self._awaited[stage])

    def received(self, stage: int) -> Floats:
        """Return, for each neuron, the sum of the values that have arrived in this stage."""
        if stage not in self._received:
            self._received[stage] = np.zeros(len(self._config.roles[stage].expected))
        return self._received[stage]

    def ask_again(self, stage: int) -> None:
        """Ask the senders to repeat the packets of this stage that are missing."""
        missing = [MISSING.pack(each.sender, each.part) for each in sorted(self._awaited[stage])]
        size = values_per_packet(self._config.packet_bytes, MISSING.size)
        for start in range(0, len(missing), size)[:_MAX_ASKS]:
            self.send_control(ASK + stage, body=b"".join(missing[start : start + size]))

    def receive(self, packet: Packet) -> bool:
        """Handle a packet of this round. Returns whether it held something that the mote needed."""
        if packet.kind == OFFER:
            return self.directory.learn(packet.part, packet.sender, packet.body)
        if packet.kind == REQUEST:
            for offer in self.directory.offers(packet.part, packet.body):
                self.send_control(OFFER, packet.part, offer, to=packet.sender)
        elif packet.kind >= ASK:
            self._send_again(packet.kind - ASK, packet.body)
        else:
            return self._add_values(PacketId(packet.kind, packet.sender, packet.part), packet.body)
        return False

    def _send_again(self, stage: int, missing: bytes) -> None:
        if len(missing) % MISSING.size:
            return
        for sender, part in MISSING.iter_unpack(missing):
            if sender == self._config.number and (data := self._sent.get((stage, part))):
                self.outbox.append(OutgoingPacket(data))
                self.counters.resent_packets += 1

    def _add_values(self, packet_id: PacketId, body: bytes) -> bool:
        if packet_id not in self._awaited[packet_id.stage]:
            return False
        indices = self.directory.contents[packet_id]
        if len(body) % VALUE.itemsize or len(body) <= max(indices) * VALUE.itemsize:
            return False
        self._awaited[packet_id.stage].remove(packet_id)
        values = np.frombuffer(body, VALUE)[list(indices)]
        self.received(packet_id.stage)[list(indices.values())] += values
        if packet_id.stage < self._forward_stages:
            self.counters.rx += len(indices)
        else:
            self.counters.backward_rx += len(indices)
        return True

    def _encode(self, kind: int, part: int, body: bytes) -> bytes:
        return Packet(self._config.tag, self.round, self._config.number, kind, part, body).encode()
