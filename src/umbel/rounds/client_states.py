"""Holds each simulated client's `Context.state` between its calls, in memory or on disk."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from umbel.flower.calls import ClientState
from umbel.flower.codec.packing import pack, unpack
from umbel.flower.codec.state import StateCodec
from umbel.runs.attachments import Attachment, Attachments
from umbel.units import MB

HeldState = ClientState | Attachment | None
"""A state as it is kept. Holding one that is on disk takes no memory."""

_LARGE_BYTES = 256_000
_MAX_BYTES_IN_MEMORY = 16 * MB
_MIN_BYTES_ON_DISK = 4096  # a file takes a block


def row_of(state: ClientState) -> dict[str, object]:
    """A client's state as a checkpoint has it."""
    return {"state": unpack(state.state), "node_config": state.node_config}


def state_in(row: Mapping[str, Any]) -> ClientState:
    """The reverse of `row_of`."""
    return ClientState(pack(row["state"]), row["node_config"])


def readable(held: HeldState) -> ClientState | None:
    """A state as it is kept, read from disk if it is there."""
    return state_in(StateCodec().restore(held.read())) if isinstance(held, Attachment) else held


class ClientStates:
    """Also tracks which have changed, so that a checkpoint writes only those. Thread-safe.

    With `attachments`, a large state is kept there, and so is a middling one once those in memory
    have reached their limit.
    """

    def __init__(self, attachments: Attachments | None = None) -> None:
        self._attachments = attachments
        self._states: dict[int, ClientState | Attachment] = {}
        self._bytes_in_memory = 0
        self._changed: set[int] = set()
        self._lock = threading.Lock()

    def get(self, client: int) -> ClientState | None:
        """A client's state, or None if it is empty."""
        return readable(self.held(client))

    def held(self, client: int) -> HeldState:
        """A client's state without reading it, to be given back to `put` if a call is undone."""
        return self._states.get(client)

    def put(self, client: int, state: HeldState) -> None:
        """Keep a client's new state."""
        if _are_equal(state, self.held(client)):
            return
        if self._attachments and self._belongs_on_disk(client, state):
            assert isinstance(state, ClientState)
            state = self._attachments.put(StateCodec().save(row_of(state)))
        with self._lock:
            former = self._states.get(client)
            if state:
                self._states[client] = state
            else:
                self._states.pop(client, None)
            self._bytes_in_memory += _memory_of(state) - _memory_of(former)
            if state is not former:
                self._changed.add(client)

    def on_disk(self, clients: Iterable[int]) -> dict[int, Attachment]:
        """The states of those of these clients that are kept on disk."""
        return {c: held for c in clients if isinstance(held := self.held(c), Attachment)}

    def take_changed(self) -> set[int]:
        """The clients whose state has changed since this was last asked."""
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed

    def replace(self, states: Mapping[int, HeldState]) -> None:
        """Replace all states by those of a checkpoint."""
        with self._lock:
            self._states, self._bytes_in_memory = {}, 0
        for client, state in states.items():
            self.put(client, state)
        self.take_changed()

    def _belongs_on_disk(self, client: int, state: HeldState) -> bool:
        size_bytes = _memory_of(state)
        others_bytes = self._bytes_in_memory - _memory_of(self.held(client))
        is_full = others_bytes + size_bytes > _MAX_BYTES_IN_MEMORY
        return size_bytes >= (_MIN_BYTES_ON_DISK if is_full else _LARGE_BYTES)


def _memory_of(state: HeldState) -> int:
    return state.state.size if isinstance(state, ClientState) else 0


def _are_equal(state: HeldState, other: HeldState) -> bool:
    if isinstance(state, ClientState) and isinstance(other, ClientState):
        # As text, since 1, 1.0 and True are equal.
        return state.state == other.state and repr(state.node_config) == repr(other.node_config)
    return state is other
