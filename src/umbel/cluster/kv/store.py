"""The interface of the key-value store, which is a small part of etcd's."""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple, Protocol


class UnavailableError(Exception):
    """The store did not answer. A write that fails like this may still take effect."""


class KvEntry(NamedTuple):
    """A value, and the revision at which it was written."""

    value: bytes
    revision: int


class KvSnapshot(NamedTuple):
    """All keys at one revision."""

    revision: int
    entries: Mapping[str, KvEntry]

    def revision_of(self, key: str) -> int:
        """The revision at which a key was last written, or 0 if it is absent."""
        return self.entries[key].revision if key in self.entries else 0


class Put(NamedTuple):
    """A key's new value, or None to delete it. A key with a lease is deleted when that expires."""

    key: str
    value: bytes | None
    lease: int = 0


class KeyValueStore(Protocol):
    """A linearizable store with transactions and leases. A write is on disk before it returns."""

    async def read(self) -> KvSnapshot:
        """All keys, including the effect of every write that has returned."""

    async def write(self, unchanged: Mapping[str, int], *puts: Put) -> int | None:
        """Apply all `puts` or none, and return the new revision.

        Returns None if a key in `unchanged` is no longer at the revision given for it (0 means
        absent), or if a put's lease has expired.
        """

    def watch(self) -> AsyncIterator[KvSnapshot]:
        """Yield the present snapshot, and then the snapshot of each later revision."""

    async def grant(self, seconds: float) -> int:
        """Create a lease that lasts at least `seconds` after each renewal, and return its id."""

    async def renew(self, lease: int) -> bool:
        """Extend a lease. Returns False if it has expired already."""

    async def release(self, lease: int) -> None:
        """End a lease now, which deletes its keys."""

    async def close(self) -> None:
        """Close all files and connections."""
