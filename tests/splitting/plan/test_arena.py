from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from umbel.splitting.plan.arena import Lifetime, allocate

SIZES = st.integers(1, 50)


@given(st.lists(st.tuples(SIZES, st.integers(0, 9), st.integers(0, 4))))
def test_buffers_that_are_alive_together_never_overlap(drawn):
    buffers = [Lifetime(size, start, start + length) for size, start, length in drawn]
    offsets, total = allocate(buffers)
    placed = list(zip(offsets, buffers, strict=True))
    assert all(0 <= offset <= total - buffer.size for offset, buffer in placed)
    for (first, a), (second, b) in combinations(placed, 2):
        if a.start <= b.stop and b.start <= a.stop:
            assert first + a.size <= second or second + b.size <= first


@given(st.lists(SIZES, min_size=2))
def test_a_chain_of_layers_needs_only_its_largest_pair(sizes):
    buffers = [Lifetime(size, 2 * number, 2 * number + 2) for number, size in enumerate(sizes)]
    assert allocate(buffers)[1] == max(map(sum, pairwise(sizes)))
