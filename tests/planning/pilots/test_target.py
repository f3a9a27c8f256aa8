import pytest

from umbel.planning.pilots.target import read_target


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("accuracy>=0.9", "accuracy >= 0.9"),
        (" eval acc = 85% ", "eval acc >= 0.85"),
        ("train.loss=1e-2", "train loss <= 0.01"),
        ("server:f1<0.5", "server f1 <= 0.5"),
    ],
)
def test_target_is_read(text, expected):
    assert str(read_target(text)) == expected
