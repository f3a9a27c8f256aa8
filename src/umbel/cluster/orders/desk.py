"""Takes in orders: from the operator, from the ledger, and from the voters' gossip."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.election.voter import Voter
from umbel.cluster.kv.run_store import ORDER_KEY
from umbel.cluster.kv.store import KeyValueStore, UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member
from umbel.cluster.options import NodeOptions
from umbel.cluster.orders.review import ORDER_IS_STALE, OrderReview
from umbel.cluster.orders.standing import Standing
from umbel.cluster.orders.trial import AppTrial
from umbel.cluster.rpc.order_protocol import PLACE_ORDER, STANDING, OrderReceipt, StandingReport
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import EmptyMessage
from umbel.cluster.rpc.server import RefusedError, RpcServer
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.order import SignedOrder
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.telemetry.liveness import Liveness
from umbel.errors import InputError, PrivacyError

_RETRY_SECONDS = 5.0


@dataclass(eq=False)
class OrderDesk:
    """An order counts once it is in the ledger. Only voters know that, so only they are asked."""

    folder: NodeFolder
    standing: Standing
    options: NodeOptions
    run_folder: NodeRunFolder
    state: NodeState
    reporter: NodeReporter
    peers: PeerPool
    liveness: Liveness
    kv: KeyValueStore | None
    voter: Voter | None

    def __post_init__(self) -> None:
        self._orders = self.standing.orders
        self._placing = asyncio.Lock()
        self._last_from_ledger: bytes | None = None
        self._problem: str | None = None

    def serve(self, server: RpcServer) -> None:
        """Register the handlers for the operator's commands, and for nodes that lack an order."""
        server.add_unary(STANDING, self._serve_standing)
        server.add_unary(PLACE_ORDER, self._serve_place)

    async def wait_for_order(self) -> None:
        """Return once this node has stored an order that is newer than the one that it follows."""
        while True:
            self.adopt_from_ledger()
            if self._orders.number > self.standing.number:
                async with self._placing:  # the operator gets the receipt first
                    return
            echoes, voters = self.liveness.echoes, self.folder.roster.voters
            ahead = [
                v for v in voters if v.name in echoes and echoes[v.name].order > self._orders.number
            ]
            for voter in ahead:
                await self._ask_for_order(voter)
            if self._orders.number == self.standing.number:
                await self.state.changes.wait(_RETRY_SECONDS)

    def adopt_from_ledger(self) -> None:
        """Store the order that this voter has last seen in the ledger, if that is newer."""
        self._adopt_stored(
            self.voter.snapshot.order if self.voter and self.voter.snapshot else None
        )

    def _adopt_stored(self, stored: bytes | None) -> None:
        if stored and stored != self._last_from_ledger:
            self._last_from_ledger = stored
            self._adopt(lambda: SignedOrder.model_validate_json(stored), "the ledger")

    async def _ask_for_order(self, voter: Member) -> None:
        with suppress(PeerError):
            seconds = self.folder.roster.silence_seconds
            if signed := (await self.peers[voter].ask(STANDING, EmptyMessage(), seconds)).order:
                self._adopt(lambda: signed, voter.name)

    def _adopt(self, read: Callable[[], SignedOrder], source: str) -> None:
        try:
            if self._orders.adopt(read()):
                self.state.changes.notify()
        except ValueError as error:
            if str(error) != self._problem:
                self._problem = str(error)
                self.reporter.warn(f"cannot use the order from {source}: {error}")

    async def _serve_standing(self, _sender: Member, _request: EmptyMessage) -> StandingReport:
        if voter := self.voter:  # a node that has just started has yet to read the ledger
            await self.state.changes.within(
                self.folder.roster.lease_seconds, lambda: voter.snapshot
            )
        project, snapshot = self.options.project, voter.snapshot if voter else None
        return StandingReport(
            order=self._orders.signed,
            follows=self.standing.number,
            run=self.options.run,
            run_config=project.run_config,
            overrides=project.overrides,
            command_line_overrides=self.standing.command_line.project.overrides,
            ending=self.state.view.ending,
            loop_round=snapshot.commit.checkpoint.loop_round if snapshot and snapshot.commit else 0,
            fault=self.standing.fault,
            is_private=self.state.is_private,
            heard=tuple(self.liveness.heard_from()),
            version=self.state.manifest.version,
        )

    async def _serve_place(self, _sender: Member, signed: SignedOrder) -> OrderReceipt:
        async with self._placing:
            try:
                return await self._place(signed)
            except InputError as error:
                is_privacy = isinstance(error, PrivacyError)
                text = str(error).encode(errors="backslashreplace").decode()
                return OrderReceipt(refusal=text, lacks_confirmation=is_privacy)
            except UnavailableError as error:
                raise RefusedError(f"the ledger does not answer ({error})") from None

    async def _place(self, signed: SignedOrder) -> OrderReceipt:
        if not self.kv:
            raise RefusedError("only a voter takes orders")
        try:
            order = signed.open(self.folder.credentials.authority)
        except ValueError as error:
            raise InputError(f"cannot use the order: {error}") from None
        ledger = await self.kv.read()
        self._adopt_stored(entry.value if (entry := ledger.entries.get(ORDER_KEY)) else None)
        if not order.number - 1 == self._orders.number == self.standing.number:
            raise InputError(ORDER_IS_STALE)
        review = OrderReview(
            order,
            self.kv,
            ledger,
            self.options,
            self.state.manifest,
            AppTrial(self.folder, self.run_folder),
            self.voter.fetch_blobs if self.voter else None,
            self.state.is_private,
        )
        receipt = await review.place(signed)
        self._adopt(lambda: signed, "the operator")
        return receipt
