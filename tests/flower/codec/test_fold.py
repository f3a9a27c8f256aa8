"""The mean of a fold is accurate, and does not depend on who has added up which replies."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from flwr.app import Array
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.flower.codec.fold import Fold
from umbel.flower.codec.partial_sum import PartialSum, WeightedReply

SIZE = 600


def term(weight, values):
    return WeightedReply(weight, {"w": Array(np.asarray(values)).data})


def mean_of(accepted, workers=(), max_bytes=10**9, count=12):
    """`workers` has, for each worker, the terms that it has added up."""
    fold, whole = Fold("n", count), PartialSum()
    for terms in workers:
        partial = PartialSum()
        for added in terms:
            partial.add(str(id(added)), added, fold.request.bits, max_bytes)
            fold.terms[str(id(added))] = added
        assert partial.size_bytes <= max_bytes
        whole.merge(pickle.loads(pickle.dumps(partial)))
    fold.take_sum = lambda: whole
    return fold.means(accepted).get("w")


def random_values(rng, dtype):
    """Mostly of one size, with zeros, and with none, a few or many that are far smaller."""
    decades = 2 if dtype == "f2" else 12
    values = rng.standard_normal(SIZE) * 10.0 ** rng.integers(-decades, decades)
    values[rng.integers(SIZE, size=rng.choice([0, 5, 300]))] *= 1e-20
    values[rng.integers(SIZE, size=rng.choice([0, 50, 20 * SIZE]))] = 0
    return values.astype(dtype)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(["f2", "f4", "f8"]), st.sampled_from([6000, 10**9]))
def test_mean_has_the_same_bits_however_the_replies_were_added_up(seed, dtype, max_bytes):
    rng = np.random.default_rng(seed)
    terms = [term(rng.choice([0, 1e-7, 3, 5000]), random_values(rng, dtype)) for _ in range(11)]
    terms.append(term(1, random_values(rng, dtype)))
    accepted = terms[3:]
    shuffled = [terms[index] for index in rng.permutation(12)]
    workers = [shuffled[:4], shuffled[4:9]]  # the sum of the other three is lost
    assert mean_of(accepted, workers, max_bytes).tobytes() == mean_of(accepted).tobytes()


@pytest.mark.parametrize("count", [12, 1_000_000])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("tiny", [0, 10, 400])
def test_each_value_keeps_its_precision_beside_far_larger_ones(dtype, tiny, count):
    rng = np.random.default_rng(0)
    scales = np.where(np.arange(SIZE) < tiny, 10.0 ** rng.uniform(-25, 8, SIZE), 1e8)
    arrays = [((1 + rng.random(SIZE)) * scales).astype(dtype) for _ in range(3)]
    weights = [20, 7, 1500]
    exact = [
        float(sum(Fraction(float(x)) * w for x, w in zip(column, weights, strict=True)) / 1527)
        for column in zip(*arrays, strict=True)
    ]
    mean = mean_of([*map(term, weights, arrays)], count=count)
    assert mean.dtype == dtype
    np.testing.assert_allclose(mean, exact, rtol=2 * np.finfo(dtype).eps)


def test_layer_that_no_client_has_changed_keeps_its_bits():
    frozen = np.random.default_rng(0).standard_normal((300, 500)).astype("f4")
    assert (mean_of([term(weight, frozen) for weight in (3, 7, 11)]) == frozen).all()


def test_sum_of_as_many_of_the_largest_terms_as_were_asked_for_does_not_overflow():
    largest = term(1, np.full(SIZE, np.nextafter(np.float32(256), 0)))
    assert (mean_of([largest] * 1023, count=1023) == np.nextafter(np.float32(256), 0)).all()


def test_values_that_fixed_point_cannot_hold_are_averaged_as_floats():
    mask, huge = np.ones(SIZE), np.full(SIZE, 1e308)
    mask[:2] = -np.inf, np.nan
    np.testing.assert_array_equal(mean_of([term(1, mask), term(3, np.ones(SIZE))]), mask)
    np.testing.assert_array_equal(mean_of([term(500, huge), term(500, huge)]), huge)


@pytest.mark.parametrize(
    "terms",
    [
        [term(1, np.arange(SIZE))],
        [term(1, np.ones(3))],
        [term(1, np.ones(SIZE, complex))],
        [term(1, np.ones(SIZE)), term(1, np.ones(SIZE, "f4"))],
        [term(1, np.ones(SIZE)), WeightedReply(1, {})],
        [term(1, np.ones(SIZE)), term(-2, np.ones(SIZE))],
        [term(0, np.ones(SIZE))],
        [WeightedReply(1, {"w": b"a tree" * SIZE})],
    ],
)
def test_what_is_no_plain_mean_of_large_float_arrays_is_left_to_flower(terms):
    assert mean_of(terms, [terms[:1]]) is None
