import pickle

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from umbel.flower.codec.packing import pack, unpack


def records():
    return RecordDict(
        {
            "weights": ArrayRecord([np.ones((2, 3), np.float16), np.array(7)]),
            "none": ArrayRecord(),
            "config": ConfigRecord({"text": "é", "raw": b"\0", "flags": [True], "empty": []}),
            "metrics": MetricRecord({"count": 2**63, "losses": [0.5]}),
        }
    )


def test_records_cross_whole_even_after_their_id_was_read():
    original = records()
    object_id = original.object_id
    copy = unpack(pickle.loads(pickle.dumps(pack(original))))
    assert copy.object_id == object_id
    assert [(k, type(v)) for k, v in copy.items()] == [(k, type(v)) for k, v in original.items()]


def test_receivers_share_the_bytes_and_nothing_else():
    packed = pack(records())
    first, second = unpack(packed), unpack(packed)
    assert first["weights"]["0"].data is second["weights"]["0"].data
    first["metrics"]["losses"].append(9.0)
    first["weights"].clear()
    assert second.object_id == records().object_id
