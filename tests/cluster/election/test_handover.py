"""The aggregator hands its role to a better placed voter when it should, and only then."""

import umbel
from tests.cluster.lab import stateful_app
from umbel.cluster.demo.proxy import LinkDelay

SLOW_TO_HEAR_OF_ITS_CLAIM = """
    import asyncio
    from umbel.cluster.kv.run_store import RunStore

    async def claim(*arguments, claim=RunStore.claim):
        landed = await claim(*arguments)
        await asyncio.sleep(0.5)
        return landed

    RunStore.claim = claim
"""

REFUSES_THE_ROLE = """
    from umbel.cluster.election.election import Election
    from umbel.cluster.election.leader import Leader
    from umbel.cluster.kv.etcd_members import raft_leader

    async def note(part, event):
        supervisor = part.supervisor
        leader = await raft_leader(supervisor.etcd, part.folder.roster)
        supervisor.reporter.log(event, {"leads": leader == part.folder.me})

    async def hand_over(leader, *arguments, real=Leader.hand_over):
        await real(leader, *arguments)
        await note(leader, "refused")

    Election._claim_handover = lambda election, snapshot, request: note(election, "offered")
    Leader.hand_over = hand_over
"""


def test_slow_aggregator_hands_over_between_rounds_with_no_work_lost(make_app, make_lab):
    app = stateful_app(make_app, needs=3, train='note("trained", [round, client])')
    lab = make_lab(app, rounds=50, ledger="etcd", shaped=True, flags=["--move-above", "45ms"])
    lab.shape_links(LinkDelay(0.06), "a")
    lab.start_nodes()
    lab.wait_until(lambda: len(lab.terms()) == 2)
    fleet = lab.status("b")
    digest = lab.finish()
    assert "the aggregator moves from a" in lab.terms()[1]["reason"]
    assert len(lab.terms()) == 2
    assert sorted(app.notes("trained")) == [
        [n, client] for n in range(1, 51) for client in range(3)
    ]
    assert digest == lab.simulated()
    assert fleet["latency_ms"][1][0] >= 60 > fleet["latency_ms"][1][2]


def test_successor_takes_the_role_even_if_it_is_the_last_to_hear_that_it_has_it(make_app, make_lab):
    flags = ["--move-above", "45ms"]
    lab = make_lab(
        stateful_app(make_app, needs=3),
        rounds=500,
        ledger="etcd",
        shaped=True,
        lease="4s",
        flags=flags,
        patch=SLOW_TO_HEAR_OF_ITS_CLAIM,
    )
    lab.shape_links(LinkDelay(0.06), "a")
    lab.start_nodes()
    lab.wait_until(lambda: any(commit["epoch"] > 1 for commit in lab.all_events("commit")))
    assert "the aggregator moves from a" in lab.terms()[-1]["reason"]


def test_etcds_lead_goes_ahead_of_the_role_and_comes_back_if_that_is_refused(make_app, make_lab):
    def led(event):
        return {found["on"] for found in lab.all_events(event) if found["leads"]}

    app, flags = stateful_app(make_app, needs=3), ["--move-above", "45ms"]
    lab = make_lab(
        app, rounds=500, ledger="etcd", shaped=True, lease="3s", flags=flags, patch=REFUSES_THE_ROLE
    )
    lab.shape_links(LinkDelay(0.06), "a")
    lab.start_nodes()
    lab.wait_until(lambda: led("offered") and led("refused") == {"a"})
    lab.run_to(lab.round + 2)
    assert len(lab.terms()) == 1


def test_long_lossy_links_cause_no_election_or_move(make_app, make_lab):
    lab = make_lab(
        stateful_app(make_app, needs=3), rounds=7, ledger="etcd", shaped=True, lease="3s"
    )
    lab.shape_links(LinkDelay(0.25, 0.03, 0.01))
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 1
    status = umbel.cluster_status(lab.directory / "a")
    assert all(node.mean_latency_ms > 200 for node in status.nodes)  # so each look found it slow


def test_model_of_200_mb_causes_no_election_or_move(make_app, make_lab):
    main = """
        strategy = FedAvg(1.0, 0.0, min_available_nodes=3)
        strategy.start(grid, model(np.zeros(50 * MB, np.float32)), config["rounds"])
    """
    lab = make_lab(make_app(main=main), rounds=2, ledger="etcd", lease="3s")
    lab.start_nodes()
    lab.finish()
    assert len(lab.terms()) == 1
    assert lab.clients_by_round() == {1: [0, 1, 2], 2: [0, 1, 2]}
    assert (lab.directory / "c/runs/default/weights.safetensors").stat().st_size > 200e6
    assert "downlink" in umbel.cluster_status(lab.directory / "c").fleet_file()
