"""Finds and copies a run's weights, and writes them as safetensors."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, Context, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.arrays import values_of
from umbel.flower.codec.packing import pack, unpack
from umbel.flower.patches.internals import MAIN_PARAMS_RECORD


def snapshot(arrays: ArrayRecord) -> ArrayRecord:
    """Return a new record that shares the arrays' bytes, and is safe from changes to the old."""
    return unpack(pack(RecordDict({"arrays": arrays}))).array_records["arrays"]


def weights_in_state(context: Context) -> ArrayRecord | None:
    """Return the weights that a workflow or an app's own loop has left in the server's state."""
    records = context.state.array_records
    names = (MAIN_PARAMS_RECORD, "arrays", "weights", "model")
    return next((records[name] for name in names if name in records), None)


def to_safetensors(arrays: ArrayRecord) -> bytes:
    """Serialize the weights. Equal weights always give the same bytes."""
    tensors = {name: _tensor(array) for name, array in arrays.items()}
    # The file sorts its tensors, but a legacy app knows them by their position alone.
    return safetensors.numpy.save(tensors, {"order": json.dumps(list(tensors))})


def _tensor(array: Array) -> NDArray[Any]:
    values = values_of(array.data)
    if values is not None and values.dtype.kind in "biuf" and values.dtype.itemsize <= 8:
        return np.asarray(values, order="C")  # safetensors ignores strides
    return np.frombuffer(array.data, np.uint8)  # strings, or a model in a format of its own
