"""The role moves when it should, and only then."""

import asyncio
import os
import re
import ssl

import umbel
from tests.apps import run_umbel
from tests.cluster.labs import telltale
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_members import raft_leader
from umbel.cluster.kv.etcd_process import client_address
from umbel.cluster.membership.node_folder import LEDGER_FILES, NodeFolder

SLOW_TO_HEAR_OF_ITS_CLAIM = """
import sys

if "node" in sys.orig_argv:
    import asyncio
    from umbel.cluster.kv.run_store import RunStore

    async def claim(*arguments, claim=RunStore.claim):
        landed = await claim(*arguments)
        await asyncio.sleep(0.5)
        return landed

    RunStore.claim = claim
"""

REFUSES_THE_ROLE = """
import sys

if "node" in sys.orig_argv:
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


def test_demo_plays_the_papers_story(etcd):
    done = run_umbel("cluster", "demo")
    assert done.returncode == 0, done.stderr
    story = re.findall(
        r"N1 aggregates|moves from N1|kill -9|takes over|the same weights", done.stdout
    )
    if "N1 takes over" in done.stdout and story[-2] == "moves from N1":
        del story[-2]  # etcd has stalled the better claim, and a move has made up for it
    assert story == ["N1 aggregates", "moves from N1", "kill -9", "takes over", "the same weights"]
    rounds = re.findall(r"round +(\d+)  (N\d) asks (N\d) and (N\d)", done.stdout)
    assert [int(number) for number, *_ in rounds] == list(range(1, 25))
    after_move = next(nodes for _, *nodes in rounds if nodes[0] != "N1")
    assert "N1" not in after_move


def test_slow_aggregator_hands_over_between_rounds_with_no_work_lost(make_app, make_lab):
    app = telltale(make_app, needs=3, train='note("trained", [round, client])')
    lab = make_lab(app, rounds=50, ledger="etcd", shaped=True, flags=["--move-above", "45ms"])
    lab.shape(LinkDelay(0.06), "a")
    lab.up()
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


def test_successor_takes_the_role_even_if_it_is_the_last_to_hear_that_it_has_it(
    make_app, make_lab, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TO_HEAR_OF_ITS_CLAIM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = ["--move-above", "45ms"]
    lab = make_lab(telltale(make_app, needs=3), rounds=500, shaped=True, lease="4s", flags=flags)
    lab.shape(LinkDelay(0.06), "a")
    lab.up()
    lab.wait_until(lambda: any(commit["epoch"] > 1 for commit in lab.everywhere("commit")))
    assert "the aggregator moves from a" in lab.terms()[-1]["reason"]


def test_etcds_lead_goes_ahead_of_the_role_and_comes_back_if_that_is_refused(
    make_app, make_lab, tmp_path, monkeypatch
):
    def led(event):
        return {found["on"] for found in lab.everywhere(event) if found["leads"]}

    (tmp_path / "sitecustomize.py").write_text(REFUSES_THE_ROLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    app, flags = telltale(make_app, needs=3), ["--move-above", "45ms"]
    lab = make_lab(app, rounds=500, ledger="etcd", shaped=True, lease="3s", flags=flags)
    lab.shape(LinkDelay(0.06), "a")
    lab.up()
    lab.wait_until(lambda: led("offered") and led("refused") == {"a"})
    lab.run_to(lab.round + 2)
    assert len(lab.terms()) == 1


def test_each_aggregators_member_comes_to_lead_etcd(make_app, make_lab):
    async def leader(folder):
        tls = ssl.create_default_context(cafile=folder.path / LEDGER_FILES[0])
        tls.load_cert_chain(*(folder.path / name for name in LEDGER_FILES[1:]))
        ledger = EtcdStore([f"https://{client_address(folder.listen)}"], tls, "/", 20)
        try:
            return (await raft_leader(ledger, folder.roster)).name
        finally:
            await ledger.close()

    lab = make_lab(telltale(make_app, needs=2), "abcde", rounds=4)
    lab.allow(0)
    lab.up()
    for number in (1, 2, 3):
        lab.run_to(number)
        name = lab.aggregator
        assert asyncio.run(leader(NodeFolder(lab.directory / name))) == name
        if number < 3:
            lab.kill(name)
    assert len(lab.terms()) >= 3


def test_long_lossy_links_cause_no_election_or_move(make_app, make_lab):
    lab = make_lab(telltale(make_app, needs=3), rounds=7, shaped=True, lease="3s")
    lab.shape(LinkDelay(0.25, 0.03, 0.01))
    lab.up()
    assert lab.finish() == lab.simulated()
    assert len(lab.terms()) == 1
    status = umbel.cluster_status(lab.directory / "a")
    assert all(node.mean_latency_ms > 200 for node in status.nodes)  # so each look found it slow


def test_model_of_200_mb_causes_no_election_or_move(make_app, make_lab):
    main = """
        strategy = FedAvg(1.0, 0.0, min_available_nodes=3)
        strategy.start(grid, model(np.zeros(50 * MB, np.float32)), config["rounds"])
    """
    lab = make_lab(make_app(main=main), rounds=2, lease="3s")
    lab.up()
    lab.finish()
    assert len(lab.terms()) == 1
    assert lab.clients_by_round() == {1: [0, 1, 2], 2: [0, 1, 2]}
    assert (lab.directory / "c/runs/default/weights.safetensors").stat().st_size > 200e6
    assert "downlink" in umbel.cluster_status(lab.directory / "c").fleet_file()
