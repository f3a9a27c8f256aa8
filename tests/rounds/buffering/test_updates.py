import numpy as np
import pytest
from flwr.app import Array, MetricRecord, RecordDict

from tests.rounds.bench import record
from umbel.rounds.buffering.updates import rebased


def moved(trained, then, now, key="w"):
    """With a staleness of 3, the discount is a half."""
    then, now, trained = (record({key: values}) for values in (then, now, trained))
    reply = rebased(RecordDict({"out": trained}), RecordDict({"in": then}), then, now, 3)
    return reply["out"][key].numpy()


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64, np.complex64])
def test_update_is_discounted_and_keeps_its_type(kind):
    values = moved(*np.array([[3, -2], [1, 2], [10, 10]], kind))
    assert (values.tolist(), values.dtype) == ([11, 8], kind)


def test_integers_stay_integers_within_their_range():
    counter = moved(np.array([14]), np.array([10]), np.array([30.4]))  # a mean has made it a float
    assert (counter.tolist(), counter.dtype) == ([32], np.int64)
    assert moved(*np.array([[0, 255], [200, 0], [50, 200]], np.uint8)).tolist() == [0, 255]
    assert moved(*np.array([[True, False]] * 3)).tolist() == [True, False]


@pytest.mark.parametrize("key", ["bn.running_var", "7"])
def test_variance_does_not_turn_negative_whether_or_not_it_has_a_name(key):
    assert moved([0.1, 1.0], [1.0, 1.0], [0.2, 1.0], key) == pytest.approx([0.15, 1])
    assert moved([0.1, -1.0], [1.0, -1.0], [0.2, -1.0]) == pytest.approx([-0.25, -1])


def test_mask_keeps_its_infinities():
    assert moved([-np.inf, 3], [-np.inf, 1], [-np.inf, 5]).tolist() == [-np.inf, 6]


def test_all_but_the_model_is_left_alone_and_the_reply_is_not_changed():
    then, now = record({"w": [0.0], "b": [0.0]}), record({"w": [10.0], "b": [10.0]})
    controls, metrics = record({"w": [5.0], "b": [5.0]}), MetricRecord({"num-examples": 3})
    trained = record({"w": [2.0], "b": [1.0, 1.0], "extra": [7.0]})
    trained["text"] = Array("str", (1,), "raw", b"note")
    sent = RecordDict({"controls": record({"w": [4.0], "b": [4.0]}), "model": then})
    reply = RecordDict({"controls": controls, "model": trained, "metrics": metrics})
    result = rebased(reply, sent, then, now, 3)
    assert (result["controls"], result["metrics"]) == (controls, metrics)
    assert (result["model"]["w"].numpy(), trained["w"].numpy()) == (11, 2)
    assert all(result["model"][key].data == trained[key].data for key in ("b", "extra", "text"))
