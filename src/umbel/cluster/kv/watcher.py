"""Watches a run's records in the key-value store, and passes each change to the node's state."""

import time
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.kv.run_store import RunSnapshot, RunStore
from umbel.cluster.kv.store import UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.rpc.protocol import EmptyMessage, VotersResponse
from umbel.cluster.state.manifest import TARGET, ClusterManifest, completed_run_differs
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import TelemetrySummary
from umbel.cluster.tasks import race, wait_forever
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import InputError
from umbel.units import format_some

_ANSWER_SECONDS = 2.5  # over two heartbeats, and under the two leases that `revoke` waits


@dataclass(eq=False)
class RunWatcher:
    """A voter's newest copy of the run's records."""

    folder: NodeFolder
    state: NodeState
    liveness: Liveness
    run_store: RunStore
    retry: bool

    def __post_init__(self) -> None:
        self.snapshot: RunSnapshot | None = None
        self.error: str | None = "it has not answered yet"
        """Why the store is out of reach; None while the watch works."""
        self._round_at_start = self.state.view.round

    async def run(self) -> None:
        """Watch until cancelled. Raises `InputError` if the stored run is not this node's."""
        await race(self.run_store.follow(self._on_snapshot, self._on_error), self._join())

    def counted_voters(self) -> list[Member]:
        """The voters of which a majority is needed.

        A voter that was added later counts only once it has run. Otherwise, adding one that is
        never started could cost the others their majority.
        """
        found, voters = self.snapshot, self.folder.roster.voters
        return [v for v in voters if v.is_founder or (found and found.has_joined(v.first_serial))]

    def summary(self) -> TelemetrySummary:
        """The telemetry that a leader has published last."""
        return self.snapshot.summary if self.snapshot else TelemetrySummary()

    async def serve_voters(self, _sender: Member, _request: EmptyMessage) -> VotersResponse:
        """Tell `umbel cluster revoke` which voters count, and which run."""
        me, liveness, asked_at = self.folder.me, self.liveness, time.monotonic()

        def live() -> tuple[int, ...]:
            """Only a new heartbeat counts, since a voter may have died a moment ago."""
            heard = (
                v for v in liveness.live_voters() if liveness.last_heartbeat_at(v.name) > asked_at
            )
            return tuple(voter.first_serial for voter in (me, *heard))

        # A store that has just come back accepts commits before this watch has reconnected.
        await self.state.changes.within(
            _ANSWER_SECONDS, lambda: not self.error and len(live()) > len(liveness.live_voters())
        )
        counted = tuple(voter.first_serial for voter in self.counted_voters())
        return VotersResponse(counted=counted, live=live(), is_certain=not self.error)

    def _on_snapshot(self, snapshot: RunSnapshot) -> None:
        self.snapshot, self.error = snapshot, None
        self._apply(snapshot)
        self.state.changes.notify()

    def _on_error(self, error: str) -> None:
        self.error = error

    async def _join(self) -> None:
        """Record that this voter has run, if it was added to the cluster later."""
        me = self.folder.me
        while not (self.snapshot and me in self.counted_voters()):
            await self.state.changes.wait()
            with suppress(UnavailableError):
                if self.snapshot and not me.is_founder:
                    await self.run_store.join(me.first_serial)
        await wait_forever()

    def _apply(self, snapshot: RunSnapshot) -> None:
        state, commit = self.state, snapshot.commit
        if self._round_at_start > (commit.checkpoint.round if commit else 0):
            raise InputError(
                f"this node has seen round {self._round_at_start} committed, and the ledger no "
                "longer has it; `umbel cluster pull` still gives the weights, and --run with a new "
                "name trains again"
            )
        if snapshot.manifest and snapshot.manifest.digest != state.manifest.digest:
            if not state.view.ending:
                self._check_other_manifest(snapshot, snapshot.manifest)
            return
        state.observe_term(snapshot.term)
        if commit:
            checkpoint = commit.checkpoint
            state.observe_round(checkpoint.round, checkpoint.finished, epoch=commit.epoch)
        if snapshot.table and snapshot.ending:
            state.update(table=snapshot.table)
        state.observe_ending(snapshot.ending)

    def _check_other_manifest(self, snapshot: RunSnapshot, theirs: ClusterManifest) -> None:
        """Raise if it is too late for the run to change over to this node's code or settings."""
        ours, there = self.state.manifest, "in the rounds so far"
        if snapshot.ending and not snapshot.ending.error:
            raise completed_run_differs(ours, theirs, with_rules=True)
        if not snapshot.has_trained:  # a majority may still settle on this node's
            return
        differences = ours.other_settings(theirs, there)
        if any(not text.startswith(TARGET) for text in differences):
            raise InputError(
                f"this node does not run what the cluster does: {format_some(differences)}; give "
                "the same settings, or give every node --run with a new name to train again"
            )
        if not self.retry:
            kind, new = ("target", "one") if differences else ("app", "code")
            raise InputError(
                "this node does not run what the cluster does: "
                f"{format_some(differences + ours.other_code(theirs, there))}; give it the same "
                f"{kind}, or to go on with the new {new}, start every node with it and with --retry"
            )
