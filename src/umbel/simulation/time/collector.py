"""Makes the calls of buffered rounds on the simulated clock."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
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
        self._states_after: dict[int, HeldState] = {}
        """What an open call has left, for each client that the app has since called by itself."""

    def before_own_calls(self, clients: Iterable[int]) -> None:
        """Note that the app's own calls follow these clients' open ones. Hold the clock."""
        for client in clients:
            if (opened := self._open.get(client)) and client not in self._states_after:
                if not opened.delivered.done():
                    opened.flight.settle()
                self._states_after[client] = self._client_states.held(client)

    def has_later_states(self) -> bool:
        """Whether the app's own calls have changed a state since its entry in `states_before`."""
        held = self._client_states.held
        return any(held(client) != state for client, state in self._states_after.items())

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
        self._states_after.pop(delivered.client, None)
        if arrival := delivered.result():
            flight.note_collected(arrival)
        return delivered.client, arrival

    def cancel(self, client: int) -> float:
        """Give up a client's call, and undo it, unless a later call has built on its state."""
        flight, delivered, timing = self._open.pop(client)
        with self._clock.held():
            if delivered.done():
                self._arrived.remove(delivered)
            else:
                flight.settle()  # the host must have ended the call
                self._clock.remove(flight)
                self._flights.forget(client)
        state = self.states_before.pop(client)
        if client in self._states_after:
            del self._states_after[client]
        else:
            self._client_states.put(client, state)
        return self._clock.now - float(timing["sent_at"])

    def timing_of(self, client: int) -> Timing | None:
        """What a checkpoint must keep of the times of a client's call."""
        return {**self._open[client].timing, "now": self._clock.now}
