import gc
import pickle
import weakref

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from umbel.flower.patches.records import FAST_ATTRIBUTES, new_record


def patch(monkeypatch):
    for owner, attributes in FAST_ATTRIBUTES.items():
        for name, attribute in attributes.items():
            assert getattr(owner, name) is not attribute
            monkeypatch.setattr(owner, name, attribute)


def behaviour(make):
    metrics, arrays = make(MetricRecord, {"b": 1, "a": [2.0]}), {"w": Array(np.ones(2))}
    content = make(RecordDict, {"metrics": metrics, "arrays": make(ArrayRecord, arrays)})
    content.config_records["config"] = make(ConfigRecord, {"name": "x"})
    content.metric_records["gone"] = MetricRecord()
    del content.metric_records["gone"]
    errors = []
    for record, key, value in [
        (metrics, 1, 1),
        (metrics, "c", "text"),
        (content, "c", {}),
        (content.array_records, "c", metrics),
        (content["arrays"], "c", 1),
    ]:
        with pytest.raises(TypeError) as caught:
            record[key] = value
        errors.append(str(caught.value))
    with pytest.raises(KeyError):
        metrics["c"]
    return (
        errors,
        [list(view) for view in (metrics, metrics.keys(), metrics.values(), metrics.items())],
        [len(content), "a" in metrics, "c" in metrics, metrics.get("b"), metrics.get("c", 3)],
        [repr(content.copy()), repr(pickle.loads(pickle.dumps(content.metric_records)))],
        content.object_id,
    )


def test_fast_records_behave_as_flowers(monkeypatch):
    stock = behaviour(lambda kind, items: kind(items))
    patch(monkeypatch)
    assert behaviour(new_record) == stock


def test_view_does_not_keep_its_records_alive(monkeypatch):
    patch(monkeypatch)
    content = RecordDict({"arrays": ArrayRecord()})
    gc.disable()
    try:
        arrays = weakref.ref(content.array_records["arrays"])
        del content
        assert arrays() is None
    finally:
        gc.enable()
