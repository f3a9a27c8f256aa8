import tomllib

import umbel
from tests.cluster.lab import stateful_app

# The client is tested at the first commit, and the rates are only what that test has measured.
PATCH = """
    from umbel.cluster.calls import speed_test
    from umbel.cluster.telemetry import rates
    speed_test._SHARE_OF_TERM, speed_test._PAUSE_SECONDS = 1e6, 0
    speed_test._MAX_SECONDS, speed_test._MAX_BYTES = 200, 50_000
    speed_test._SECONDS_EACH_WAY, speed_test._MAX_SECONDS_AT_ONCE = 50, 200
    rates.LinkRates.in_doubt = lambda self: ["b"]
    rates.RateEstimator.figures = lambda self: (dict(self._tested_bps), None)
"""


def test_speed_test_between_calls_is_exported_and_leaves_the_training_alone(make_app, make_pair):
    lab = make_pair(stateful_app(make_app, needs=2), patch=PATCH)
    lab.start_nodes()
    assert lab.finish() == lab.simulated()
    fleet = tomllib.loads(umbel.cluster_status(lab.directory / "a").fleet_file())
    assert {"uplink", "downlink"} <= fleet["device"][1].keys()
    assert "uplink" not in fleet["device"][0]
