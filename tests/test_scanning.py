import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import scanning


@given(st.text("a \n", max_size=200))
def test_lines_keep_their_numbers_across_blocks(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_BLOCK_CHARACTERS", 5)
        found = list(scanning.nonblank_lines(text))
    assert found == [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
