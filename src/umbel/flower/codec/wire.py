"""Messages in the form in which they cross a network: Flower's protobuf, and never pickle.

The arrays' bytes follow the protobuf rather than lie in it. That spares copies of the model, and
protobuf's limit of 2 GB.
"""

import time
from collections.abc import Callable, Sequence

from flwr.app import ArrayRecord, Error, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

from umbel.flower.app.identity import RUN_ID, node_of
from umbel.flower.codec.spill import Extent, array_of
from umbel.flower.patches.arrays import arrays_in, new_array
from umbel.runs.blobs import Document

Place = Callable[[Sequence[bytes]], Sequence[bytes | Extent]]


def encode(body: RecordDict | Error) -> Document:
    """A message's content or its error."""
    if isinstance(body, Error):
        return Document({"error": [body.code, body.reason]})
    outline, blobs = RecordDict(), []
    for name, record in body.items():
        outline[name] = record
        if isinstance(record, ArrayRecord):
            outline[name] = hollow = ArrayRecord()
            for key, array in record.items():
                hollow[key] = new_array(array.dtype, array.shape, array.stype, b"")
                blobs.append(bytes(array.data))
    return Document({}, [recorddict_to_proto(outline).SerializeToString(), *blobs])


def decode(document: Document, place: Place = tuple) -> RecordDict | Error:
    """Undo `encode`. `place` may put the arrays' bytes on disk. Anything else raises."""
    if "error" in document.tree:
        code, reason = document.tree["error"]
        return Error(int(code), None if reason is None else str(reason))
    outline, *blobs = document.parts
    content = recorddict_from_proto(ProtoRecordDict.FromString(outline))
    slots = [(record, key) for record in arrays_in(content).values() for key in record]
    for (record, key), data in zip(slots, place(blobs), strict=True):
        hollow = record[key]
        record[key] = array_of(hollow.dtype, hollow.shape, hollow.stype, data)
    return content


def received_metadata(
    client: int, message_id: str, message_type: str, group_id: str, ttl: float
) -> Metadata:
    """That of a message from the server. It is dated by this machine, whose clock may be off."""
    ids = SUPERLINK_NODE_ID, node_of(client)
    return Metadata(RUN_ID, message_id, *ids, "", group_id, time.time(), ttl, message_type)
