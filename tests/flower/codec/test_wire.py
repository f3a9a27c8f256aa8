import io
import math

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict

from umbel.flower.codec import wire
from umbel.flower.codec.packing import pack
from umbel.runs.blobs import Document


def over_the_wire(body):
    return wire.decode(Document.read(io.BytesIO(b"".join(wire.encode(body).serialise()))))


def test_content_arrives_whole_and_in_its_order():
    content = RecordDict(
        {
            "z": ArrayRecord({"b": Array(np.arange(3)), "a": Array(np.ones((2, 0)))}),
            "metrics": MetricRecord({"z": math.inf, "n": 2**63, "list": [0.5, 1.0]}),
            "config": ConfigRecord({"raw": b"\0", "é": True, "none": []}),
            "a": ArrayRecord({"w": Array(np.float16([1]))}),
        }
    )
    before = pack(content)
    assert pack(over_the_wire(content)).blobs == before.blobs
    assert repr(over_the_wire(content)) == repr(content)
    assert pack(content) == before


def test_error_arrives():
    assert over_the_wire(Error(7, "why")) == Error(7, "why")


def test_arrays_that_do_not_match_their_outline_are_refused():
    document = wire.encode(RecordDict({"a": ArrayRecord([np.ones(1)])}))
    with pytest.raises(ValueError, match="shorter"):
        wire.decode(document._replace(parts=document.parts[:1]))
