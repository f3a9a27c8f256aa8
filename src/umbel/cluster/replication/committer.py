"""Commits a leader's checkpoints, and makes its other writes to the key-value store."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from umbel.cluster.kv.run_store import FencedKey, LeaderClaim, RunStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import (
    CheckpointRecord,
    Commit,
    RunEnding,
    TelemetrySummary,
    TelemetryTable,
)
from umbel.cluster.state.reporter import NodeReporter
from umbel.errors import RunError

_T = TypeVar("_T")

_MAX_COMMIT_BYTES = 1 << 20  # etcd takes requests of up to 1.5 MiB
_RETRY_SECONDS = 0.1


@dataclass(eq=False)
class Committer:
    """The writes of one term. Each raises `FencedError` once another leader has been elected."""

    claim: LeaderClaim
    state: NodeState
    reporter: NodeReporter
    run_store: RunStore
    replicator: Replicator

    def __post_init__(self) -> None:
        found = self.claim.snapshot
        self.crashes = 0 if found.ending else found.crashes
        """How many earlier leaders have failed since the last commit."""
        self.may_write = asyncio.Event()
        """Writes wait for this, because etcd drops them while its Raft leader changes."""
        self.store_error: str | None = None
        """Why the write that is under way keeps failing."""
        self._last, self._revision = found.commit, found.revision_of("commit")

    @property
    def commits(self) -> int:
        """The number of the run's last commit, or 0."""
        return self._last.number if self._last else 0

    @property
    def round(self) -> int:
        """The last round that is committed, or 0."""
        return self._last.checkpoint.round if self._last else 0

    async def commit_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        """Copy a checkpoint's blobs to a majority's disks, then commit it with one fenced write."""
        began, number, epoch = time.monotonic(), self.commits + 1, self.claim.term.epoch
        blobs, holders = await self.replicator.replicate(checkpoint.blobs, number)
        commit = Commit(
            number=number,
            epoch=epoch,
            holders=holders,
            checkpoint=checkpoint.model_copy(update={"blobs": blobs}),
        )
        if len(commit.encode()) > _MAX_COMMIT_BYTES:
            raise RunError(
                f"the app has begun {len(checkpoint.heads):,} loops, as by calling Strategy.start, "
                "and the ledger cannot hold a checkpoint of each; give one call more rounds"
            )
        write = partial(self.run_store.commit, self.claim, commit, self._revision)
        self._revision = await self._retry(write)
        event = "commit" if checkpoint.round > self.round else "partial_commit"
        self._last, self.crashes = commit, 0
        seconds = round(time.monotonic() - began, 6)
        self.reporter.log(
            event, {"number": number, "epoch": epoch, "round": checkpoint.round, "seconds": seconds}
        )
        self.replicator.mark_held(commit)
        self.state.observe_round(checkpoint.round, checkpoint.finished, epoch=epoch)

    async def replicate_weights(self, name: str) -> int:
        """Copy the blob with the final weights to a majority's disks, and return its size."""
        blobs, _ = await self.replicator.replicate([name], self.commits + 1)
        return blobs[name]

    async def write_summary(self, summary: TelemetrySummary) -> None:
        """Publish what a successor needs of the telemetry."""
        await self._write("summary", summary.encode())

    async def write_table(self, table: TelemetryTable) -> None:
        """Publish the whole telemetry table, at the end of the run."""
        await self._write("table", table.encode())
        self.state.update(table=table)

    async def write_crash(self) -> None:
        """Count this term among those that have failed since the last commit."""
        await self._write("crashes", str(self.crashes + 1).encode())

    async def write_ending(self, ending: RunEnding) -> None:
        """End the run."""
        await self._write("ending", ending.encode())
        self.state.observe_ending(ending)

    async def _write(self, key: FencedKey, value: bytes) -> None:
        await self._retry(partial(self.run_store.record, self.claim, key, value))

    async def _retry(self, write: Callable[[], Awaitable[_T]]) -> _T:
        """Repeat a write until the store answers. If it never does, the lease ends the term."""
        await self.may_write.wait()
        try:
            while True:
                try:
                    return await write()
                except UnavailableError as error:
                    self.store_error = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.store_error = None
