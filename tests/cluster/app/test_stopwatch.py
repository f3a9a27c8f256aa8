from umbel.cluster.app import stopwatch
from umbel.cluster.app.ipc import RoundTiming, TimedCall


def test_lap_is_split_into_the_servers_time_and_the_commit(monkeypatch):
    watch, call = stopwatch.Stopwatch(), TimedCall(0, 1, 0, 0)

    def at(moment):
        monkeypatch.setattr(stopwatch, "monotonic", lambda: moment)
        return watch

    watch.add_commit(5)
    watch.add_commit(2, ends_round=True)
    assert at(100).lap(50) == RoundTiming(45, 7, [], is_first=True)
    for moment, is_waiting in ((101, True), (103, True), (105, False), (107, True), (108, False)):
        at(moment).set_waiting(is_waiting)
    watch.add(call)
    assert at(120).lap(12) == RoundTiming(server_seconds=7, commit_seconds=8, calls=[call])
    at(121).add_commit(3)
    assert at(130).lap(9) == RoundTiming(server_seconds=6, commit_seconds=4, calls=[])
    watch.discard_lap()
    assert at(500).lap(370) is None
    assert at(503).lap(2) == RoundTiming(2, 1, [])
