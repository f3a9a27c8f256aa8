"""The contract of a key-value store, and the run store on top of it, on SQLite and on etcd."""

import asyncio
import threading
from contextlib import AsyncExitStack, aclosing, closing, suppress

import pytest

import umbel
from umbel.cluster.demo.local_cluster import free_ports
from umbel.cluster.demo.proxy import DelayProxy, LinkDelay
from umbel.cluster.kv.connect import open_store
from umbel.cluster.kv.run_store import FencedError, RunStore
from umbel.cluster.kv.store import Put, UnavailableError
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.records import CheckpointRecord, Commit, Term
from umbel.cluster.tasks import race

MANIFEST = ClusterManifest(run="default", sources={}, shared={}, rules={})


@pytest.fixture(scope="module")
def running_etcd(etcd, tmp_path_factory):
    directory = tmp_path_factory.mktemp("etcd")
    umbel.init_cluster(directory, {"a": f"127.0.0.1:{next(free_ports())}"})
    folder, is_up, is_over = NodeFolder(directory / "a"), threading.Event(), threading.Event()

    async def watch_over(ledger):
        while not is_up.is_set():
            with suppress(UnavailableError):
                await ledger.read()
                is_up.set()
            await asyncio.sleep(0.05)
        await asyncio.to_thread(is_over.wait)
        await ledger.close()

    ledger, member = open_store(folder)
    thread = threading.Thread(
        target=asyncio.run, args=[race(member.run(None, print), watch_over(ledger))]
    )
    thread.start()
    assert is_up.wait(60)
    yield folder
    is_over.set()
    thread.join()


def as_external(folder):
    """The arguments with which another cluster uses this node's etcd."""
    return {
        "etcd": f"https://127.0.0.1:{folder.listen.port + 1}",
        "etcd_ca": folder.path / "ledger-ca.crt",
        "etcd_cert": folder.path / "ledger.crt",
        "etcd_key": folder.path / "ledger.key",
    }


@pytest.fixture(params=["sqlite", "etcd"])
def folder(request, tmp_path):
    is_etcd = request.param == "etcd"
    options = (
        as_external(request.getfixturevalue("running_etcd")) if is_etcd else {"ledger": "sqlite"}
    )
    return NodeFolder(
        umbel.init_cluster(tmp_path / "c", {"a": "127.0.0.1:1"}, lease=20, **options)[0].folder
    )


def contract(test):
    """Gives the test two connections to one new ledger, as two voters have."""

    async def run(folder):
        async with AsyncExitStack() as stack, asyncio.timeout(60):
            ledgers = [open_store(folder)[0] for _ in range(2)]
            for ledger in ledgers:
                stack.push_async_callback(ledger.close)
            await test(*ledgers)

    return lambda folder: asyncio.run(run(folder))


def values(snapshot):
    return {key: entry.value for key, entry in snapshot.entries.items()}


@contract
async def test_write_is_seen_whole_by_another_connection(one, other):
    assert values(await other.read()) == {}
    first = await one.write({}, Put("a", b"\0\xff"), Put("b/é", b""))
    second = await one.write({}, Put("a", None), Put("c", b"3"))
    snapshot = await other.read()
    assert values(snapshot) == {"b/é": b"", "c": b"3"}
    assert [snapshot.revision_of(key) for key in ("a", "b/é", "c")] == [0, first, second]
    assert first < second <= snapshot.revision


@contract
async def test_write_whose_condition_fails_changes_nothing(one, other):
    revision = await one.write({"a": 0}, Put("a", b"1"))
    assert await other.write({"a": 0}, Put("a", b"2"), Put("b", b"2")) is None
    assert await other.write({"a": revision, "b": revision}, Put("b", b"2")) is None
    await one.write({"a": revision}, Put("a", b"1"))  # the same value, written again
    assert await other.write({"a": revision}, Put("b", b"2")) is None
    assert values(await one.read()) == {"a": b"1"}


@contract
async def test_racing_increments_lose_none(one, other):
    async def increment(ledger):
        while True:
            seen = await ledger.read()
            count = str(int(values(seen).get("n", 0)) + 1).encode()
            if await ledger.write({"n": seen.revision_of("n")}, Put("n", count)):
                return

    await asyncio.gather(*map(increment, [one, other] * 6))
    assert values(await one.read()) == {"n": b"12"}


@contract
async def test_watch_gives_every_revision_in_order(one, other):
    await one.write({}, Put("a", b"0"))
    async with aclosing(other.watch()) as snapshots:
        assert values(await anext(snapshots)) == {"a": b"0"}
        await one.write({}, Put("a", b"1"), Put("b", b"1"))
        await one.write({}, Put("a", b"2"))
        await one.write({}, Put("a", None))
        seen = [values(await anext(snapshots)) for _ in range(3)]
    assert seen == [{"a": b"1", "b": b"1"}, {"a": b"2", "b": b"1"}, {"b": b"1"}]


@contract
async def test_key_goes_with_its_lease_unless_that_is_renewed(one, other):
    renewed, left = await one.grant(2), await one.grant(2)
    await one.write({}, Put("kept", b"", renewed), Put("lost", b"", left))
    while "lost" in values(await other.read()):
        assert await one.renew(renewed)
        await asyncio.sleep(0.1)
    assert "kept" in values(await other.read())
    assert not await one.renew(left)
    assert await one.write({}, Put("late", b"", left)) is None
    await one.release(renewed)
    await one.release(renewed)
    assert values(await other.read()) == {}


def commit(number, epoch):
    return Commit(number=number, epoch=epoch, holders=(), checkpoint=CheckpointRecord(round=number))


async def claim(book, node, epoch, page=None):
    term = Term(epoch=epoch, node=node, reason="")
    return await book.claim(page or await book.read(), term, MANIFEST, 60)


@contract
async def test_only_one_of_two_claims_wins(one, other):
    books = RunStore(one, "run"), RunStore(other, "run")
    page = await books[0].read()
    claims = await asyncio.gather(claim(books[0], "a", 1, page), claim(books[1], "b", 1, page))
    (winner,) = filter(None, claims)
    assert (await books[0].read()).term == winner.term


@contract
async def test_run_in_a_later_format_is_refused(one, other):
    await one.write({}, Put("runs/run/manifest", b'{"format": 3}'))
    with pytest.raises(umbel.InputError, match=r"the run in the ledger has format 3.*upgrade"):
        await RunStore(other, "run").read()


@pytest.mark.parametrize("how", ["its lease has ended", "it has been replaced"])
def test_former_aggregator_is_fenced(folder, how):
    @contract
    async def scenario(one, other):
        old, new = RunStore(one, "run"), RunStore(other, "run")
        held = await claim(old, "a", 1)
        revision = await old.commit(held, commit(1, 1), 0)
        await (one.release(held.lease) if "lease" in how else claim(new, "b", 2))
        with pytest.raises(FencedError):
            await old.commit(held, commit(2, 1), revision)
        with pytest.raises(FencedError):
            await old.record(held, "ending", b"{}")
        assert (await new.read()).commit == commit(1, 1)

    scenario(folder)


@contract
async def test_commit_may_be_tried_twice_but_never_lands_after_a_later_one(one, other):
    book = RunStore(one, "run")
    held, before = await claim(book, "a", 1), await RunStore(other, "run").read()
    first = await book.commit(held, commit(1, 1), 0)
    assert await book.commit(held, commit(1, 1), 0) == first
    await book.commit(held, commit(2, 1), first)
    with pytest.raises(FencedError):
        await book.commit(held, commit(1, 1), 0)
    assert await claim(RunStore(other, "run"), "b", 2, before) is None  # it would miss two rounds
    assert (await book.read()).commit.number == 2


def test_watch_turns_from_an_endpoint_that_has_gone_silent(running_etcd, tmp_path):
    options, port = as_external(running_etcd), next(free_ports())
    proxy = DelayProxy({port: ("etcd", running_etcd.listen.port + 1)}, lambda _: "voter")
    options["etcd"] = [f"https://127.0.0.1:{port}", options["etcd"]]
    (node,) = umbel.init_cluster(tmp_path / "c", {"a": "127.0.0.1:1"}, lease=2, **options)

    @contract
    async def scenario(one, other):
        pages = asyncio.Queue()

        async def cut_and_claim():
            await pages.get()
            await claim(RunStore(other, "run"), "a", 1)
            await pages.get()
            proxy.links["voter", "etcd"] = LinkDelay(loss=1)
            with pytest.raises(UnavailableError):
                await other.read()
            await claim(RunStore(other, "run"), "b", 2)
            while (await pages.get()).term.node != "b":
                pass

        await race(cut_and_claim(), RunStore(one, "run").follow(pages.put_nowait, print))

    with closing(proxy):
        scenario(NodeFolder(node.folder))


def test_cluster_trains_on_an_etcd_that_the_user_runs(running_etcd, make_app, make_lab):
    options = as_external(running_etcd)
    options["etcd"] = [f"https://127.0.0.1:{next(free_ports())}", options["etcd"]]  # one is down
    lab = make_lab(make_app(), "a", "b", ledger="etcd", **options)
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    assert not (lab.directory / "a" / "etcd").exists()
