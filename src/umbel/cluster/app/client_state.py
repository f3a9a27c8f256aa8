"""Stores a client's `Context.state`, which never leaves its node.

Each version is named by its hash. From that name, a client that has lost its disk can be told from
one that has never had a state.
"""

import secrets
from collections.abc import Collection
from pathlib import Path

from flwr.app import RecordDict

from umbel.flower.calls import ClientState
from umbel.flower.codec import wire
from umbel.flower.codec.packing import Packed, pack, unpack
from umbel.flower.patches.versions import UserConfig
from umbel.runs.blobs import Blobs
from umbel.runs.disk import sync_directory


class LostStateError(Exception):
    """A version of the state is missing from the disk, or is damaged."""


class ClientStateFiles:
    """The versions of one client's state. The name None stands for the empty state.

    A version's `node_config` holds only the entries that the app has changed.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._blobs = Blobs(directory)
        self._empty = ClientState(pack(RecordDict()), {})
        self._last: tuple[str | None, ClientState] = None, self._empty

    def get(self, name: str | None) -> ClientState:
        """Load a version by its name."""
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
        """Sync the version that follows the one loaded last, if it differs, and return its name."""
        if (node := ClientState(state, node_config)) != self._last[1]:
            # The salt keeps the leader from guessing a small state from its hash.
            tree = {"node_config": node_config, "salt": secrets.token_hex(16)}
            self._last = self._blobs.put(wire.encode(unpack(state))._replace(tree=tree)), node
            sync_directory(self._directory)
        return self._last[0]

    @property
    def is_blank(self) -> bool:
        """Whether nothing at all is stored, as on a device that has replaced another."""
        return not any(self._directory.iterdir())

    def keep_only(self, names: Collection[str | None]) -> None:
        """Delete all versions but these."""
        self._blobs.keep_only({name for name in names if name})
