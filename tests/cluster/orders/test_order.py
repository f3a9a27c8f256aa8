"""Which orders a node keeps, and which a voter puts into the ledger."""

import asyncio
from types import SimpleNamespace

import pytest

import umbel
from tests.cluster.lab import loopback_nodes
from umbel.cluster.admin.ordering import misfits_among
from umbel.cluster.kv.connect import open_store
from umbel.cluster.kv.run_store import ORDER_KEY
from umbel.cluster.membership.cluster_folder import ClusterFolder
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import SignedRoster
from umbel.cluster.options import NodeOptions
from umbel.cluster.orders.review import OrderReview
from umbel.cluster.orders.standing import Standing
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.order import ExtensionTerms, OrderFile, RunOrder, SignedOrder
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.versions import NodeVersion


def new_cluster(path):
    (node,) = umbel.init_cluster(path, loopback_nodes(1), ledger="sqlite")
    cluster = ClusterFolder(path)

    def sign(number, run="run", **fields):
        order = RunOrder(number=number, run=run, **{"run_config": {}} | fields)
        return cluster.sign(SignedOrder, order)

    return NodeFolder(node.folder), sign


def test_node_keeps_only_a_newer_order_of_its_own_authority(tmp_path):
    (folder, sign), (_, sign_elsewhere) = new_cluster(tmp_path / "a"), new_cluster(tmp_path / "b")
    config = {"whole": 1, "real": 1.0, "flag": True, "text": "1 é", "limit": float("inf")}
    orders, third = OrderFile(folder), sign(3, run_config=config)
    assert orders.adopt(third)
    assert not any(map(orders.adopt, [third, sign(2), sign(3, "other")]))
    edited = third.model_copy(update={"text": third.text.replace('"number":3', '"number":4')})
    for signed in (edited, sign_elsewhere(4), edited.model_copy(update={"signature": "?"})):
        with pytest.raises(ValueError, match="has not signed it"):
            orders.adopt(signed)
    with pytest.raises(ValueError, match="another of the cluster's files"):
        orders.adopt(SignedOrder(**dict(folder.signed_roster)))
    with pytest.raises(ValueError, match="another of the cluster's files"):
        folder.adopt(SignedRoster(**dict(third)))
    with pytest.raises(ValueError, match="upgrade Umbel"):
        orders.adopt(sign(4, format=2))
    assert repr(OrderFile(folder).order.run_config) == repr(config)
    (folder.path / "order.json").write_text("{")
    with pytest.raises(umbel.InputError, match="it is damaged; if you delete it"):
        OrderFile(folder)


def test_ledger_takes_one_of_two_orders_with_one_number(make_app, tmp_path):
    folder, sign = new_cluster(tmp_path / "c")
    options = NodeOptions(folder.path, make_app().path)
    trial = SimpleNamespace(folder=folder, load=lambda _: asyncio.sleep(0), rounds=None)

    async def place_both():
        kv, _ = open_store(folder)
        ledger = await kv.read()

        async def place(signed):
            order, manifest = signed.open(folder.credentials.authority), ClusterManifest.of(options)
            await OrderReview(order, kv, ledger, options, manifest, trial, None, False).place(
                signed
            )

        await place(first := sign(1, "first"))
        with pytest.raises(umbel.InputError, match="the cluster has gone on"):
            await place(sign(1, "second"))
        assert (await kv.read()).entries[ORDER_KEY].value == first.encode()
        await kv.close()

    asyncio.run(place_both())


def test_voter_whose_version_fits_no_majority_is_given_no_order(tmp_path):
    umbel.init_cluster(tmp_path / "c", loopback_nodes(3), ledger="sqlite")
    voters = ClusterFolder(tmp_path / "c").roster.voters

    def misfits(*ranges):
        versions = (NodeVersion(oldest_protocol=low, protocol=high) for low, high in ranges)
        reports = {v: SimpleNamespace(version=n) for v, n in zip(voters, versions, strict=False)}
        return {voter.name: why for voter, why in misfits_among(reports, 2).items()}

    assert misfits((3, 3), (2, 2), (2, 2)) == {
        "n0": "it has Umbel 0.1.0, which needs protocol 3 or later, and n1 has Umbel 0.1.0 with "
        "protocol 2"
    }
    assert list(misfits((3, 3), (2, 2))) == ["n0", "n1"]
    assert not misfits((2, 2), (2, 3), (3, 4))


def test_private_node_refuses_an_unconfirmed_extension_that_the_voters_accepted(tmp_path):
    folder, _ = new_cluster(tmp_path / "c")
    (run_folder := NodeRunFolder(folder.path, "run")).prepare()
    run_folder.mark_private()

    def reopen(is_confirmed):
        terms = ExtensionTerms(
            ended_epoch=1, round=1, first_config={}, is_privacy_confirmed=is_confirmed
        )
        order = RunOrder(number=1, run="run", run_config={}, extension=terms)
        Standing(OrderFile(folder), order, None, is_first=False).reopen(folder)

    reopen(True)
    with pytest.raises(umbel.InputError, match="does not confirm"):
        reopen(False)
