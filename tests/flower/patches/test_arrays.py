"""The fast conversions against Flower's own."""

import numpy as np
import pytest
from flwr.app import Array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from umbel.flower.patches.arrays import from_numpy, to_numpy

arrays = npst.arrays(
    npst.scalar_dtypes() | npst.byte_string_dtypes(),
    npst.array_shapes(min_dims=0, min_side=0, max_side=4),
)
views = st.sampled_from([lambda a: a, lambda a: a.T, lambda a: a[::2] if a.ndim else a])


@given(arrays, views)
def test_conversions_give_what_flowers_give(array, view):
    array = view(array)
    ours, flowers = from_numpy(array), Array.from_numpy_ndarray(array)
    assert vars(ours) == vars(flowers)
    assert ours.object_id == flowers.object_id
    ours, flowers = to_numpy(flowers), flowers.numpy()
    assert (ours.dtype, ours.shape) == (flowers.dtype, flowers.shape)
    assert ours.tobytes() == flowers.tobytes()


def test_result_is_the_callers_to_change():
    array = from_numpy(np.zeros(3))
    to_numpy(array)[:] = 1
    assert to_numpy(array).tolist() == [0, 0, 0]


def test_damaged_or_foreign_bytes_raise_as_in_flower():
    data = from_numpy(np.zeros(3)).data
    with pytest.raises(ValueError, match="EOF"):
        to_numpy(Array("float64", (3,), "numpy.ndarray", data[:-1]))
    with pytest.raises(TypeError, match="Unsupported serialization type"):
        to_numpy(Array("float64", (3,), "other", data))
