"""What the aggregator measures for a fleet, from times that can be worked out by hand."""

from umbel.cluster.app.ipc import RoundTiming, TimedCall
from umbel.cluster.state.records import LINK_DOWN, MeasuredLink, Overheads, TelemetryTable
from umbel.cluster.telemetry.overheads import OverheadEstimator


def test_overhead_leaves_out_what_a_simulation_charges_for_the_link():
    names = ["hub", "timed", "untimed", "cut", "overrated"]
    table = TelemetryTable(
        links={
            name: {"hub": LINK_DOWN if name == "cut" else MeasuredLink(rtt_seconds=1)}
            for name in names[1:]
        },
    )
    calls = [TimedCall(n, 0.5 if n == 4 else 10, 2, 3) for n in range(5)]
    gauge = OverheadEstimator("hub")
    gauge.figures = Overheads(downlink_bps={"timed": 800}, uplink_bps={"timed": 400})
    gauge.add(RoundTiming(0, 0, calls), names, table)
    assert gauge.figures.call_seconds == {"hub": 10, "timed": 4, "untimed": 9, "overrated": 0}


def test_one_stall_does_not_move_the_figures():
    gauge = OverheadEstimator("hub")
    gauge.add(RoundTiming(4, 6, [], is_first=True), ["hub"], TelemetryTable())
    for commit_seconds in [2] * 5 + [600] + [2] * 5:
        gauge.add(RoundTiming(1, commit_seconds, []), ["hub"], TelemetryTable())
    assert (gauge.figures.server_seconds, gauge.figures.commit_seconds) == (1, 2)
    assert gauge.figures.server_warmup_seconds == 7
