"""Final weights as safetensors."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.packing import pack, unpack
from umbel.flower.patches.arrays import values_of


def snapshot(arrays: ArrayRecord) -> ArrayRecord:
    """A record of its own around the same bytes."""
    return unpack(pack(RecordDict({"arrays": arrays}))).array_records["arrays"]


def to_safetensors(arrays: ArrayRecord) -> bytes:
    """Serialise the weights, to the same bytes whenever they are the same."""
    tensors = {name: _tensor(array) for name, array in arrays.items()}
    # The file sorts its tensors, but a legacy app knows them by their position alone.
    return safetensors.numpy.save(tensors, {"order": json.dumps(list(tensors))})


def _tensor(array: Array) -> NDArray[Any]:
    values = values_of(array.data)
    if values is not None and values.dtype.kind in "biuf" and values.dtype.itemsize <= 8:
        return np.asarray(values, order="C")  # safetensors ignores strides
    return np.frombuffer(array.data, np.uint8)  # strings, or a model in a format of its own
