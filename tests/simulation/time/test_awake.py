"""Runs on devices that follow a daily cycle or a trace."""

from pathlib import Path

import numpy as np
import pytest

import umbel
from tests.apps import fleet_file
from umbel.fleet.file import read_fleet
from umbel.simulation.time.awake import AwakeNodes

# A call takes 100 s. Node 0 is away from 150 s to 160 s, and node 1 from 350 s to 1,000 s.
TRACE = "device,start,end\na,0,150\na,160,1200\nb,0,350\nb,1000,1200\n"
FLEET = 'device = [{name = "d", count = 2, compute = 100, availability = {trace = "online.csv"}}]'
COUNTING = """
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    metrics["calls"] = calls["count"]
    weights = weights + calls["count"]
"""


def awake_nodes(text):
    return AwakeNodes(read_fleet(fleet_file(text)), seed=0)


def test_rounds_lose_the_calls_of_devices_that_leave_wait_for_them_and_resume(make_app):
    app = make_app(
        train=COUNTING,
        main="""
        def stop_once(number, arrays):
            if number == 4 and notes("stop") and first_time("stopped"):
                raise ValueError
        FedAvg(1, 0, 2, 0, 2).start(grid, model(), config["rounds"], evaluate_fn=stop_once)
        """,
    )
    Path("online.csv").write_text(TRACE)
    options = {"fleet": fleet_file(FLEET), "run_config": {"rounds": 6}}
    whole = app.simulate(**options)
    assert [r.simulated_seconds for r in whole.rounds] == [100, 100, 100, 100, 700, 100]
    assert app.final_failures() == [(2, 0, "dropout"), (4, 1, "dropout")]
    assert "went offline during the call" in app.observer.failures[0].reason
    assert whole.rounds[-1].metrics["train"]["calls"] == 5  # a lost call leaves no state

    app.note("stop")
    with pytest.raises(umbel.RunError):
        app.simulate(**options, out="run")
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    Path("online.csv").write_text(TRACE.replace("160", "161"))
    with pytest.raises(umbel.InputError, match="the trace of --fleet device d has changed"):
        app.simulate(**options, out="run", resume=True)
    assert before == {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    Path("online.csv").write_text(TRACE.replace(",", ";"), encoding="utf-16")
    resumed = app.simulate(**options, out="run", resume=True)
    assert resumed.weights_sha256 == whole.weights_sha256
    assert resumed.simulated_seconds == whole.simulated_seconds

    with pytest.raises(
        umbel.RunError, match=r"after 20 min 0 s .* never online at once; the trace"
    ):
        app.simulate(fleet="fleet.toml", run_config={"rounds": 7})


def test_apps_own_call_is_lost_ten_seconds_after_its_device_has_left(make_app):
    app = make_app(
        train=COUNTING,
        main="""
        import time
        began = time.monotonic()
        for _ in range(3):
            while len(grid.get_node_ids()) < 2:
                pass
            ids, replies = grid.push_messages(ask(grid)), []
            while len(replies) < 2:
                for reply in describe(grid.pull_messages(ids)):
                    replies.append([round(time.monotonic() - began), reply.get("calls")])
            note("replies", replies)
        """,
    )
    Path("online.csv").write_text("a,0,130\na,9h,10h\nb,0,10h\n")
    app.simulate(fleet=fleet_file(FLEET))
    first, second, third = app.notes("replies")
    assert first == [[100, 1], [100, 1]]
    assert second == [[pytest.approx(140, abs=2), None], [pytest.approx(200, abs=2), 2]]
    assert third == [[pytest.approx(32_500, abs=2), calls] for calls in (2, 3)]


def test_wait_ends_at_the_first_moment_with_enough_of_100_000_nodes():
    awake = awake_nodes(
        'device = [{name = "a", count = 100_000, availability = {daily = "9-12", spread = "1h"}}]'
    )
    everyone = np.ones(100_000, bool)
    moment = awake.time_with(80_000, 0, everyone, None)
    assert 9 * 3600 < moment < 10.5 * 3600
    assert awake.at(moment).sum() >= 80_000 > awake.at(moment - 0.001).sum()
    with pytest.raises(umbel.RunError, match="90,000 nodes, but that many are never online"):
        awake.time_with(90_000, 0, everyone, None)


def test_wait_counts_drawn_nodes_the_aggregator_and_links():
    awake = awake_nodes("""device = [
        {name = "night", count = 2, availability = {daily = "23-24"}},
        {name = "drawn", count = 3, availability = 0.5},
        {name = "hub", availability = {daily = "1-2"}},
    ]""")
    is_reachable = np.ones(6, bool)
    moment = awake.time_with(6, 0, is_reachable, hub=5)
    enough = [t for t in range(0, 86_400, 60) if awake.at(t)[:5].all()]
    assert moment == enough[0] >= 23 * 3600
    is_reachable[0] = False
    with pytest.raises(umbel.RunError, match="never online"):
        awake.time_with(6, 0, is_reachable, hub=5)


def test_wait_is_cut_short_by_a_change_of_a_link():
    awake = awake_nodes("""
        device = [{name = "a"}, {name = "b", availability = {daily = "9-10"}}]
        link = [{from = "a", to = "b", loss = 1}, {at = "3d", from = "a", to = "b", latency = 1}]
    """)
    assert awake.time_with(2, 0, np.array([True, False]), hub=0) == 3 * 86_400


def test_buffered_run_resumes_with_calls_in_flight_that_will_be_lost(make_app):
    app = make_app(
        train=COUNTING,
        main="""
        def stop_once(number, arrays):
            if number == 3 and notes("stop") and first_time("stopped"):
                raise ValueError
        FedAvg(1, 0, 1, 0, 1).start(grid, model(), 8, evaluate_fn=stop_once)
        """,
    )
    Path("online.csv").write_text("start,end\n0,45\n60,1000\n")
    fleet = fleet_file("""device = [
        {name = "leaves", compute = 50, availability = {trace = "online.csv"}},
        {name = "stays", compute = 11}, {name = "slow", compute = 70},
    ]""")
    whole = app.simulate(fleet=fleet, buffer=1)
    assert app.final_failures() == [(5, 0, "dropout")]
    app.note("stop")
    with pytest.raises(umbel.RunError):
        app.simulate(fleet=fleet, buffer=1, out="run")
    resumed = app.simulate(fleet=fleet, buffer=1, out="run", resume=True)
    assert app.final_failures() == [(5, 0, "dropout")]
    assert resumed.weights_sha256 == whole.weights_sha256
    assert resumed.simulated_seconds == whole.simulated_seconds
