"""The results of the runs before the present one: voters hand them out, and sleepers fetch them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.membership.addresses import read_name
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member, majority_of
from umbel.cluster.replication.weights import WeightsServer, fetch_weights
from umbel.cluster.rpc.peer import PeerError
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.rpc.protocol import VIEW, ViewRequest, WeightsRequest
from umbel.cluster.rpc.server import RefusedError
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.records import NodeView
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import wait_forever
from umbel.runs.folder import RunFolder

_FIRST_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 60.0
_NO_SUCH_RUN = "it has not taken part in that run"


@dataclass(eq=False)
class EarlierRuns:
    """The folders in `runs/`, but for that of the `present` run."""

    folder: NodeFolder
    present: NodeRunFolder
    reporter: NodeReporter
    peers: PeerPool
    transfers: Transfers

    def __post_init__(self) -> None:
        self._last_sent: tuple[str, WeightsServer] | None = None

    def view(self, run: str) -> NodeView:
        """What this node knows of an earlier run. Raises `RefusedError` if nothing."""
        if not (view := NodeRunFolder(self.folder.path, read_name(run, "the run")).read_view()):
            raise RefusedError(_NO_SUCH_RUN)
        return view.model_copy(update={"is_earlier": True})

    def send_weights(self, run: str, request: WeightsRequest) -> AsyncGenerator[bytes, None]:
        """Stream an earlier run's weights."""
        view = self.view(run)
        if not self._last_sent or self._last_sent[0] != run:
            run_folder = NodeRunFolder(self.folder.path, run)
            self._last_sent = run, WeightsServer(run_folder, self.transfers)
        return self._last_sent[1].send(view, request)

    async def catch_up(self) -> None:
        """Learn how each earlier run has ended, and get its final weights. This never returns."""
        runs = NodeRunFolder.all(self.folder.path)
        runs = [run_folder for run_folder in runs if run_folder.path != self.present.path]
        pause_seconds = _FIRST_PAUSE_SECONDS
        while runs := [run_folder for run_folder in runs if not await self._settle(run_folder)]:
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _MAX_PAUSE_SECONDS)
        await wait_forever()

    async def _settle(self, run_folder: NodeRunFolder) -> bool:
        """Returns whether nothing more can be learned: some voter of any majority saw the end."""
        ours = run_folder.read_view()
        if not ours or ours.is_settled:
            return True
        answers = await self._ask_voters(run_folder.path.name)
        views = [ours, *filter(None, answers.values())]
        last = max(views, key=lambda view: view.ending.epoch if view.ending else -1)
        if last.ending and last.ending.epoch >= ours.epoch:
            if not await self._get_weights(run_folder, last, list(answers)):
                return False
            if last.ending != ours.ending:
                run_folder.add_event("end", last.ending.model_dump())
            ours = last.model_copy(update={"model": ours.model, "is_earlier": False})
        is_settled = len(answers) >= majority_of(len(self.folder.roster.voters))
        run_folder.amend_view(ours.model_copy(update={"is_settled": is_settled}))
        if is_settled:
            run_folder.clear_incoming()
        if is_settled and not (ours.ending and ours.ending.error):
            run_folder.clear_replies()
        return is_settled

    async def _ask_voters(self, run: str) -> dict[Member, NodeView | None]:
        """The view of each voter that has left the run, or None if it was never in it."""
        answers: dict[Member, NodeView | None] = {}

        async def ask(voter: Member) -> None:
            seconds = self.folder.roster.silence_seconds
            try:
                view = await self.peers[voter].ask(VIEW, ViewRequest(run=run), seconds)
            except PeerError as error:
                if str(error) == _NO_SUCH_RUN:
                    answers[voter] = None
            else:
                if view.is_earlier:
                    answers[voter] = view

        await asyncio.gather(*map(ask, self.folder.roster.voters))
        return answers

    async def _get_weights(
        self, run_folder: NodeRunFolder, view: NodeView, voters: list[Member]
    ) -> bool:
        run, sha256 = run_folder.path.name, view.ending and view.ending.weights
        held = await asyncio.to_thread(RunFolder(run_folder.path).weights_sha256)
        if not sha256 or held == sha256:
            return True
        for voter in voters:
            with suppress(PeerError):
                target = run_folder.weights
                await fetch_weights(self.peers[voter], self.transfers, target, sha256, run=run)
                self.reporter.notice(f'the run "{run}" has ended; its weights are now in {target}')
                return True
        return False
