"""What a cluster asks of a ledger. tests/cluster/test_ledger.py is the contract."""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple, Protocol


class UnavailableError(Exception):
    """The ledger did not answer. A write that ends like this may yet take effect."""


class KvEntry(NamedTuple):
    """A value, and the revision at which it was written."""

    value: bytes
    revision: int


class KvSnapshot(NamedTuple):
    """All keys at one revision."""

    revision: int
    entries: Mapping[str, KvEntry]

    def revision_of(self, key: str) -> int:
        """0 if the key is absent."""
        return self.entries[key].revision if key in self.entries else 0


class Put(NamedTuple):
    """A key's new value, or None to delete it. With a lease, the key goes when that ends."""

    key: str
    value: bytes | None
    lease: int = 0


class KeyValueStore(Protocol):
    """Keys and values that are linearizable, and on disk before a write returns."""

    async def read(self) -> KvSnapshot:
        """All keys, with every write that has returned."""

    async def write(self, unchanged: Mapping[str, int], *puts: Put) -> int | None:
        """Write all or nothing, and return the revision.

        None means that a key in `unchanged` is no longer at the revision given, where 0 is
        absent, or that a lease has ended.
        """

    def watch(self) -> AsyncIterator[KvSnapshot]:
        """The present snapshot, and then that of each later revision."""

    async def grant(self, seconds: float) -> int:
        """A new lease, which lasts at least this long after each renewal."""

    async def renew(self, lease: int) -> bool:
        """Extend a lease, unless it has ended."""

    async def release(self, lease: int) -> None:
        """End a lease now."""

    async def close(self) -> None:
        """Let go of files and connections."""
