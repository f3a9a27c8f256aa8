"""The leader's work: start the ServerApp from the last commit, and do what it asks of the node."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from umbel.cluster.app.ipc import (
    Ack,
    AppFinished,
    Dispatch,
    HostFailure,
    RoundTiming,
    TermStart,
    TransferLeadership,
    Waiting,
)
from umbel.cluster.app.processes import AppProcess
from umbel.cluster.calls.dispatcher import CallDispatcher
from umbel.cluster.calls.speed_test import SpeedTests
from umbel.cluster.election.leader import Leader
from umbel.cluster.kv.run_store import LeaderClaim
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.options import NodeOptions
from umbel.cluster.replication.committer import Committer
from umbel.cluster.replication.replicator import Replicator
from umbel.cluster.rpc.protocol import MAX_TEXT
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.records import CheckpointRecord, RunEnding
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.tasks import TICK_SECONDS, race
from umbel.cluster.telemetry.collector import TelemetryCollector
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import DiskError, InputError, RunError, UmbelError
from umbel.runs.disk import DiskFullError
from umbel.runs.events import Failure, Notice
from umbel.runtime.processes import ProcessDiedError
from umbel.units import format_seconds, format_some

_GRACE_LEASES = 3  # how long a client that loses its connection has to come back to its call
_MAX_CRASHES = 3


@dataclass(eq=False)
class Aggregator:
    """Connects the ServerApp's process to the clients and to the committer, for one term."""

    claim: LeaderClaim
    folder: NodeFolder
    options: NodeOptions
    state: NodeState
    reporter: NodeReporter
    liveness: Liveness
    leader: Leader
    committer: Committer
    replicator: Replicator
    dispatcher: CallDispatcher
    collector: TelemetryCollector
    engine: AppProcess

    def __post_init__(self) -> None:
        self.waiting: str | None = None
        """For the user: what keeps the next round from starting."""
        self._has_begun = False
        self.speed_tests = SpeedTests(self.dispatcher)

    async def run(self) -> None:
        """Return when the run has ended, or when this node gives up the role after a fault."""
        publishing = self.collector.keep_publishing(self.committer.write_summary)
        await race(self._run_server_app(), publishing, self._keep_engine_informed())

    async def _run_server_app(self) -> None:
        found, epoch = self.claim.snapshot, self.claim.term.epoch
        is_changed = bool(found.manifest and found.manifest.digest != self.state.manifest.digest)
        # If only the first round's messages are committed, a changed app makes its own anew.
        commit = found.commit if found.has_trained or not is_changed else None
        checkpoint = commit.checkpoint if commit else CheckpointRecord()
        if not await self.replicator.recover(checkpoint):
            error = f"no voter has an intact copy of round {checkpoint.round}"
            await self._end_run(error=error, is_final=True)
            return
        is_new_run = not commit or found.is_just_extended  # either way, all import the app anew
        await self._wait_for_clients(is_new_run=is_new_run and not self.committer.crashes)
        grace_seconds = _GRACE_LEASES * self.folder.roster.lease_seconds
        is_retry = is_changed or bool(found.ending)
        self.engine.send(
            TermStart(epoch, checkpoint, self.collector.snapshot(), grace_seconds, is_retry)
        )
        self._has_begun = True
        self.reporter.log("begin", {"epoch": epoch, "round": checkpoint.round + 1})
        try:
            disk_failed = self.state.changes.until(lambda: self.dispatcher.disk_error)
            if disk_error := await race(self._serve_engine(), disk_failed):
                raise disk_error
        except DiskFullError:  # the node leaves until there is room, which is no fault of the app
            raise
        except (ProcessDiedError, DiskError) as fault:
            await self._give_up_role(str(fault))
        except RunError as fault:
            await self._end_run(error=str(fault), is_final=True)

    async def _wait_for_clients(self, *, is_new_run: bool) -> None:
        """Give the clients time to find this leader, or only the quickest would be in a round."""
        seconds = self.folder.roster.silence_seconds
        if is_new_run:
            seconds = self.options.wait_for_all
        expected = self._expected_clients(is_new_run=is_new_run)

        def missing() -> str:
            names = format_some(self.collector.not_ready(expected, needs_latency=is_new_run))
            self.waiting = f"for {names} to connect, up to {format_seconds(seconds)}"
            return names

        if not await self.state.changes.within(seconds, lambda: not missing()):
            self.reporter.notice(f"training goes on without {missing()}, who may join later")
        self.waiting = None

    def _expected_clients(self, *, is_new_run: bool) -> set[str]:
        """All nodes in a new run, and else those that seem alive. Never a leader that was lost."""
        found, me = self.claim.snapshot, self.folder.me.name
        names = set(self.folder.roster.names)
        if not is_new_run:
            names &= {*found.summary.online, *self.liveness.heard_from()}
        is_alive = self.claim.is_handover or found.is_just_extended
        lost = found.term.node if found.term and not is_alive else None
        others = names - {me, lost}
        return others | {me} if self.options.aggregator_trains else others

    async def _serve_engine(self) -> None:
        """Act on each message from the ServerApp's process, until one of them ends the term."""
        while True:
            match message := await self.engine.receive():
                case Dispatch():
                    self.dispatcher.dispatch(message)
                case CheckpointRecord():
                    await self.committer.commit_checkpoint(message)
                    await self.speed_tests.between_calls()
                    self.engine.send(Ack())
                case TransferLeadership():
                    await self._hand_over(message)
                    self.engine.send(Ack())
                case HostFailure():
                    return await self._give_up_role(message.text)
                case AppFinished():
                    return await self._finish(message)
                case DiskFullError():
                    raise message
                case UmbelError():
                    error, is_bad_input = _abridged(str(message)), isinstance(message, InputError)
                    return await self._end_run(error=error, is_bad_input=is_bad_input)
                case _:
                    self._report(message)

    def _report(self, message: object) -> None:
        match message:
            case RoundTiming():
                self.collector.record_rates(self.dispatcher.rates)
                self.collector.record_round_times(message)
            case Waiting():
                self.waiting = message.text
            case Notice():
                self.reporter.observer.noticed(message)
                self.reporter.log("notice", asdict(message))
            case Failure():
                self.reporter.client_failed(message)
                self.reporter.log("failure", asdict(message))

    async def _hand_over(self, move: TransferLeadership) -> None:
        roster = self.folder.roster
        if successor := roster.named(roster.names[move.node]):
            self.waiting = f"for {successor.name} to fetch the last round, and to take the role"
            await self.leader.hand_over(successor, move.reason)
            self.waiting = None

    async def _finish(self, finished: AppFinished) -> None:
        error, weights = finished.failure and _abridged(finished.failure), finished.weights
        size_bytes = await self.committer.replicate_weights(weights) if weights else 0
        await self.speed_tests.at_end()
        self.collector.record_rates(self.dispatcher.rates)
        await self._end_run(
            weights=weights,
            weights_bytes=size_bytes,
            error=error,
            is_final=True,
            reached=finished.reached,
        )

    async def _give_up_role(self, cause: str) -> None:
        """Let another voter try, unless so many have failed in this round that the run ends."""
        self.reporter.warn(f"this node gives up the role: {cause}")
        if (crashes := self.committer.crashes + 1) < _MAX_CRASHES:
            await self.committer.write_crash()
            return
        error = f"{crashes} aggregators in a row have failed in the same round; the last: {cause}"
        await self._end_run(error=_abridged(error))

    async def _end_run(self, **fields: Any) -> None:
        ending = RunEnding(
            epoch=self.claim.term.epoch,
            node=self.folder.me.name,
            round=self.committer.round,
            is_retried=self.options.retry,
            **fields,
        )
        await self.committer.write_table(self.collector.table())
        await self.committer.write_ending(ending)

    async def _keep_engine_informed(self) -> None:
        """Send the ServerApp's process a new picture of the cluster often, and on each change."""
        sent, sent_at = None, 0.0
        while True:
            present = (self.dispatcher.online(), self.folder.roster.version)
            if self._has_begun and (present != sent or time.monotonic() - sent_at > TICK_SECONDS):
                sent, sent_at = present, time.monotonic()
                self.engine.send(self.collector.snapshot())
            await self.state.changes.wait(2 * TICK_SECONDS)


def _abridged(text: str) -> str:
    """Make an error's text fit into a record: valid UTF-8, and cut in the middle if too long."""
    text = text.encode(errors="backslashreplace").decode()
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n...\n{text[-half:]}"
