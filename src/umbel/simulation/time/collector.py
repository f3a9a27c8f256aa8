"""Makes the calls of buffered rounds on the simulated clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from umbel.rounds.buffering.calls import BufferedCall, Timing
from umbel.rounds.client_states import ClientStates, HeldState
from umbel.rounds.network import Arrival
from umbel.runtime.collector import SendBuffered
from umbel.runtime.transport import PendingReply
from umbel.simulation.time.clock import Clock
from umbel.simulation.time.flights import Flight, Flights


class _OpenFlight(NamedTuple):
    flight: Flight
    delivered: PendingReply
    timing: Timing


class SimulatedCollector:
    """A `CallCollector` whose calls run on the host at once, and end at their simulated times.

    A client's state changes whenever the host has run its call. So a checkpoint has the state from
    before, and a resumed run makes the call again.
    """

    def __init__(
        self, send: SendBuffered, clock: Clock, flights: Flights, client_states: ClientStates
    ) -> None:
        self.states_before: dict[int, HeldState] = {}
        self._send, self._clock, self._flights = send, clock, flights
        self._client_states = client_states
        self._open: dict[int, _OpenFlight] = {}
        self._arrived: deque[PendingReply] = deque()

    def start(self, calls: Sequence[BufferedCall], timeout: float | None) -> None:
        """Send calls that were made in the same round."""
        messages = [call.draft.message() for call in calls]
        with self._clock.held():
            self._clock.threads.enrol()
            if timing := calls[0].timing:  # without a fleet, nothing else restores the time
                self._clock.now = max(self._clock.now, timing["now"])
            self._flights.prepare(messages)
            clients = [call.draft.client for call in calls]
            self.states_before |= {client: self._client_states.held(client) for client in clients}
            computed = self._send(messages, [call.key for call in calls], timeout)
            in_flight = len(self._open) + len(calls)
            for call, message, reply in zip(calls, messages, computed, strict=True):
                flight, timing = self._flights.start_buffered(
                    message, reply, timeout, in_flight, call.timing
                )
                self._open[reply.client] = _OpenFlight(flight, flight.delivered, timing)
                flight.delivered.add_done_callback(self._arrived.append)  # type: ignore[arg-type]
                self._clock.add(flight)

    def collect(self) -> tuple[int, Arrival | None]:
        """Wait for the next call to end. Returns its client, and None if its time ran out."""
        with self._clock.held():
            self._clock.sleep(0)
            while not self._arrived:
                self._clock.wait_for_any(math.inf)
            delivered = self._arrived.popleft()
        flight = self._open.pop(delivered.client).flight
        del self.states_before[delivered.client]
        if arrival := delivered.result():
            flight.note_collected(arrival)
        return delivered.client, arrival

    def cancel(self, client: int) -> float:
        """Give up a client's call, and undo what it has done to the client's state."""
        flight, delivered, timing = self._open.pop(client)
        with self._clock.held():
            if delivered.done():
                self._arrived.remove(delivered)
            else:
                flight.settle()  # the host must have ended the call
                self._clock.remove(flight)
                self._flights.forget(client)
        self._client_states.put(client, self.states_before.pop(client))
        return self._clock.now - float(timing["sent_at"])

    def timing_of(self, client: int) -> Timing | None:
        """What a checkpoint must keep of the times of a client's call."""
        return {**self._open[client].timing, "now": self._clock.now}
