"""Holds each simulated client's `Context.state` between its calls."""

import threading
from collections.abc import Mapping

from umbel.flower.calls import ClientState


class ClientStates:
    """Also tracks which have changed, so that a checkpoint writes only those. Thread-safe."""

    def __init__(self) -> None:
        self._states: dict[int, ClientState] = {}
        self._changed: set[int] = set()
        self._lock = threading.Lock()

    def get(self, client: int) -> ClientState | None:
        """A client's state, or None if it is empty."""
        return self._states.get(client)

    def put(self, client: int, state: ClientState | None) -> None:
        """Keep a client's new state."""
        with self._lock:
            if state:
                self._states[client] = state
            if state or self._states.pop(client, None):
                self._changed.add(client)

    def take_changed(self) -> set[int]:
        """The clients whose state has changed since this was last asked."""
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed

    def replace(self, states: Mapping[int, ClientState]) -> None:
        """Replace all states by those of a checkpoint."""
        with self._lock:
            self._states, self._changed = dict(states), set()
