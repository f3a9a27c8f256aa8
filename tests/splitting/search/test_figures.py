import numpy as np
import pytest

from tests.splitting.cases import REFERENCE
from umbel.splitting.search.api import split_figures


def test_the_figures_match_section_4_and_show_the_trend_of_fig_5():
    figures = split_figures()
    for form in ("printed", "smooth"):
        for found, case in zip(getattr(figures, form), REFERENCE["section4"], strict=True):
            assert (found.depth, found.lower) == (case["l"], case["d"])
            wanted = [case[form][key] for key in ("u", "rx", "tx", "memory")]
            assert [found.upper, found.rx, found.tx, found.memory] == pytest.approx(wanted)
    assert np.corrcoef(np.transpose(figures.visited))[0, 1] < -0.5
