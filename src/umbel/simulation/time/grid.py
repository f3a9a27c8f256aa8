"""The Grid of a simulation, which shows the ServerApp each reply at its simulated time."""

import math
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import wait
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.flower.app.identity import client_of, describe_run, node_of
from umbel.flower.app.project import Project
from umbel.rounds.buffering.calls import CallCollector
from umbel.rounds.client_states import ClientStates
from umbel.rounds.network import Arrival
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.transport import PendingReply, Transport
from umbel.selection.stragglers import Cutoff
from umbel.simulation.time.app_clock import AppClock
from umbel.simulation.time.clock import Clock
from umbel.simulation.time.collector import SimulatedCollector
from umbel.simulation.time.flights import CALL_SECONDS_WITHOUT_FLEET, FleetFlights, Flights
from umbel.simulation.time.network import sizes_by_client

_MIN_STEP_SECONDS = 0.001
_STEP_SHARE = 0.01  # of the time that the app has waited so far
_MAX_POLLS_FOR_NODES = 1000
_LONG_PAUSE_SECONDS = 1.0  # in a library's wait, which Umbel does not see


class SimulatedGrid(UmbelGrid):
    """Puts the calls that the app makes by itself on the clock's heap.

    The round loop's phases do not wait there. The loop is given all of a phase's replies with
    their times, since it must screen them to know when the phase ends, and then moves the clock.
    """

    def __init__(
        self,
        project: Project,
        clients: int,
        transport: Transport[Any],
        tracker: RoundTracker,
        clock: Clock,
        flights: Flights,
        app_clock: AppClock,
    ) -> None:
        super().__init__(describe_run(project), clients, transport, tracker)
        self._clock = clock
        self._flights = flights
        self._app_clock = app_clock
        self._collector: SimulatedCollector | None = None
        self._really_sent_at = 0.0
        self._polled: set[str | None] = set()
        """The ids that have been pulled in vain at `_polled_at`. None stands for no id at all."""
        self._polled_at = self._sent_at = 0.0

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Start the calls, and return the ids with which to pull their replies."""
        if self._phase:
            return super().push_messages(messages)
        with self._clock.held():
            return self._hold(self._fly(messages, None, is_awaited=False))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have arrived by now, in the order of their arrival."""
        asked = set(map(str, message_ids))
        if phase := self._phase:
            wait(phase.started[key] for key in asked & phase.started.keys())
            return super().pull_messages(asked)
        with self._clock.held():
            self._poll({key: reply for key in asked if (reply := self._pushed.get(key))})
            return super().pull_messages(asked)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Make the calls and wait. A reply that would come after `timeout` is dropped."""
        if self._phase:
            return super().send_and_receive(messages, timeout=timeout)
        with self._clock.held():
            pending = self._fly(messages, self._within_deadline(timeout), is_awaited=True)
            return self._receive(pending.values())

    def send_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Run all of the phase's calls to their end."""
        self._clock.threads.enrol()
        with self._clock.threads.working():
            return self._run_phase(app_grid, messages, timeout, cutoff)

    def new_collector(self, client_states: ClientStates) -> CallCollector:
        """What makes the calls of buffered rounds."""
        self._collector = SimulatedCollector(
            self._send_buffered, self._clock, self._flights, client_states
        )
        return self._collector

    def _run_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        arrivals = super().send_phase(app_grid, messages, timeout, cutoff)
        self._clock.now += CALL_SECONDS_WITHOUT_FLEET
        return arrivals

    def _fly(
        self, messages: Iterable[Message], timeout: float | None, *, is_awaited: bool
    ) -> dict[str, PendingReply]:
        """Send the app's own messages, and with `is_awaited`, wait until all replies arrive."""
        batch = self._deliverable(messages)
        if self._collector:
            self._collector.before_own_calls(client_of(m.metadata.dst_node_id) for m in batch)
        self._flights.prepare(batch)
        if not (started := self._send(batch, timeout)):
            return {}
        self._clock.threads.enrol()
        self._app_clock.slept.discard(threading.current_thread())
        self._sent_at, self._really_sent_at = self._clock.now, time.monotonic()
        self._polled.discard(None)
        # A single thread that waits for all replies gains nothing from looking ahead.
        looks_ahead = not is_awaited or threading.current_thread() is not threading.main_thread()
        flights = self._flights.start(batch, [*started.values()], timeout, looks_ahead=looks_ahead)
        delivered = {key: flight.delivered for key, flight in zip(started, flights, strict=True)}
        for flight in flights:
            self._clock.add(flight)
        if is_awaited:
            self._clock.wait_for_all(flights, min(reply.client for reply in delivered.values()))
        return delivered

    def _poll(self, pending: dict[str, PendingReply]) -> None:
        """Bring the replies up to date. If the app has only polled since, move the clock on."""
        clock, has_paused = self._clock, self._has_really_paused()
        clock.threads.enrol()
        clock.sleep(0)
        if any(reply.done() for reply in pending.values()):
            return
        asked: Collection[str | None] = pending.keys() or [None]
        if has_paused or (self._polled_at == clock.now and not self._polled.isdisjoint(asked)):
            may_skip = bool(pending) and not self._may_have_deadline()
            step = max(_MIN_STEP_SECONDS, _STEP_SHARE * (clock.now - self._sent_at))
            clock.wait_for_any(math.inf if may_skip else step)
        if self._polled_at != clock.now:
            self._polled_at, self._polled = clock.now, set()
        if not any(reply.done() for reply in pending.values()):
            self._polled.update(asked)

    def _has_really_paused(self) -> bool:
        """Whether the app has let real time pass for its replies, as it does without a fleet."""
        thread, slept = threading.current_thread(), self._app_clock.slept
        has_slept = thread in slept
        slept.discard(thread)
        return has_slept or time.monotonic() - self._really_sent_at > _LONG_PAUSE_SECONDS

    def _may_have_deadline(self) -> bool:
        """Whether the app may be waiting for a certain time, and not only for a reply."""
        was_read, self._app_clock.was_read = self._app_clock.was_read, False
        return was_read


class FleetGrid(SimulatedGrid):
    """Hides the nodes that are offline, and times each call on the fleet's devices and links."""

    def __init__(
        self,
        project: Project,
        transport: Transport[Any],
        tracker: RoundTracker,
        clock: Clock,
        flights: FleetFlights,
        app_clock: AppClock,
    ) -> None:
        super().__init__(
            project, flights.network.clients, transport, tracker, clock, flights, app_clock
        )
        self._network = flights.network
        self._polls_for_nodes = 0
        self._nodes_polled_at = self._phase_sent_at = 0.0

    def _online_nodes(self) -> list[int]:
        """An app that does nothing but ask for the nodes waits for more, so time must pass."""
        network, everyone = self._network, super()._online_nodes()
        is_repeated, self._nodes_polled_at = self._nodes_polled_at == network.now, network.now
        self._polls_for_nodes = self._polls_for_nodes + 1 if is_repeated else 0
        if len(online := network.online()) == len(everyone):
            return everyone
        if network.now < network.awake.all_seen_by(max(self._sent_at, self._phase_sent_at)):
            self._waiting.did_other_work()  # a wait of hours for a daily cycle is no hang
        if self._polls_for_nodes > _MAX_POLLS_FOR_NODES + network.clients:
            self._clock.sleep(network.awake.next_look(network.now) - network.now)
        return [node_of(client) for client in online.tolist()]

    def _run_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        self._transport.compress(messages)
        sizes = sizes_by_client(messages)
        self._phase_sent_at = self._network.now
        self._flights.prepare(messages)
        self._network.remember_states(sizes)
        arrivals = UmbelGrid.send_phase(self, app_grid, messages, timeout, cutoff)
        return self._network.arrivals(messages, sizes, [arrival.reply for arrival in arrivals])

    def _has_really_paused(self) -> bool:
        return False
