"""The client's end of a compressed call, with its error feedback.

Under `top`, a client adds what it has not sent of one update to its next (Stich et al., "Sparsified
SGD with Memory", 2018). That residual is stored as records of the client's `Context.state`, and so
is saved and restored with it. The records are taken out while the ClientApp runs.
"""

import hashlib
import json
import secrets

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from umbel.flower.calls import Call
from umbel.flower.codec.compression import payloads
from umbel.flower.codec.compression.update import Residuals, compress_update
from umbel.flower.patches.internals import SType, new_array

_RECORD_PREFIX = "umbel.residual:"


def take_residuals(state: RecordDict) -> dict[str, ArrayRecord]:
    """Remove the residuals' records from a client's state, and return them."""
    names = [name for name in state if name.startswith(_RECORD_PREFIX)]
    return {name: r for name in names if isinstance(r := state.pop(name), ArrayRecord)}


def compress_reply(
    reply: RecordDict,
    received: RecordDict,
    call: Call,
    records: dict[str, ArrayRecord],
) -> tuple[RecordDict, dict[str, ArrayRecord]]:
    """Return the reply as it travels, and what becomes of the `records` from `take_residuals`.

    The rounding is seeded from the call, or by the system if that has no seed. It draws nothing
    from the app's random sources.
    """
    compression, message_type, seed_key = call.compression, call.message_type, call.seed_key
    assert compression
    prefix = f"{_RECORD_PREFIX}{compression.generation}:"
    records = {name: record for name, record in records.items() if name.startswith(prefix)}
    owed = _residuals_in(records.get(prefix + message_type, ArrayRecord()))
    key = repr(("rounding", *seed_key)).encode() if seed_key else secrets.token_bytes()
    random = np.random.PCG64(int.from_bytes(hashlib.blake2b(key, digest_size=16).digest()))
    compressed, kept = compress_update(reply, received, compression.scheme, owed, random)
    return compressed, records | ({prefix + message_type: _record_of(kept)} if kept else {})


def _residuals_in(record: ArrayRecord) -> Residuals:
    found = ((json.loads(key), payloads.floats_of(array)) for key, array in record.items())
    return {(name, key): values for (name, key), values in found if values is not None}


def _record_of(residuals: Residuals) -> ArrayRecord:
    record = ArrayRecord()
    for place, values in residuals.items():
        data = payloads.npy_bytes(values, values.dtype)
        record[json.dumps(place)] = new_array("float32", values.shape, SType.NUMPY, data)
    return record
