"""One run's records in the key-value store.

The keys under `runs/NAME/` are `role` (the leader's name, under its lease), `term`, `manifest`,
`commit`, `summary`, `table`, `crashes` and `ending`. Each write of a leader is fenced: it succeeds
only if `role` is still at the revision at which that leader wrote it.

The records are JSON. `commit` is compressed with zlib, since etcd keeps thousands in memory.
"""

import asyncio
import json
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from umbel.cluster.kv.store import KeyValueStore, KvSnapshot, Put, UnavailableError
from umbel.cluster.schema import Record
from umbel.cluster.state.manifest import FORMAT_VERSION, ClusterManifest
from umbel.cluster.state.records import Commit, RunEnding, TelemetrySummary, TelemetryTable, Term
from umbel.errors import InputError
from umbel.formats import check_format

_R = TypeVar("_R", bound=Record)

ORDER_KEY = "order"
"""Holds the operator's last order, for all runs."""
EXTENDED_KEY = "extended"
"""Among a run's keys, the number of the last order that has extended it."""

_RETRY_SECONDS = 0.2

FencedKey = Literal["summary", "table", "ending", "crashes"]


class FencedError(Exception):
    """This node is no longer the leader."""


class RunSnapshot:
    """One run's records at one revision of the store."""

    def __init__(self, snapshot: KvSnapshot, run: str, ours: ClusterManifest | None = None) -> None:
        self._snapshot = snapshot
        self._prefix = f"runs/{run}/"
        stored = self._record("manifest", ClusterManifest)  # first, since it gives the format
        if stored and ours and ours.version.protocol < stored.version.oldest_protocol:
            mismatch = ours.version.mismatch(stored.version, "the run's last aggregator")
            raise InputError(f"{mismatch}; {ours.version.advice(stored.version)}")
        self.manifest = stored.migrated_for(ours) if stored and ours else stored
        self.term = self._record("term", Term)
        self.commit = self._record("commit", Commit)
        self.ending = self._record("ending", RunEnding)
        self.summary = self._record("summary", TelemetrySummary) or TelemetrySummary()
        self.table = self._record("table", TelemetryTable)
        self.has_leader = bool(self.revision_of("role"))
        """Whether the last leader's lease is still running."""
        self.crashes = int(self._value("crashes") or 0)
        """How many leaders have failed since the last commit."""

    @property
    def has_trained(self) -> bool:
        """Whether any training is committed."""
        return bool(self.commit and self.commit.checkpoint.has_trained)

    @property
    def is_just_extended(self) -> bool:
        """Whether nothing has been committed since an order has extended the run."""
        return self.revision_of(EXTENDED_KEY) >= self.revision_of("commit") > 0

    @property
    def order(self) -> bytes | None:
        """The operator's last order, as it was signed."""
        entry = self._snapshot.entries.get(ORDER_KEY)
        return entry.value if entry else None

    def revision_of(self, key: str) -> int:
        """The revision at which a record was last written, or 0 if it is absent."""
        return self._snapshot.revision_of(self._prefix + key)

    def has_joined(self, serial: int) -> bool:
        """Whether a voter that was added to the cluster later has ever reached the store."""
        return f"voters/{serial}" in self._snapshot.entries

    def _value(self, key: str) -> bytes | None:
        entry = self._snapshot.entries.get(self._prefix + key)
        return entry and entry.value

    def _record(self, key: str, kind: type[_R]) -> _R | None:
        return _parse(kind, value) if (value := self._value(key)) else None


@lru_cache(16)  # most revisions change one record, so the others need not be parsed again
def _parse(kind: Any, value: bytes) -> Any:
    if kind is ClusterManifest and (found := json.loads(value).get("format")) != 1:
        check_format(found, FORMAT_VERSION, "the run in the ledger")
    return kind.model_validate_json(value if value.startswith(b"{") else zlib.decompress(value))


class LeaderClaim(NamedTuple):
    """The proof that this node has won an election."""

    term: Term
    lease: int
    revision: int
    """The fencing token: the revision at which the `role` key was written."""
    snapshot: RunSnapshot
    """The run's records just before the claim."""
    is_handover: bool = False
    """Whether the previous leader has handed over by choice, and so is alive."""


class RunStore:
    """Reads and writes the records of one run. `manifest` describes what this node runs."""

    def __init__(
        self, kv: KeyValueStore, run: str, manifest: ClusterManifest | None = None
    ) -> None:
        self.kv = kv
        self._run = run
        self._manifest = manifest

    async def read(self) -> RunSnapshot:
        """The records as they are now."""
        return RunSnapshot(await self.kv.read(), self._run, self._manifest)

    async def follow(
        self, on_snapshot: Callable[[RunSnapshot], None], on_error: Callable[[str], None]
    ) -> None:
        """Pass on the records after each change, until cancelled. After an error, reconnect."""
        while True:
            try:
                async for snapshot in self.kv.watch():
                    on_snapshot(RunSnapshot(snapshot, self._run, self._manifest))
            except UnavailableError as error:
                on_error(str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def join(self, serial: int) -> None:
        """From now on, count this voter toward the majority that must hold a checkpoint."""
        await self.kv.write({}, Put(f"voters/{serial}", b"joined"))

    async def claim(
        self, snapshot: RunSnapshot, term: Term, manifest: ClusterManifest, lease_seconds: float
    ) -> LeaderClaim | None:
        """Try to become the leader, in one transaction. Of several voters that try, one succeeds.

        Returns None if the run has gone on since `snapshot`, as when another voter was first.
        """
        if (stored := snapshot.manifest) and stored.digest == manifest.digest:
            manifest = manifest.model_copy(update=stored.model_extra)  # from a later release
        lease = await self.kv.grant(lease_seconds)
        unchanged = {
            self._key(key): snapshot.revision_of(key)
            for key in ("role", "term", "commit", "ending")
        }
        revision = await self.kv.write(
            unchanged,
            Put(self._key("role"), term.node.encode(), lease),
            Put(self._key("term"), term.encode()),
            Put(self._key("manifest"), manifest.encode()),
            *(Put(self._key(key), None) for key in ("ending", "crashes") if snapshot.ending),
        )
        return LeaderClaim(term, lease, revision, snapshot) if revision else None

    async def commit(self, claim: LeaderClaim, commit: Commit, after: int) -> int:
        """Write a commit on top of the one at revision `after`, and return its own revision.

        The condition on `after` keeps an attempt that timed out from landing after a later commit.
        If such an attempt has landed already, this finds it, so it is safe to repeat.
        """
        value = zlib.compress(commit.encode())
        puts = Put(self._key("commit"), value), Put(self._key("crashes"), None)
        unchanged = self._fence(claim) | {self._key("commit"): after}
        if revision := await self.kv.write(unchanged, *puts):
            return revision
        snapshot = await self.read()
        if (last := snapshot.commit) and (last.epoch, last.number) == (commit.epoch, commit.number):
            return snapshot.revision_of("commit")
        raise FencedError

    async def record(self, claim: LeaderClaim, key: FencedKey, value: bytes) -> None:
        """Write one of the leader's other records. Raises `FencedError` if its term is over."""
        if not await self.kv.write(self._fence(claim), Put(self._key(key), value)):
            raise FencedError

    def _fence(self, claim: LeaderClaim) -> dict[str, int]:
        return {self._key("role"): claim.revision}

    def _key(self, name: str) -> str:
        return f"runs/{self._run}/{name}"
