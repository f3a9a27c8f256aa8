import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord

from umbel.flower.codec.weights import to_safetensors


def stored(array):
    return safetensors.numpy.load(to_safetensors(ArrayRecord({"w": array})))["w"]


def test_transposed_and_scalar_arrays_keep_their_values():
    transposed = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert stored(Array(transposed)).tolist() == transposed.tolist()
    assert stored(Array(np.array(5))).tolist() == 5


def test_model_in_a_format_of_its_own_is_kept_as_bytes():
    assert stored(Array("", (), "xgboost", b'{"trees": []}')).tobytes() == b'{"trees": []}'
