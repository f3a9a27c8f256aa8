from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_ind

import umbel
from umbel.simulation.sweeps.findings import findings_on
from umbel.simulation.sweeps.summary import are_apart, spread_of
from umbel.simulation.sweeps.table import format_spread


def findings(**values):
    runs = [
        umbel.SweepRun(
            settings={"a": name},
            seed=seed,
            folder=Path(),
            state="diverged" if value is None else "done",
            metrics={"server.loss": value},
        )
        for name, each in values.items()
        for seed, value in enumerate(each)
    ]
    return [text for text, _ in findings_on(runs, None, stops_at_target=False)]


def test_win_needs_bands_that_are_apart_and_a_t_test():
    rng, wins = np.random.default_rng(0), 0
    for _ in range(300):
        one, other = (rng.normal(mean, 1, rng.integers(2, 9)) for mean in (0, 2.5))
        is_clear = abs(one.mean() - other.mean()) > one.std(ddof=1) + other.std(ddof=1)
        expected = is_clear and ttest_ind(one, other, equal_var=False).pvalue < 0.05
        assert are_apart(spread_of(one), spread_of(other)) == expected
        wins += expected
    assert 50 < wins < 250


def test_clear_difference_is_a_win():
    assert findings(x=[5, 6, 7], y=[1, 2, 3]) == [
        "a=y (2.000 ± 1.000) has the best last server loss, clear of the spread. "
        "Next is a=x (6.000 ± 1.000)."
    ]


def test_leader_must_be_clear_of_every_other_setting():
    (text,) = findings(x=[1, 1.1, 1.2], y=[2, 2.1, 2.2], wide=[0, 3, 6])
    assert text.startswith("No setting clearly has the best last server loss")
    assert "from a=wide" in text


def test_one_seed_wins_nothing():
    assert findings(x=[1], y=[100])[0].startswith("With one seed, the spread is not known")


def test_mean_of_the_runs_that_survived_wins_nothing():
    ranking, warning = findings(risky=[1, 1.1, None], safe=[5, 5.1, 5.2])
    assert ranking.startswith("No setting clearly has")
    assert "a=risky (1.050 ± 0.071, from 2 of 3 runs)" in ranking
    assert warning == "1 run diverged: 1 of 3 with a=risky. No mean includes them."


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.85], "0.8500"),
        ([0, 0], "0.000 ± 0.000"),
        ([2.2491, 2.2493], "2.2492 ± 0.0001"),
        ([12000, 13000], "12500 ± 707"),
        ([1e-7, 3e-7], "2.000e-07 ± 1.4e-07"),
        ([1.7e308, -1.7e308], "0.000e+00 ± 1.8e+308"),
    ],
)
def test_spread_is_written_to_the_digits_that_matter(values, expected):
    assert format_spread(spread_of(values)) == expected
