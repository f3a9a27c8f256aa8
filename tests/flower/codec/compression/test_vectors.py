import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from umbel import InputError
from umbel.flower.codec.compression import vectors
from umbel.flower.codec.compression.scheme import CompressionScheme

parse = CompressionScheme.parse
FINITE = st.floats(allow_nan=False, allow_infinity=False, width=32)
VECTORS = arrays(np.float32, st.integers(1, 700), elements=FINITE)


def round_trip(name, values, seed=0):
    data = vectors.encode(parse(name), values, np.random.PCG64(seed))
    assert len(data) == vectors.encoded_bytes(parse(name), values.size)
    return vectors.decode(parse(name), data, values.size)


def test_a_scheme_has_one_spelling():
    typed = ["8bit", " 4BIT", "top5%", "Top05.50%", "top0.001%", "top100%"]
    names = ["8bit", "4bit", "top5%", "top5.5%", "top0.001%", "top100%"]
    assert [str(parse(text)) for text in typed] == names == [str(parse(name)) for name in names]
    assert parse("top7%").kept_of(100) == 7  # in floats, 0.07 * 100 is more


@pytest.mark.parametrize("text", ["", "2bit", "top5", "top0%", "top101%", "top-1%", "topnan%", 4])
def test_anything_else_is_refused_with_the_choices(text):
    with pytest.raises(InputError, match=r"--compress is .*give 8bit, 4bit, or .* top5%"):
        parse(text)


@given(VECTORS, st.sampled_from([("8bit", 127), ("4bit", 7)]))
def test_value_stays_within_a_step_and_keeps_its_sign(values, scheme):
    decoded = round_trip(scheme[0], values).astype(float)
    largest = np.repeat(np.maximum.reduceat(np.abs(values), range(0, values.size, 256)), 256)
    step = largest[: values.size].astype(float) / scheme[1]
    assert (np.abs(decoded - values) <= 1.001 * step + 1e-45).all()
    assert (decoded * values >= 0).all()
    assert (decoded[values == 0] == 0).all()


@pytest.mark.parametrize("name", ["8bit", "4bit"])
def test_rounding_is_unbiased_even_far_below_a_step(name):
    block = np.float32([1, 0.001, -0.002, 0.3, *[0] * 252])
    decoded = round_trip(name, np.tile(block, 4000)).reshape(-1, 256)[:, :4]
    error_of_mean = decoded.std(axis=0, dtype=float) / 4000**0.5
    assert (np.abs(decoded.mean(axis=0, dtype=float) - block[:4]) <= 4 * error_of_mean).all()


@given(VECTORS, st.sampled_from(["top0.01%", "top5%", "top60%", "top100%"]))
def test_top_sends_the_largest_values_and_no_others(values, name):
    kept = np.argsort(-np.abs(values), kind="stable")[: parse(name).kept_of(values.size)]
    expected = np.zeros(values.size)
    expected[kept] = values[kept]
    decoded = round_trip(name, values)
    assert (decoded[expected == 0] == 0).all()
    assert np.abs(decoded - expected).max() <= float(np.abs(values).max()) / 126 + 1e-45
