"""What the aggregator measures for a fleet, from times that can be worked out by hand."""

import pytest

from umbel.cluster.app import stopwatch
from umbel.cluster.app.ipc import RoundTiming, TimedCall
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, NodeProfile, TelemetryTable
from umbel.cluster.telemetry import profiles
from umbel.cluster.telemetry.overheads import OverheadEstimator
from umbel.profiling.profile import Profile as Call


def test_lap_is_split_into_the_servers_time_and_the_commit(monkeypatch):
    watch, call = stopwatch.Stopwatch(), TimedCall(0, 1, 0, 0, 1)

    def at(moment):
        monkeypatch.setattr(stopwatch, "monotonic", lambda: moment)
        return watch

    assert at(100).lap(50) is None
    for moment, is_waiting in ((101, True), (103, True), (105, False), (107, True), (108, False)):
        at(moment).set_waiting(is_waiting)
    watch.add(call)
    assert at(120).lap(12) == RoundTiming(server_seconds=7, commit_seconds=8, calls=[call])
    at(121).add_commit(3)
    assert at(130).lap(9) == RoundTiming(server_seconds=6, commit_seconds=4, calls=[])
    watch.discard_lap()
    assert at(500).lap(370) is None
    assert at(503).lap(2) == RoundTiming(2, 1, [])


def test_overhead_leaves_out_what_a_simulation_charges_for_the_link():
    names = ["hub", "timed", "untimed", "cut", "overrated"]
    table = TelemetryTable(
        links={
            name: {"hub": LINK_DOWN if name == "cut" else MeasuredLink(rtt_seconds=1)}
            for name in names[1:]
        },
        profiles={"timed": NodeProfile(downlink_bps=800, uplink_bps=400)},
    )
    calls = [TimedCall(n, 0.5 if n == 4 else 10, 100, 200, 5) for n in range(5)]
    (gauge := OverheadEstimator("hub")).add(RoundTiming(0, 0, calls), names, table)
    assert gauge.figures.call_seconds == {"hub": 10, "timed": 4, "untimed": 9, "overrated": 0}


def test_one_stall_does_not_move_the_figures():
    gauge = OverheadEstimator("hub")
    for commit_seconds in [2] * 5 + [600] + [2] * 5:
        gauge.add(RoundTiming(1, commit_seconds, []), ["hub"], TelemetryTable())
    assert (gauge.figures.server_seconds, gauge.figures.commit_seconds) == (1, 2)


def test_first_call_is_a_warm_up_once_there_is_a_second():
    own = profiles.OwnProfile(NodeProfile())
    own.record_training(Call(7, 7, 1, 0, 0), 100)
    assert profiles.warmup_seconds(own.current) is None
    own.record_training(Call(2, 2, 1, 0, 0), 100)
    assert profiles.warmup_seconds(own.current) == 5
    own.record_evaluation(Call(1, 1, 1, 0, 0), 1000)
    evaluated = own.current
    assert (evaluated.example_seconds, evaluated.evaluation_seconds) == pytest.approx((0.02, 0.001))
