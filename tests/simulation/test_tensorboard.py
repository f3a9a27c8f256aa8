"""`--tensorboard`. The events are read back with TensorBoard's protocol buffers."""

import math
import struct
from collections import defaultdict
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import umbel
from tests.apps import fleet_file
from tests.simulation.resumes import crash

MAIN = """
    %s

    def evaluate(round, arrays):
        round == 3 and crash_once("crash")
        values = {"level": level(round), "odd": [1, 2], "nan": float("nan")}
        return MetricRecord(values) if round else None

    FedAvg(1, 0).start(grid, model(), config["rounds"], evaluate_fn=evaluate)
"""
PLAIN = MAIN % "level = float"
FLEET = 'device = [{name = "pi", count = 2, compute = "1.5s"}]'


def scalars():
    """Each tag's steps and values. A record has 12 bytes before its event, and 4 after it."""
    found = defaultdict(list)
    for path in Path("run/tensorboard").iterdir():
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return found


def test_metrics_are_there_as_each_round_ends(make_app):
    class Reader(umbel.Observer):
        def round_ended(self, finished):
            seen.append(scalars()["server/level"])

    seen = []
    umbel.simulate(make_app(main=PLAIN).path, 2, out="run", tensorboard=True, observer=Reader())
    assert seen == [[(1, 1)], [(1, 1), (2, 2)]]
    assert set(scalars()) == {"server/level", "server/nan", "train/client", "run/moved_bytes"}
    assert all(math.isnan(value) for _, value in scalars()["server/nan"])


@pytest.mark.parametrize(
    "level", ["level = float", "it = iter(range(9)); level = lambda _: next(it)"]
)
def test_each_round_is_there_once_after_a_resume_by_round_and_by_time(make_app, level):
    app = make_app(main=MAIN % level)  # with the iterator, the run is computed again
    options = {"fleet": fleet_file(FLEET), "run_config": "rounds=4", "tensorboard": True}
    crash(app, 2, **options)
    assert scalars()["server/level"] == [(1, 1), (2, 2)]
    app.simulate(2, out="run", resume=True, **options)
    assert scalars()["server/level"] == [(n, n) for n in (1, 2, 3, 4)]
    assert scalars()["by simulated ms/server/level"] == [(1500 * n, n) for n in (1, 2, 3, 4)]
    assert scalars()["run/simulated_seconds"][-1] == (4, 6)


def test_finished_run_can_be_given_its_events_afterwards(make_app):
    app = make_app(main=PLAIN)
    app.simulate(2, out="run")
    app.simulate(2, out="run", resume=True, tensorboard=True)
    assert scalars()["server/level"] == [(1, 1), (2, 2)]
