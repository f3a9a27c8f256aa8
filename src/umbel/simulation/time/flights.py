"""Times the calls that the ServerApp makes by itself, outside the phases of Umbel's round loop."""

import math
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass

from flwr.app import Message

from umbel.fleet.links import UNREACHABLE_SECONDS
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault, in_place_of, late_fault
from umbel.flower.codec.content import sizes_of, wire_size
from umbel.flower.codec.legacy import is_key_exchange
from umbel.rounds.buffering.calls import Timing
from umbel.rounds.client_states import ClientStates, HeldState
from umbel.rounds.network import Arrival
from umbel.rounds.statistics import category
from umbel.runtime.transport import PendingReply
from umbel.simulation.time.calibration import Calibration
from umbel.simulation.time.clock import Clock, TimedEvent
from umbel.simulation.time.network import Route, VirtualNetwork, ttl_of

CALL_SECONDS_WITHOUT_FLEET = 1.0


class Flight(TimedEvent):
    """A call that runs on the host at once, while its reply is held back until its arrival."""

    def __init__(self, computed: PendingReply, earliest: float) -> None:
        super().__init__(earliest)
        self.delivered = PendingReply(computed.round, computed.key)
        """What the Grid hands to the app."""
        self._computed = computed
        self._arrival: Arrival | None = None

    def _find_time(self) -> float:
        self._arrival = self._computed.result()
        return self.at

    def happen(self) -> None:
        """Make the reply visible, and keep no reference that would hold it in memory."""
        self.delivered.arrived_at = self.at
        self.delivered.set_result(self._arrival)
        del self.delivered, self._computed, self._arrival

    def note_collected(self, arrival: Arrival) -> None:
        """Called when a buffered round takes in the reply, which a resume does not do twice."""


class Flights:
    """Starts flights in a run without a fleet, where all calls take equally long."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def prepare(self, messages: Sequence[Message]) -> None:
        """Called before any messages go out, the round loop's too."""

    def start(
        self,
        messages: Sequence[Message],
        computed: Sequence[PendingReply],
        timeout: float | None,
        *,
        looks_ahead: bool,
    ) -> list[Flight]:
        """Return a flight for each call that has just been started on the host.

        With `looks_ahead`, no reply arrives earlier than its client's last one predicts. The clock
        can then move up to that time without waiting for the host.
        """
        return [Flight(reply, self._clock.now + CALL_SECONDS_WITHOUT_FLEET) for reply in computed]

    def start_buffered(
        self,
        message: Message,
        computed: PendingReply,
        timeout: float | None,
        in_flight: int,
        earlier: Timing | None,
    ) -> tuple[Flight, Timing]:
        """Return the flight of a buffered call, and the timing with which it can be made again.

        It shares the aggregator's link with all calls that are `in_flight`, itself included.
        """
        sent_at = earlier["sent_at"] if earlier else self._clock.now
        return Flight(computed, sent_at + CALL_SECONDS_WITHOUT_FLEET), {"sent_at": sent_at}

    def forget(self, client: int) -> None:
        """Called when a client's flight has been taken off the clock."""


@dataclass(slots=True)
class _Departure:
    """The messages that go out at one moment, and so share the aggregator's link."""

    at: float
    count: int = 0


class FleetFlights(Flights):
    """Starts flights on a fleet's devices and links. A device takes one call at a time."""

    def __init__(
        self,
        clock: Clock,
        network: VirtualNetwork,
        calibration: Calibration,
        client_states: ClientStates,
    ) -> None:
        super().__init__(clock)
        self.network = network
        self.calibration = calibration
        self.client_states = client_states
        self.last_flights: dict[int, _FleetFlight] = {}
        self._departure = _Departure(-1.0)
        self._states_before: dict[int, HeldState] = {}
        self._uncalibrated: list[PendingReply] = []

    def prepare(self, messages: Sequence[Message]) -> None:
        """Settle each client's earlier call, which may yet put its state back, and keep that."""
        clients = [client_of(message.metadata.dst_node_id) for message in messages]
        for flight in filter(None, map(self.last_flights.get, clients)):
            flight.settle()
        self._states_before = {client: self.client_states.held(client) for client in clients}

    def start(
        self,
        messages: Sequence[Message],
        computed: Sequence[PendingReply],
        timeout: float | None,
        *,
        looks_ahead: bool,
    ) -> list[Flight]:
        """Return a flight for each call that has just been started on the host."""
        if self._departure.at != self._clock.now:
            self._departure = _Departure(self._clock.now)
        self._departure.count += self.network.sharers(messages)
        if not self.calibration.is_fixed:
            self._uncalibrated += computed
        flights: list[Flight] = []
        for message, size_bytes, reply in zip(messages, sizes_of(messages), computed, strict=True):
            route = self.network.route(reply.client, reply.message_type, reply.key)
            if route.is_online and not _can_drop_out(message):
                route = route._replace(lost=None, awake_seconds=math.inf)
            limits = math.inf if timeout is None else timeout, ttl_of(message)
            flight = _FleetFlight(self, reply, route, self._departure, size_bytes, *limits)
            flight.state_before = self._states_before[reply.client]
            if looks_ahead:
                flight.look_ahead()
            self.last_flights[reply.client] = flight
            flights.append(flight)
        return flights

    def start_buffered(
        self,
        message: Message,
        computed: PendingReply,
        timeout: float | None,
        in_flight: int,
        earlier: Timing | None,
    ) -> tuple[Flight, Timing]:
        """Return the flight of a buffered call, and the timing with which it can be made again."""
        if not self.calibration.is_fixed:
            self._uncalibrated.append(computed)
        if earlier:
            departure, lost = _Departure(earlier["sent_at"], earlier["count"]), earlier["lost"]
            route = Route(**earlier["route"], lost=lost and Fault(*lost))
        else:
            departure = _Departure(self._clock.now, in_flight)
            route = self.network.route(computed.client, computed.message_type, computed.key)
        limits = math.inf if timeout is None else timeout, ttl_of(message)
        flight = _FleetFlight(self, computed, route, departure, wire_size(message), *limits)
        flight.state_before, flight.is_buffered = self._states_before[computed.client], True
        if earlier:
            flight.at = earlier["earliest"]
        else:
            flight.look_ahead()
        self.last_flights[computed.client] = flight
        fields = route._asdict()
        lost = fields.pop("lost")
        timing = {"sent_at": departure.at, "count": departure.count, "earliest": flight.at}
        return flight, timing | {"route": fields, "lost": lost and tuple(lost)}

    def forget(self, client: int) -> None:
        """Called when a client's flight has been taken off the clock."""
        self.last_flights.pop(client, None)

    def await_calibration(self) -> None:
        """Let all of the first calls end, since the host's speed is measured over them."""
        calls, self._uncalibrated = self._uncalibrated, []
        wait(calls)


class _FleetFlight(Flight):
    def __init__(
        self,
        flights: FleetFlights,
        computed: PendingReply,
        route: Route,
        departure: _Departure,
        size_bytes: int,
        timeout: float,
        ttl: float,
    ) -> None:
        super().__init__(computed, departure.at)
        self.state_before: HeldState = None
        self.is_buffered = False
        self._flights = flights
        self._departure = departure
        self._size_bytes = size_bytes
        self._timeout, self._ttl = timeout, ttl
        self._previous = flights.last_flights.get(computed.client)
        self._route = route

    def look_ahead(self) -> None:
        """Of a client's first call, only the time on its link is known in advance."""
        work = self._flights.network.last_work(self._route)
        seconds, _ = self._route.outcome(self._seconds(work, None))
        self.at += min(seconds, self._timeout, self._ttl)

    def _seconds(self, work: float, reply: Message | None) -> float:
        if not self._route.is_online:  # were it no time, a loop that asks again would never end
            return UNREACHABLE_SECONDS
        return self._flights.network.call_seconds(
            self._route, self._size_bytes, self._departure.count, work, reply
        )

    def _find_time(self) -> float:
        flights, sent_at = self._flights, self._departure.at
        flights.await_calibration()
        arrival, queued_seconds = self._computed.result(), 0.0
        assert arrival is not None  # with a fleet, the host stops no call at its timeout
        if previous := self._previous:
            previous.settle()
            queued_seconds, self._previous = max(0.0, previous.at - sent_at), None
        self._work = flights.calibration.work_in(arrival.reply)
        seconds = queued_seconds + self._seconds(self._work, arrival.reply)
        seconds, lost = self._route.outcome(seconds)
        limit = min(self._timeout, self._ttl)
        if seconds > limit:
            seconds, lost = limit, late_fault(self._route.client, limit)
        if lost and flights.last_flights[self._route.client] is self:
            flights.client_states.put(self._route.client, self.state_before)
        self.state_before = None
        reply = in_place_of(arrival.reply, lost) if lost else arrival.reply
        is_cut_off = bool(lost and lost.cause == "timeout" and self._timeout <= self._ttl)
        self._arrival = Arrival(reply, max(seconds, self.at - sent_at), lost, is_cut_off)
        return sent_at + seconds

    def happen(self) -> None:
        if (arrival := self._arrival) and arrival.reply.has_content():
            self._flights.network.note_work(self._route, self._work)
            if not self.is_buffered:
                self._note_transfers(arrival)
        if self._flights.last_flights.get(self._route.client) is self:
            del self._flights.last_flights[self._route.client]
        super().happen()

    def note_collected(self, arrival: Arrival) -> None:
        self._note_transfers(arrival)
        if arrival.reply.has_content() and category(self._route.message_type) == "train":
            self._flights.network.note_examples(self._work)

    def _note_transfers(self, arrival: Arrival) -> None:
        sent = self._size_bytes, self._departure.count
        self._flights.network.note_transfers(self._route, *sent, arrival.reply, arrival.seconds)


def _can_drop_out(message: Message) -> bool:
    """A device drops out while it works. Flower survives no dropout in the short calls before."""
    is_work = category(message.metadata.message_type) in ("train", "evaluate", "query")
    return is_work and not is_key_exchange(message.content)
