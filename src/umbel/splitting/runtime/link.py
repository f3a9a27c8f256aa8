"""A mote's link layer: delivers each packet exactly once over a radio that loses packets.

Nothing is acknowledged, since most packets are broadcasts. Instead, a receiver knows which packets
it needs, and asks again for those that do not arrive.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import NamedTuple

from umbel.splitting.packets import ASK, MISSING, Packet, values_per_packet
from umbel.splitting.runtime.mote_config import MoteConfig, OutgoingPacket, TrafficCounters

_MAX_ASKS = 16

Retry = Callable[[], None]
"""What a waiting mote calls if the packets that it waits for do not arrive in time."""


class PacketId(NamedTuple):
    """Identifies one packet of values within a round."""

    stage: int
    sender: int
    part: int


class MoteLink:
    """Tracks what a mote has sent and received in this round, and queues packets in `outbox`."""

    def __init__(self, config: MoteConfig) -> None:
        self._config = config
        self.counters = TrafficCounters()
        self.outbox: list[OutgoingPacket] = []
        self.round = 0
        self._sent: dict[tuple[int, int], bytes] = {}
        self._awaited: dict[int, dict[PacketId, int]] = defaultdict(dict)
        self._received: dict[int, dict[PacketId, bytes]] = defaultdict(dict)

    def begin(self, number: int, needed: Mapping[PacketId, int]) -> None:
        """Start a round. `needed` has the packets to wait for, and the bytes needed of each."""
        self.round = number
        self._sent.clear()
        self._received.clear()
        for packet_id, size in needed.items():
            self._awaited[packet_id.stage][packet_id] = size

    def send_control(
        self, kind: int, part: int = 0, body: bytes = b"", to: int | None = None
    ) -> None:
        """Send a packet that carries no values, to one mote or else to all."""
        self.outbox.append(OutgoingPacket(self._encode(kind, part, body), to))
        self.counters.control_packets += 1

    def send(self, stage: int, values: bytes, value_bytes: int, first_part: int = 0) -> None:
        """Broadcast values, in as many packets as they need."""
        size = value_bytes * values_per_packet(self._config.packet_bytes, value_bytes)
        for part, start in enumerate(range(0, len(values), size), start=first_part):
            self._sent[stage, part] = self._encode(stage, part, values[start : start + size])
            self.outbox.append(OutgoingPacket(self._sent[stage, part]))
            self.counters.packets += 1

    def wait_for(self, stage: int) -> Generator[Retry, None, dict[PacketId, bytes]]:
        """Yield until all packets of a stage have arrived, and then return their bodies."""
        while self._awaited[stage]:
            yield partial(self._ask_again, stage)
        return self._received[stage]

    def receive(self, packet: Packet) -> bool:
        """Handle a packet of this round. Returns whether it held something that the mote needed."""
        if packet.kind >= ASK:
            self._send_again(packet.kind - ASK, packet.body)
            return False
        packet_id, awaited = (
            PacketId(packet.kind, packet.sender, packet.part),
            self._awaited[packet.kind],
        )
        if packet_id not in awaited or len(packet.body) < awaited[packet_id]:
            return False
        del awaited[packet_id]
        self._received[packet.kind][packet_id] = packet.body
        return True

    def _ask_again(self, stage: int) -> None:
        missing = [MISSING.pack(each.sender, each.part) for each in sorted(self._awaited[stage])]
        size = values_per_packet(self._config.packet_bytes, MISSING.size)
        for start in range(0, len(missing), size)[:_MAX_ASKS]:
            self.send_control(ASK + stage, body=b"".join(missing[start : start + size]))

    def _send_again(self, stage: int, missing: bytes) -> None:
        if len(missing) % MISSING.size:
            return
        for sender, part in MISSING.iter_unpack(missing):
            if sender == self._config.number and (data := self._sent.get((stage, part))):
                self.outbox.append(OutgoingPacket(data))
                self.counters.resent_packets += 1

    def _encode(self, kind: int, part: int, body: bytes) -> bytes:
        return Packet(self._config.tag, self.round, self._config.number, kind, part, body).encode()
