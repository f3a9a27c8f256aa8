"""A run's records in the ledger. Every write of the aggregator's is fenced by its role."""

import asyncio
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from umbel.cluster.kv.store import KeyValueStore, KvSnapshot, Put, UnavailableError
from umbel.cluster.schema import Record
from umbel.cluster.state.manifest import FORMAT_VERSION, ClusterManifest
from umbel.cluster.state.records import Commit, RunEnding, TelemetryTable, Term
from umbel.files import check_format

_R = TypeVar("_R", bound=Record)

_RETRY_SECONDS = 0.2


class FencedError(Exception):
    """The role has passed on."""


class LeaderClaim(NamedTuple):
    """The role, as its holder has it."""

    term: Term
    lease: int
    revision: int
    page: "RunSnapshot"
    """The records as the term has found them."""
    is_offered: bool = False
    """Whether the aggregator before has handed it over, and so is alive."""


class RunSnapshot:
    """One run's records at one revision."""

    def __init__(self, snapshot: KvSnapshot, run: str, ours: ClusterManifest | None = None) -> None:
        self._snapshot = snapshot
        self._prefix = f"runs/{run}/"
        stored = self._record("manifest", ClusterManifest)  # first, since it gives the format
        self.manifest = stored.migrated_for(ours) if stored and ours else stored
        self.term = self._record("term", Term)
        self.commit = self._record("commit", Commit)
        self.ending = self._record("ending", RunEnding)
        self.table = self._record("table", TelemetryTable)
        self.is_led = bool(self.revision_of("role"))
        """Whether the lease of the last term still runs."""
        self.crashes = int(self._value("crashes") or 0)
        """How often the ServerApp's process has died since the last commit."""

    @property
    def has_trained(self) -> bool:
        """Whether any training is committed."""
        return bool(self.commit and self.commit.checkpoint.has_trained)

    def revision_of(self, key: str) -> int:
        """When a record was last written, or 0."""
        return self._snapshot.revision_of(self._prefix + key)

    def has_joined(self, serial: int) -> bool:
        """Whether a voter that was added has ever reached the ledger."""
        return f"voters/{serial}" in self._snapshot.entries

    def _value(self, key: str) -> bytes | None:
        entry = self._snapshot.entries.get(self._prefix + key)
        return entry and entry.value

    def _record(self, key: str, kind: type[_R]) -> _R | None:
        return _parse(kind, value) if (value := self._value(key)) else None


@lru_cache(16)  # most revisions change one record
def _parse(kind: Any, value: bytes) -> Any:
    if kind is ClusterManifest:
        check_format(json.loads(value).get("format"), FORMAT_VERSION, "the run in the ledger")
    return kind.model_validate_json(value)


class RunStore:
    """Reads and writes the records of one run. `manifest` is this node's."""

    def __init__(
        self, ledger: KeyValueStore, run: str, manifest: ClusterManifest | None = None
    ) -> None:
        self._manifest = manifest
        self.ledger = ledger
        self._run = run

    async def read(self) -> RunSnapshot:
        """The records as they are now."""
        return RunSnapshot(await self.ledger.read(), self._run, self._manifest)

    async def follow(self, see: Callable[[RunSnapshot], None], miss: Callable[[str], None]) -> None:
        """Pass on each page for ever, and the cause whenever the ledger is out of reach."""
        while True:
            try:
                async for snapshot in self.ledger.watch():
                    see(RunSnapshot(snapshot, self._run, self._manifest))
            except UnavailableError as error:
                miss(str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def join(self, serial: int) -> None:
        """From now on, count this voter toward the majority that must hold a round."""
        await self.ledger.write({}, Put(f"voters/{serial}", b"joined"))

    async def claim(
        self, page: RunSnapshot, term: Term, manifest: ClusterManifest, seconds: float
    ) -> LeaderClaim | None:
        """Take the role, unless the run has gone on since `page`."""
        lease = await self.ledger.grant(seconds)
        unchanged = {
            self._key(k): page.revision_of(k) for k in ("role", "term", "commit", "ending")
        }
        revision = await self.ledger.write(
            unchanged,
            Put(self._key("role"), term.node.encode(), lease),
            Put(self._key("term"), term.encode()),
            Put(self._key("manifest"), manifest.encode()),
            *(Put(self._key(key), None) for key in ("ending", "crashes") if page.ending),
        )
        return LeaderClaim(term, lease, revision, page) if revision else None

    async def commit(self, claim: LeaderClaim, commit: Commit, after: int) -> int:
        """Commit a checkpoint after that of revision `after`, and return its own revision.

        That condition keeps a try that was given up for lost from landing after a later commit.
        """
        puts = Put(self._key("commit"), commit.encode()), Put(self._key("crashes"), None)
        unchanged = self._fence(claim) | {self._key("commit"): after}
        if revision := await self.ledger.write(unchanged, *puts):
            return revision
        page = await self.read()
        if page.commit and (page.commit.epoch, page.commit.number) == (commit.epoch, commit.number):
            return page.revision_of("commit")
        raise FencedError

    async def record(self, claim: LeaderClaim, key: str, value: bytes) -> None:
        """Write the "table", the "ending" or the "crashes"."""
        if not await self.ledger.write(self._fence(claim), Put(self._key(key), value)):
            raise FencedError

    def _fence(self, claim: LeaderClaim) -> dict[str, int]:
        return {self._key("role"): claim.revision}

    def _key(self, name: str) -> str:
        return f"runs/{self._run}/{name}"
