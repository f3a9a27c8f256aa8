import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from umbel.planning.completion.shares import optimal_shares


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_shares_solve_the_linear_programme(seed, size):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["radio", "wired", "server"], size, p=[0.45, 0.45, 0.1])
    is_radio, is_wired = kinds == "radio", kinds == "wired"
    computing = rng.lognormal(0, 1.5, size)
    receiving = rng.lognormal(0, 1.5, size) * (is_radio | is_wired * (rng.random(size) < 0.8))
    serving = rng.choice([0, rng.lognormal()])
    hands = np.vstack([np.diag(receiving), receiving * is_radio, serving * is_wired])
    limits = [[*row, -1, 0] for row in hands] + [[*row, 0, -1] for row in np.diag(computing)]
    best = linprog([0] * size + [1, 1], limits, np.zeros(len(limits)), [[1] * size + [0, 0]], [1])
    shares = optimal_shares(computing, receiving, is_radio, is_wired, serving)
    assert shares.sum() == pytest.approx(1)
    assert (hands @ shares).max() + (computing * shares).max() == pytest.approx(best.fun)
