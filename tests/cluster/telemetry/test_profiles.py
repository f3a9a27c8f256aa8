import pytest

from umbel.cluster.state.records import NodeProfile
from umbel.cluster.telemetry import profiles
from umbel.profiling.profile import Profile as Call


def test_first_call_is_a_warm_up_once_there_is_a_second():
    own = profiles.OwnProfile(NodeProfile())
    own.record_training(Call(7, 7, 1, 0, 0), 100)
    assert profiles.warmup_seconds(own.current) is None
    own.record_training(Call(2, 2, 1, 0, 0), 100)
    assert profiles.warmup_seconds(own.current) == 5
    own.record_evaluation(Call(1, 1, 1, 0, 0), 1000)
    evaluated = own.current
    assert (evaluated.example_seconds, evaluated.evaluation_seconds) == pytest.approx((0.02, 0.001))
