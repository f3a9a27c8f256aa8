"""A message and its reply, through both ends of the codec."""

import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.flower.codec.compression import payloads
from umbel.flower.codec.compression.model import ModelCodec
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.compression.update import MAX_USES, compress_update, decompress_update
from umbel.flower.codec.compression.vectors import PayloadError
from umbel.flower.codec.content import size_of

SCHEMES = ["8bit", "4bit", "top5%"]
parse = CompressionScheme.parse


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def content(record="arrays", **arrays):
    return RecordDict({record: ArrayRecord({key: Array(a) for key, a in arrays.items()})})


def values(records):
    return {key: array.numpy() for (_, key), array in payloads.arrays_by_place(records).items()}


class Link:
    """`train` turns the arrays that the client has got into those of its reply."""

    def __init__(self, name):
        self.scheme, self.residuals, self.random = parse(name), {}, np.random.PCG64(0)

    def call(self, model, train):
        self.sent = content(**model)
        self.down = ModelCodec().compress(self.sent)
        received = ModelCodec().decompress(self.down)
        reply = content("another name", **train(values(received)))
        self.up, self.residuals = compress_update(
            reply, received, self.scheme, self.residuals, self.random
        )
        return values(decompress_update(self.up, self.sent, self.scheme))


def test_update_of_a_small_network_takes_five_times_fewer_bytes_in_4_bits():
    model = {"w1": normal(32, 784), "b1": normal(32), "w2": normal(10, 32), "b2": normal(10)}
    (link := Link("4bit")).call(model, lambda got: {key: a * 1.01 for key, a in got.items()})
    assert 2 * size_of(link.sent) > 5 * (size_of(link.down) + size_of(link.up))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rounding_on_the_way_down_never_reaches_the_servers_model(name, dtype):
    model = {"w": np.asfortranarray(normal(20, 31).astype(dtype) / 3)}

    def untrained(got):
        assert got["w"].dtype == dtype
        assert 0 < np.abs(got["w"] - model["w"]).max() < 0.01
        return got

    reply = Link(name).call(model, untrained)["w"]
    assert reply.dtype == dtype
    assert np.array_equal(reply, model["w"])


@pytest.mark.parametrize("name", SCHEMES)
def test_what_rounding_would_harm_travels_as_it_is(name):
    exact = {
        "indices": np.arange(5000),
        "running_var": np.exp(5 * normal(2048)),
        "small": normal(15, 17),
        "mask": np.triu(np.full((30, 30), -np.inf, "f")),
        "huge": np.full((30, 30), 1e300),
        "complex": normal(30, 30).astype("F"),
    }
    new = {"unlike the model": normal(30, 30), "w": normal(100, 99)}

    def train(got):
        assert all(np.array_equal(got[key], array) for key, array in exact.items())
        return {key: 2 * array.real for key, array in exact.items()} | new

    reply = Link(name).call(exact | {"w": normal(99, 100)}, train)
    assert all(np.array_equal(reply[key], array) for key, array in train(exact).items())


@pytest.mark.parametrize("name", SCHEMES)
def test_large_array_of_variances_does_not_turn_negative(name):
    link, model = Link(name), {"v": np.exp(3 * normal(20_000))}
    for _ in range(5):
        model = link.call(model, lambda got: {"v": 0.6 * got["v"]})
        assert model["v"].min() >= 0
    assert size_of(link.up) < size_of(link.sent) / 3


def test_reply_of_gradients_is_not_drowned_by_the_size_of_the_model():
    gradient = normal(30, 30, seed=1) / 1000
    reply = Link("4bit").call({"w": normal(30, 30)}, lambda _: {"w": gradient})
    assert np.linalg.norm(reply["w"] - gradient) < 0.25 * np.linalg.norm(gradient)


def test_error_feedback_delivers_all_of_an_update_in_the_end():
    link, first, step = Link("top5%"), normal(30, 30), normal(30, 30, seed=1) / 10
    model = link.call({"w": first}, lambda got: {"w": got["w"] + step})
    assert np.count_nonzero(model["w"] != first) == 45
    for _ in range(40):
        model = link.call(model, lambda got: got)
    np.testing.assert_allclose(model["w"], first + step, atol=1e-4)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_arrives_for_screening_to_find_and_stays_out_of_the_residuals(name, value):
    link, model = Link(name), {"a": normal(30, 30), "b": normal(30, 30)}
    link.call(model, lambda got: {key: 1.1 * array for key, array in got.items()})
    before = link.residuals

    def diverge(got):
        got["b"][3, 4] = value
        return {"a": got["a"] + 1e9, "b": got["b"]}

    np.testing.assert_equal(link.call(model, diverge)["b"][3, 4], value)
    assert link.residuals is before


def test_reply_cannot_multiply_its_size_by_repeating_an_array():
    link, received = Link("top0.1%"), content(w=normal(100, 100))
    link.call(values(received), lambda got: got)
    many = RecordDict({str(index): received["arrays"] for index in range(MAX_USES + 1)})
    honest, _ = compress_update(many, received, link.scheme, {}, link.random)
    assert len(decompress_update(honest, received, link.scheme)) == MAX_USES + 1
    bomb = RecordDict(dict.fromkeys(many, link.up["another name"]))
    with pytest.raises(PayloadError, match="one of more than 4"):
        decompress_update(bomb, received, link.scheme)


def _decoders():
    """For each kind of payload, a good one, and the function that decodes one in its place."""

    def decoder(good, decompress):
        (array,) = payloads.arrays_by_place(good).values()

        def decode(data):
            lying = Array(array.dtype, (10**9, 10**3), array.stype, data)
            return values(decompress(RecordDict({"arrays": ArrayRecord({"w": lying})})))

        return array.data, decode

    for link in map(Link, SCHEMES):
        link.call({"w": normal(9, 37)}, lambda got: {"w": 1.1 * got["w"]})
        yield decoder(link.up, lambda up, link=link: decompress_update(up, link.sent, link.scheme))
    yield decoder(link.down, ModelCodec().decompress)


DECODERS = list(_decoders())
EDITS = st.lists(
    st.tuples(st.integers(0, 40) | st.integers(0, 400), st.integers(0, 8), st.binary(max_size=8))
    | st.tuples(st.integers(0, 40), st.just(4), st.just(b"\xff\xff\xff\x7f"))
    | st.tuples(st.integers(0, 400), st.just(1), st.binary(min_size=1, max_size=1))
    | st.tuples(st.integers(0, 40), st.just(1000), st.just(b"")),
    min_size=1,
    max_size=3,
)


@settings(max_examples=500)
@given(st.sampled_from(DECODERS), EDITS)
def test_damage_is_noticed_and_a_forgery_gives_at_most_the_models_size(decoder, edits):
    good, decode = decoder
    data = bytearray(good)
    for start, length, new in edits:
        data[start : start + length] = new
    if data != good:
        with pytest.raises(PayloadError):
            decode(bytes(data))
    with suppress(PayloadError):
        forged = decode(payloads.payload_of(np.dtype("f"), bytes(data[5:])))["w"]
        assert forged.size <= max(9 * 37, len(data))
        assert np.isfinite(forged).all()


@pytest.mark.parametrize("shape", [(2**30,), (2**63, 2**63), (0, 2**40), (1,) * 200])
def test_nothing_is_allocated_for_a_shape_that_a_payload_claims(shape):
    body = struct.pack(f"<B{len(shape)}Q", len(shape), *shape) + bytes(5)
    tracemalloc.start()
    try:
        for _, decode in DECODERS:
            with pytest.raises(PayloadError):
                decode(payloads.payload_of(np.dtype("f"), body))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
