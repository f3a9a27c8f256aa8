import pytest

from umbel.splitting.runtime.api import split_demo


def test_the_fire_alarm_sounds_for_a_fire_alone_and_costs_more_with_two_brains():
    one, two = split_demo(radio="memory", loss=0.05)
    assert [scene for scene, sounds in one.alarms if sounds] == ["a fire"]
    assert two.alarms == one.alarms
    assert two.losses == pytest.approx(one.losses, rel=1e-3)
    assert list(two.packets) == ["discover", "gather", "train", "operate"]
    assert two.packets["train"] > 1.3 * one.packets["train"]
