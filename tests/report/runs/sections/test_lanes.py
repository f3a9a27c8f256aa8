import pytest

from tests.report.folders import call, write_run
from umbel.report.runs.readers.simulation import read_simulation
from umbel.report.runs.sections.lanes import lay_out_lanes


def lanes_of(calls, events=()):
    return lay_out_lanes(read_simulation(write_run("run", events, calls), "run"))


def test_calls_that_ran_together_count_once():
    together = [call(client, 10, 2, group=3, gpu=0, machine="b") for client in range(3)]
    lanes = lanes_of([*together, call(3, 11, 3, machine="a"), call(4, 13.5, 0.5, machine="b")])
    assert lanes.names == ["a: worker 1", "b: worker 1"]
    assert lanes.busy_shares(4).tolist() == [[0, 1, 1, 1], [1, 1, 0, 0.5]]


def test_resumed_run_goes_on_where_its_clock_had_stopped():
    before = [call(0, 1), call(0, 2, round=2), call(0, 3, round=3)]
    after = [call(0, 1.5, round=4, outcome="raised"), call(1, 2.5, round=4), call(0, 4, round=5)]
    lanes = lanes_of(before + after, [{"event": "notice", "round": 3, "text": "resuming after"}])
    assert lanes.resumptions == [3]
    assert lanes.starts.tolist() == [0, 1, 2, 3, 4, 5.5]


def test_workers_that_replace_others_share_their_lanes():
    lanes = lanes_of([call(0, n // 2, worker=n + 1, outcome="crashed") for n in range(100)])
    assert lanes.names == ["worker 1 and 49 later", "worker 2 and 49 later"]
    assert lanes.busy_shares(1).ravel() == pytest.approx([1, 1])
