"""The operator's side of an order: make it from what the voters report, sign it, and place it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import PydanticSerializationError

from umbel.cluster.membership.cluster_folder import ClusterFolder
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.results import PlacedOrder
from umbel.cluster.rpc.order_protocol import PLACE_ORDER, STANDING, OrderReceipt, StandingReport
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import EmptyMessage
from umbel.cluster.state.order import ExtensionTerms, RunOrder, SignedOrder
from umbel.cluster.tasks import TICK_SECONDS, run_blocking
from umbel.errors import InputError, PrivacyError, RunError
from umbel.flower.app.project import RunConfig
from umbel.units import format_bytes

_MAX_ORDER_BYTES = 200_000
_TAKE_UP_SECONDS = 120.0  # each voter first imports the app anew
_STRAGGLER_SECONDS = 5.0
_NOT_STANDING = "it was started without --stay"

_Reports = Mapping[Member, StandingReport]


def start(directory: Path, run: str, changes: RunConfig, *, force: bool) -> PlacedOrder:
    """Start a new run. Its config builds on the nodes' command line, not on the last order."""

    def make(report: StandingReport, _last: RunOrder | None) -> RunOrder:
        run_config = report.command_line_overrides | changes
        return RunOrder(number=report.follows + 1, run=run, run_config=run_config, is_forced=force)

    return run_blocking(_Operator(ClusterFolder(directory)).place(make))


def extend(directory: Path, changes: RunConfig, *, force: bool, confirm: bool) -> PlacedOrder:
    """Extend the present run."""

    def make(report: StandingReport, last: RunOrder | None) -> RunOrder:
        terms = ExtensionTerms(
            ended_epoch=report.ending.epoch if report.ending else 0,
            round=report.loop_round,
            first_config=last.extension.first_config
            if last and last.extension
            else report.run_config,
            is_privacy_confirmed=confirm,
        )
        return RunOrder(
            number=report.follows + 1,
            run=report.run,
            run_config=report.overrides | changes,
            extension=terms,
            is_forced=force,
        )

    return run_blocking(_Operator(ClusterFolder(directory)).place(make))


@dataclass(eq=False)
class _Operator:
    """Keeps no record of its own, so that a copy or a backup of the folder gives orders as well."""

    cluster: ClusterFolder

    def __post_init__(self) -> None:
        self._credentials = self.cluster.admin_credentials()
        self._problems: dict[Member, str] = {}

    async def place(
        self, make: Callable[[StandingReport, RunOrder | None], RunOrder]
    ) -> PlacedOrder:
        reports = await self._reports()
        misfits = misfits_among(reports, needed := self._majority(reports))
        before = {voter: report for voter, report in reports.items() if voter not in misfits}
        if len(before) < needed:
            causes = "; ".join(f"{voter.name}: {why}" for voter, why in misfits.items())
            raise RunError(f"an order needs {needed} voters that work together ({causes})")
        voter = max(before, key=lambda voter: _freshness(before[voter]))
        report = before[voter]
        order = make(report, self._open(report.order))
        signed = self._sign(order)
        peer = Peer(voter, self._credentials)
        try:
            receipt = await peer.ask(PLACE_ORDER, signed, None)
        except PeerError as error:
            receipt = await self._after_lost_receipt(voter, signed, error)
        finally:
            await peer.hang_up()
        if receipt.lacks_confirmation:
            unconfirmed = PrivacyError(receipt.refusal or "")
            unconfirmed.add_note("To extend it all the same, add --confirm-privacy.")
            raise unconfirmed
        if receipt.refusal:
            raise InputError(f"{receipt.refusal} (checked on {voter.name})")
        after = await self._wait_for_voters(order.number, before)
        everything = [*reports.items(), *after.items()]
        heard = {name for voter, found in everything for name in (voter.name, *found.heard)}
        faults = {voter: found.fault for voter, found in after.items() if found.fault} | misfits
        return PlacedOrder(
            number=order.number,
            run=order.run,
            run_config=order.run_config,
            rounds=receipt.rounds,
            told=tuple(voter.name for voter in after if voter not in faults),
            faults={voter.name: fault for voter, fault in faults.items()},
            absent=tuple(m.name for m in self.cluster.roster.members if m.name not in heard),
            follows_private_run=report.is_private,
        )

    async def _reports(self) -> _Reports:
        reports, self._problems = {}, {}

        async def ask(voter: Member) -> None:
            peer, seconds = Peer(voter, self._credentials), self.cluster.roster.silence_seconds
            try:
                reports[voter] = await peer.ask(STANDING, EmptyMessage(), seconds)
            except PeerError as error:
                is_plain_node = error.code == "UNIMPLEMENTED"
                self._problems[voter] = _NOT_STANDING if is_plain_node else str(error)
            finally:
                await peer.hang_up()

        voters = self.cluster.roster.voters
        await asyncio.gather(*map(ask, voters))
        return {voter: reports[voter] for voter in voters if voter in reports}

    def _majority(self, reports: _Reports) -> int:
        """How many voters make a majority. Raises if fewer have reported.

        A voter that was added later may never have run, so it counts only if it answers.
        """
        problems, voters = self._problems, self.cluster.roster.voters
        counted = [v for v in voters if v.is_founder or problems.get(v) in (None, _NOT_STANDING)]
        if len(reports) < (needed := majority_of(len(counted))):
            causes = "; ".join(f"{v.name}: {problems[v]}" for v in voters if v in problems)
            raise RunError(
                f"an order needs {needed} of the {len(counted)} voters to be standing, and has "
                f"{len(reports)} ({causes}); start the nodes with `umbel node --stay`"
            )
        return needed

    def _open(self, signed: SignedOrder | None) -> RunOrder | None:
        try:
            return signed.open(self._credentials.authority) if signed else None
        except ValueError as error:
            raise RunError(f"cannot use the cluster's last order: {error}") from None

    def _sign(self, order: RunOrder) -> SignedOrder:
        try:
            signed = self.cluster.sign(SignedOrder, order)
        except PydanticSerializationError:
            raise InputError("--run-config has text that is not valid Unicode") from None
        if len(signed.encode()) > _MAX_ORDER_BYTES:
            raise InputError(
                f"the run config is too large for an order, which holds "
                f"{format_bytes(_MAX_ORDER_BYTES)}; put long values into the app's files"
            )
        return signed

    async def _after_lost_receipt(
        self, voter: Member, signed: SignedOrder, error: PeerError
    ) -> OrderReceipt:
        """The order may have reached the ledger all the same."""
        if any(report.order == signed for report in (await self._reports()).values()):
            return OrderReceipt()
        raise RunError(
            f"{voter.name} has not confirmed the order: {error}; see `umbel cluster status`, and "
            "if nothing has changed, give the command again"
        )

    async def _wait_for_voters(self, number: int, expected: _Reports) -> _Reports:
        """Wait until the voters follow the order, so that `status` then shows the ordered run."""
        deadline = time.monotonic() + _TAKE_UP_SECONDS
        following: _Reports = {}
        while time.monotonic() < deadline and expected.keys() - following.keys():
            await asyncio.sleep(TICK_SECONDS)
            following = {v: r for v, r in (await self._reports()).items() if r.follows >= number}
            if len(following.keys() & expected.keys()) >= majority_of(len(expected)):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        return following


def misfits_among(reports: _Reports, majority: int) -> dict[Member, str]:
    """The voters whose version works with no majority, each with the cause.

    Such a voter must not place an order: the others could not read what it writes to the ledger.
    """
    misfits = {}
    for voter, report in reports.items():
        ours = report.version
        others = [other for other in reports if not ours.works_with(reports[other].version)]
        if len(reports) - len(others) < majority:
            misfits[voter] = ours.mismatch(reports[others[0]].version, others[0].name, "it")
    return misfits


def _freshness(report: StandingReport) -> tuple[int, bool, int, int]:
    epoch = report.ending.epoch if report.ending else 0
    return report.follows, not report.fault, epoch, report.loop_round
