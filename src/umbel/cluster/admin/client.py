"""The admin client: asks a cluster for its status or its weights, with one node's credentials.

That node need not be running.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from umbel.cluster.admin.status import status_of
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import RENEWED, REVOKED
from umbel.cluster.replication.weights import fetch_weights, open_weights
from umbel.cluster.results import ClusterStatus, Weights
from umbel.cluster.rpc.peer import Peer, PeerError
from umbel.cluster.rpc.protocol import VIEW, ViewRequest
from umbel.cluster.rpc.transfers import Transfers, copy_file
from umbel.cluster.state.records import NodeView
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import InputError, RunError
from umbel.spelling import suggest

_STRAGGLER_SECONDS = 1.0  # how long to wait for the other voters once the leader has answered
_PATIENCE_SECONDS = 30.0  # how long a download waits for a broken link


async def status(folder: NodeFolder, run: str | None) -> ClusterStatus:
    """The cluster's status as the voters tell it, or if none answers, as the folder has it."""
    async with _live_views(folder, run) as live:
        views = {peer.member.name: view for peer, view in live.items()}
    if views and all(view.is_earlier for view in views.values()):
        last = max(views.values(), key=_weights_freshness)
        return replace(status_of(folder.roster, {}, last), is_live=True)
    stored = _stored_view(folder, run, is_needed=not views)
    return status_of(folder.roster, views, stored[1] if stored else None)


async def pull(folder: NodeFolder, run: str | None, out: Path) -> Weights:
    """Write to `out` the newest weights that any voter has, or else those in the folder."""
    problems = []
    async with _live_views(folder, run) as live:
        for peer in sorted(live, key=lambda peer: _weights_freshness(live[peer]), reverse=True):
            try:
                header = await fetch_weights(
                    peer, Transfers(), out, run=run, patience_seconds=_PATIENCE_SECONDS
                )
            except PeerError as error:
                problems.append(f"{peer.member.name}: {error}")
            else:
                return Weights(round=header.round, path=out, weights_sha256=header.sha256)
        runs = {view.manifest.run for view in live.values()}
    stored = _stored_view(folder, run, is_needed=not live)
    try:
        if not stored or (runs and stored[1].manifest.run not in runs):
            raise RunError("it has not taken part in the run")
        header, file = open_weights(*stored)
    except RunError as error:
        asked = "; ".join(problems) or "no voter answers"
        is_stranded = not live and not folder.me.is_voter
        hint = "; start a voter, or pull from a voter's folder" if is_stranded else ""
        raise RunError(
            f"there are no weights to pull ({asked}; {folder.path}: {error}){hint}"
        ) from None
    with file:
        copy_file(file, out)
    return Weights(round=header.round, path=out, weights_sha256=header.sha256)


@asynccontextmanager
async def _live_views(folder: NodeFolder, run: str | None) -> AsyncIterator[dict[Peer, NodeView]]:
    """Give the view of each voter that answers, and keep the connections open for the block."""
    peers = [Peer(voter, folder.credentials) for voter in folder.roster.voters]
    if folder.me.is_voter and (listen := folder.listen):  # a router may not loop its address back
        peers.append(Peer(folder.me, folder.credentials, listen.from_this_machine()))
    views: dict[Peer, NodeView] = {}
    refusals: set[str] = set()
    try:
        async with asyncio.timeout(None) as deadline:

            async def ask(peer: Peer) -> None:
                try:
                    view = await peer.ask(VIEW, ViewRequest(run=run), folder.roster.lease_seconds)
                except PeerError as error:
                    refusals.add(str(error))
                else:
                    if run in (None, view.manifest.run):
                        views[peer] = view
                    if view.is_aggregator and deadline.when() is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + _STRAGGLER_SECONDS)

            await asyncio.gather(*map(ask, peers))
    except TimeoutError:
        pass
    try:
        if refusals & {REVOKED, RENEWED}:
            change = "revoked" if REVOKED in refusals else "renewed, and this key is the old one"
            raise RunError(f"{folder.me.name} has been {change}; give another node's folder")
        order = max((view.order for view in views.values()), default=0)
        yield {peer: view for peer, view in views.items() if view.order == order}
    finally:
        for peer in peers:
            await peer.hang_up()


def _stored_view(
    folder: NodeFolder, run: str | None, *, is_needed: bool
) -> tuple[NodeRunFolder, NodeView] | None:
    run_folder = NodeRunFolder(folder.path, run) if run else NodeRunFolder.latest(folder.path)
    view = run_folder and run_folder.read_view()
    if run and is_needed and not view:
        runs = sorted(path.name for path in folder.path.glob("runs/*"))
        raise InputError(
            f'no voter in reach knows that run, and {folder.path} has no run "{run}"; '
            f"{suggest(run, runs, 'it has')}"
        )
    return (run_folder, view) if run_folder and view else None


def _weights_freshness(view: NodeView) -> tuple[bool, int]:
    return bool(view.ending and view.ending.weights), view.model.round if view.model else 0
