"""What the round loop needs of Umbel's Grid."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.rounds.buffering.calls import CallCollector
from umbel.rounds.client_states import ClientStates
from umbel.rounds.journal import Journal
from umbel.rounds.network import Arrival
from umbel.selection.stragglers import Cutoff


class LoopGrid(Protocol):
    """The Grid's side of a round."""

    @property
    def open_calls(self) -> int:
        """How many messages the app has pushed by itself, without pulling their replies."""

    def send_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Send a phase's messages through the app's Grid, and wait until the cutoff."""

    def new_collector(self, client_states: ClientStates) -> CallCollector:
        """What makes the calls of buffered rounds."""

    def custom_phase(self, journal: Journal, deadline: float) -> AbstractContextManager[None]:
        """While the app's own code runs a phase, keep its journal, and limit each of its waits."""
