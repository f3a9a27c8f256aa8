"""What a voter concludes from the ways in which its leader's port can fail."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

import umbel
from tests.cluster.lab import loopback_nodes, stateful_app
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.rpc.peer_pool import PeerPool
from umbel.cluster.state.records import Term
from umbel.cluster.tasks import ChangeSignal, race
from umbel.cluster.telemetry import leader_watch
from umbel.cluster.telemetry.liveness import Liveness

LEASE_SECONDS = 100


@pytest.mark.parametrize(
    ("attempts", "is_missed"),
    [
        ("refused refused refused refused", True),
        ("refused refused refused", False),
        ("reset reset reset reset", False),
        ("refused refused reset refused refused", False),
        ("refused refused heard refused refused", False),
    ],
)
def test_only_unbroken_refusals_shorten_the_lease(tmp_path, monkeypatch, attempts, is_missed):
    made = umbel.init_cluster(tmp_path / "lab", loopback_nodes(3), lease=LEASE_SECONDS)
    folder, clock = NodeFolder(made[1].folder), SimpleNamespace(now=1e9)
    leader, script = folder.roster.voters[0], attempts.split()
    monkeypatch.setattr(leader_watch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(leader_watch, "_DIAL_SECONDS", 0)

    async def main():
        view = SimpleNamespace(term=Term(epoch=1, node=leader.name, reason=""))
        state, peers = SimpleNamespace(view=view, changes=ChangeSignal()), PeerPool(folder)
        watch = leader_watch.LeaderWatch(folder, state, peers, Liveness(folder, None), None)
        peers[leader].heard_at, connect, verdict = clock.now, watch._connect_to, asyncio.Future()

        async def connect_as_scripted(member):
            if not script:
                verdict.set_result(watch.misses_leader())
                await asyncio.Event().wait()
            step, clock.now = script.pop(0), clock.now + 0.11 * LEASE_SECONDS
            if step == "heard":
                peers[leader].heard_at = clock.now
            async with AsyncExitStack() as stack:
                if step == "reset":
                    server = await asyncio.start_server(lambda _, w: w.close(), *leader.address)
                    await stack.enter_async_context(server)
                return await connect(member)

        watch._connect_to = connect_as_scripted
        watch.suspect()
        assert await race(watch.run(), verdict) is is_missed
        clock.now += LEASE_SECONDS + 1
        assert watch.misses_leader()

    asyncio.run(main())


def test_killed_leader_is_replaced_long_before_its_lease_ends(make_app, make_lab):
    patch = "import umbel.cluster.telemetry.leader_watch as watch; watch._REFUSED_LEASES = 0.001"
    app, flags = stateful_app(make_app, needs=1), ["--linger", 0]
    lab = make_lab(app, ledger="etcd", lease="5min", flags=flags, patch=patch)
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    lab.kill("a")
    lab.finish()  # which gives up after less than the lease
    assert len(lab.terms()) == 2
