"""The names that Umbel needs from outside Flower's public API, for use by all other packages.

Every worker imports this file, so it names only modules that `import flwr` has loaded anyway. A
private name that only one patch needs is imported by that patch.
"""

from pathlib import Path

import flwr
from flwr.app import Array, Error, Message, Metadata, RecordDict
from flwr.common import Code, log
from flwr.common.constant import (
    NUM_PARTITIONS_KEY,
    PARTITION_ID_KEY,
    SUPERLINK_NODE_ID,
    ErrorCode,
    SType,
)
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD

from umbel.flower.patches.versions import (
    SYSTEM_MESSAGE_TYPE,
    NodeInfo,
    NodeStatus,
    Run,
    TaskIdentity,
    load_app,
)

__all__ = [
    "CLIPPING_KEYS",
    "FLOWER_DIRECTORY",
    "MAIN_PARAMS_RECORD",
    "NUM_PARTITIONS_KEY",
    "PARTITION_ID_KEY",
    "RECORD_KEY_CONFIGS",
    "SUPERLINK_NODE_ID",
    "SYSTEM_MESSAGE_TYPE",
    "Code",
    "ErrorCode",
    "NodeInfo",
    "NodeStatus",
    "Run",
    "SType",
    "copy_metadata",
    "load_app",
    "log",
    "new_array",
    "new_message",
    "records_from_protobuf",
    "records_to_protobuf",
    "set_message_id",
    "set_task_identity",
    "task_node_id",
]

FLOWER_DIRECTORY = Path(flwr.__file__).parent

CLIPPING_KEYS = frozenset({"clipping_norm", "dpfedavg_clip_norm"})
"""The keys of a config with which Flower's wrappers for privacy have a client clip its update."""


def set_task_identity(run_id: int, node_id: int) -> None:
    """Tell Flower which run and node this process is. Without that, it can create no message."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, node_id


def task_node_id() -> int:
    """Return the node id that `set_task_identity` was last given."""
    return int(TaskIdentity.node_id or 0)


def new_message(metadata: Metadata, body: RecordDict | Error) -> Message:
    """Build a message with exactly this metadata, which the public constructor does not allow."""
    content, error = (None, body) if isinstance(body, Error) else (body, None)
    metadata.delivered_at = ""  # as the constructor does
    message = Message.__new__(Message)
    vars(message).update(_metadata=metadata, _content=content, _error=error)
    return message


def copy_metadata(metadata: Metadata) -> Metadata:
    """Copy a message's metadata, without the slow way through `__reduce_ex__` of `copy.copy`."""
    copy = Metadata.__new__(Metadata)
    vars(copy).update(vars(metadata))
    return copy


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, for which Flower has no setter."""
    vars(message.metadata)["_message_id"] = message_id


def new_array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    """Build an `Array` without its constructor, which is slow at telling its overloads apart."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data, _is_dirty=True)
    return array


def records_to_protobuf(records: RecordDict) -> bytes:
    """Serialize records as Flower does for its own network protocol."""
    data: bytes = recorddict_to_proto(records).SerializeToString()
    return data


def records_from_protobuf(data: bytes) -> RecordDict:
    """Parse the bytes that `records_to_protobuf` wrote."""
    return recorddict_from_proto(ProtoRecordDict.FromString(data))
