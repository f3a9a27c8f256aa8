import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.apps import run_umbel


@pytest.fixture
def rooms():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    y = np.where(x @ [2, -1] + rng.normal(size=200) > 0, "taken", "free")
    rows = (
        f"{n};{label};{a};{b}".replace(".", ",")
        for n, ((a, b), label) in enumerate(zip(x, y, strict=True))
    )
    Path("rooms.csv").write_text("\n".join(["id;state;light;\x1b[red]air", *rows]))
    return x, y


def test_cocoa_gives_scikit_learns_weights_with_the_last_label_positive(rooms):
    flags = ["--label", "state", "--regularization", 0.1, "--devices", 3, "--gap", 1e-12]
    finished = run_umbel("cocoa", "rooms.csv", *flags, "--json", check=True)
    result = json.loads(finished.stdout)
    reference = LogisticRegression(C=1 / 20, fit_intercept=False, tol=1e-10).fit(*rooms)
    assert result["weights"] == pytest.approx(reference.coef_[0], abs=1e-5)
    assert (result["positive"], result["wireless"]["rounds"]) == ("taken", result["rounds"])
    assert 'left out column "id"' in finished.stderr


def test_cocoa_that_runs_out_of_rounds_prints_what_it_has_and_exits_1(rooms):
    finished = run_umbel("cocoa", "rooms.csv", "--label", "state", "--max-rounds", 1)
    assert finished.returncode == 1
    assert "Stopped after 1 round" in finished.stdout
    assert r"\x1b[red]air" in finished.stdout
    assert "raise --max-rounds" in finished.stderr


def test_plan_from_data_says_when_one_device_is_best(rooms):
    printed = run_umbel("plan", "--data", "rooms.csv", "--label", "state", check=True).stdout
    assert "One device is best" in printed
    assert "worst case" not in printed
