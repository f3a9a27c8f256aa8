"""The key-value store in one SQLite file, for voters that share a machine."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from umbel.cluster.kv.store import KvEntry, KvSnapshot, Put, UnavailableError

_T = TypeVar("_T")

_POLL_SECONDS = 0.1  # SQLite cannot wake another process
_KEPT_REVISIONS = 200
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB, revision, lease);
    CREATE TABLE IF NOT EXISTS changes (revision, key, value, PRIMARY KEY (revision, key));
    CREATE TABLE IF NOT EXISTS leases (id INTEGER PRIMARY KEY AUTOINCREMENT, seconds, renewed_at);
"""
# A clock that is set far back must not keep a dead holder's lease alive.
_EXPIRED_LEASES = "SELECT id FROM leases WHERE abs(? - renewed_at) > seconds"


class SqliteStore:
    """Checks leases and conditions inside `BEGIN IMMEDIATE`, so that no write slips between."""

    def __init__(self, file: Path, timeout_seconds: float) -> None:
        self._file = file
        self._thread = ThreadPoolExecutor(1)
        self._db = sqlite3.connect(
            file, timeout_seconds, isolation_level=None, check_same_thread=False
        )
        self._has_schema = False
        self._written = asyncio.Event()

    async def read(self) -> KvSnapshot:
        """All keys, including the effect of every write that has returned."""
        return await self._run(self._snapshot)

    async def write(self, unchanged: Mapping[str, int], *puts: Put) -> int | None:
        """Apply all `puts` if the keys in `unchanged` are so, and return the new revision."""

        def write() -> int | None:
            leases = {0, *(lease for (lease,) in self._db.execute("SELECT id FROM leases"))}
            revisions = dict(self._db.execute("SELECT key, revision FROM entries"))
            holds = all(revisions.get(key, 0) == wanted for key, wanted in unchanged.items())
            return self._apply(puts) if holds and {p.lease for p in puts} <= leases else None

        revision = await self._run(write, writes=True)
        self._written.set()
        return revision

    async def watch(self) -> AsyncIterator[KvSnapshot]:
        """Yield the present snapshot, and then the snapshot of each later revision."""
        yield (snapshot := await self.read())
        query = "SELECT * FROM changes WHERE revision > ? ORDER BY revision"
        while True:
            self._written.clear()
            rows = await self._run(self._fetcher(query, snapshot.revision))
            for revision, changes in groupby(rows, itemgetter(0)):
                if revision != snapshot.revision + 1:
                    raise UnavailableError("the watch has fallen too far behind")
                entries = dict(snapshot.entries) | {k: KvEntry(v, revision) for _, k, v in changes}
                snapshot = KvSnapshot(
                    revision, {k: e for k, e in entries.items() if e[0] is not None}
                )
                yield snapshot
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._written.wait()

    async def grant(self, seconds: float) -> int:
        """Create a lease, and return its id."""
        insert = "INSERT INTO leases VALUES (NULL, ?, ?)"
        return await self._run(
            lambda: self._db.execute(insert, (seconds, time.time())).lastrowid or 0, writes=True
        )

    async def renew(self, lease: int) -> bool:
        """Extend a lease. Returns False if it has expired already."""
        update = "UPDATE leases SET renewed_at = ? WHERE id = ?"
        return await self._run(
            lambda: self._db.execute(update, (time.time(), lease)).rowcount > 0, writes=True
        )

    async def release(self, lease: int) -> None:
        """End a lease now."""
        await self._run(lambda: self._end_lease(lease), writes=True)

    async def close(self) -> None:
        """Close the file."""
        await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown()

    async def _run(self, step: Callable[[], _T], *, writes: bool = False) -> _T:
        """Run `step` in a transaction on the store's thread, after ending the expired leases."""

        def transaction() -> _T:
            if not self._has_schema:
                self._db.executescript(_SCHEMA)
                self._has_schema = True
            has_work = writes or self._db.execute(_EXPIRED_LEASES, (time.time(),)).fetchall()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if has_work else "BEGIN")
                if has_work:
                    for (lease,) in self._db.execute(_EXPIRED_LEASES, (time.time(),)).fetchall():
                        self._end_lease(lease)
                return step()

        try:
            return await asyncio.wrap_future(self._thread.submit(transaction))
        except sqlite3.Error as error:
            raise UnavailableError(f"{self._file}: {error}") from None

    def _fetcher(self, query: str, *values: object) -> Callable[[], list[Any]]:
        return lambda: self._db.execute(query, values).fetchall()

    def _revision(self) -> int:
        return int(self._db.execute("SELECT max(revision) FROM changes").fetchone()[0] or 0)

    def _snapshot(self) -> KvSnapshot:
        rows = self._db.execute("SELECT key, value, revision FROM entries").fetchall()
        return KvSnapshot(self._revision(), {key: KvEntry(*entry) for key, *entry in rows})

    def _end_lease(self, lease: int) -> None:
        keys = self._db.execute("SELECT key FROM entries WHERE lease = ?", (lease,)).fetchall()
        self._apply([Put(key, None) for (key,) in keys])
        self._db.execute("DELETE FROM leases WHERE id = ?", (lease,))

    def _apply(self, puts: Sequence[Put]) -> int:
        revision = self._revision() + 1
        for key, value, lease in puts:
            self._db.execute("DELETE FROM entries WHERE key = ?", (key,))
            if value is not None:
                row = (key, value, revision, lease)
                self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
            self._db.execute("INSERT INTO changes VALUES (?, ?, ?)", (revision, key, value))
        self._db.execute("DELETE FROM changes WHERE revision < ?", (revision - _KEPT_REVISIONS,))
        return revision
