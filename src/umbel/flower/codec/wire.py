"""Encodes messages for the network, with Flower's protobuf and never with pickle.

The arrays' bytes follow the protobuf instead of being inside it. That saves copies of the model,
and avoids protobuf's limit of 2 GB.
"""

import time
from collections.abc import Callable, Sequence

from flwr.app import ArrayRecord, Error, Metadata, RecordDict

from umbel.flower.app.identity import RUN_ID, node_of
from umbel.flower.codec.content import arrays_in
from umbel.flower.codec.spill import Extent, array_of
from umbel.flower.patches.internals import (
    SUPERLINK_NODE_ID,
    new_array,
    records_from_protobuf,
    records_to_protobuf,
)
from umbel.runs.blobs import Document

StoreBlobs = Callable[[Sequence[bytes]], Sequence[bytes | Extent]]
"""Takes the bytes of a message's arrays, and returns them, or where it has put them on disk."""


def encode(body: RecordDict | Error) -> Document:
    """Encode a message's content or its error."""
    if isinstance(body, Error):
        return Document({"error": [body.code, body.reason]})
    outline, blobs = RecordDict(), []
    for name, record in body.items():
        outline[name] = record
        if isinstance(record, ArrayRecord):
            outline[name] = empty = ArrayRecord()
            for key, array in record.items():
                empty[key] = new_array(array.dtype, array.shape, array.stype, b"")
                blobs.append(bytes(array.data))
    return Document({}, [records_to_protobuf(outline), *blobs])


def decode(document: Document, place: StoreBlobs = tuple) -> RecordDict | Error:
    """Undo `encode`, and raise for a malformed document. `place` may spill the arrays to disk."""
    if "error" in document.tree:
        code, reason = document.tree["error"]
        return Error(int(code), None if reason is None else str(reason))
    outline, *blobs = document.parts
    content = records_from_protobuf(outline)
    slots = [(record, key) for record in arrays_in(content).values() for key in record]
    for (record, key), data in zip(slots, place(blobs), strict=True):
        empty = record[key]
        record[key] = array_of(empty.dtype, empty.shape, empty.stype, data)
    return content


def received_metadata(
    client: int, message_id: str, message_type: str, group_id: str, ttl: float
) -> Metadata:
    """Build the metadata for a message that a client has received from the server.

    The message is dated by this machine's clock, since that may differ from the server's.
    """
    ids = SUPERLINK_NODE_ID, node_of(client)
    return Metadata(RUN_ID, message_id, *ids, "", group_id, time.time(), ttl, message_type)
