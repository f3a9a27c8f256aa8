import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from umbel.flower.patches.records import FAST_METHODS
from umbel.flower.patches.versions import TypedDict


def behaviour():
    content = RecordDict({"metrics": MetricRecord({"b": 1, "a": [2.0]})})
    content.config_records["config"] = ConfigRecord({"name": "x"})
    metrics, errors = content["metrics"], []
    for record, key, value in [(metrics, 1, 1), (metrics, "c", "text"), (content, "c", {})]:
        with pytest.raises(TypeError) as caught:
            record[key] = value
        errors.append(str(caught.value))
    with pytest.raises(KeyError):
        metrics["c"]
    views = [list(view) for view in (metrics, metrics.keys(), metrics.values(), metrics.items())]
    return errors, views, len(content), "a" in metrics, "c" in metrics, repr(content.copy())


def test_fast_methods_behave_as_flowers(monkeypatch):
    stock = behaviour()
    for name, method in FAST_METHODS.items():
        assert vars(TypedDict)[name] is not method
        monkeypatch.setattr(TypedDict, name, method)
    assert behaviour() == stock
