"""A client's `Context.state`, which never leaves its node.

Each version has a name, by which the aggregator can tell a client that has lost its disk from one
that has never had a state.
"""

import secrets
from collections.abc import Collection
from pathlib import Path

from flwr.app import RecordDict, UserConfig

from umbel.flower.calls import ClientState
from umbel.flower.codec import wire
from umbel.flower.codec.packing import Packed, pack, unpack
from umbel.runs.blobs import Blobs
from umbel.runs.disk import sync_names


class LostStateError(Exception):
    """A version is not on the disk as it was written."""


class ClientStateFiles:
    """A version's `node_config` has only what the app has changed in that. None names the empty."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._blobs = Blobs(directory)
        self._empty = ClientState(pack(RecordDict()), {})
        self._last: tuple[str | None, ClientState] = None, self._empty

    def get(self, name: str | None) -> ClientState:
        """Load a version."""
        if name is None:
            self._last = None, self._empty
        elif name != self._last[0]:
            if not self._blobs.is_intact(name):
                raise LostStateError
            document = self._blobs.get(name)
            state = wire.decode(document)
            assert isinstance(state, RecordDict)
            self._last = name, ClientState(pack(state), document.tree["node_config"])
        return self._last[1]

    def put(self, state: Packed, node_config: UserConfig) -> str | None:
        """Sync the version that follows the one loaded last, and give its name."""
        if (node := ClientState(state, node_config)) != self._last[1]:
            # The salt keeps the aggregator from guessing a small state by its name.
            tree = {"node_config": node_config, "salt": secrets.token_hex(16)}
            self._last = self._blobs.put(wire.encode(unpack(state))._replace(tree=tree)), node
            sync_names(self._directory)
        return self._last[0]

    @property
    def is_blank(self) -> bool:
        """Whether nothing is stored, as on a device that has taken another's place."""
        return not any(self._directory.iterdir())

    def keep_only(self, names: Collection[str | None]) -> None:
        """Delete the other versions."""
        self._blobs.keep_only({name for name in names if name})
