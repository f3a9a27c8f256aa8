import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import umbel
from tests.apps import run_umbel
from tests.cocoa.tables import save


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
    flags += ["--no-intercept", "--no-scale"]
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


def test_advised_command_takes_the_advised_time_on_raw_readings():
    rng = np.random.default_rng(0)
    is_taken = rng.random(300) < 0.3
    heat, light = rng.normal([21, 10], [1, 15], (300, 2)).T + np.outer([1, 35], is_taken)
    columns = {"it's": heat, "state": is_taken.astype(int), "heat": heat, "light": light}
    Path("radio.toml").write_text("bandwidth = '300kHz'\nmax_devices = 12")
    plan = umbel.plan(
        "radio.toml",
        data=save("-my rooms.csv", columns),
        label="state",
        drop=["it's"],
        scale=False,
        intercept=False,
        skip_broken_rows=False,
        compute_cost="1ms",
        snr="-3dB",
        seed=4,
    )
    _, *arguments = shlex.split(plan.command)
    wireless = json.loads(run_umbel(*arguments, "--json", check=True).stdout)["wireless"]
    assert wireless["devices"] == plan.best.devices > 1
    assert wireless["seconds"] == pytest.approx(plan.trial.seconds)
    assert wireless["seconds"] == pytest.approx(plan.best.seconds, rel=0.25)


def test_model_of_three_classes_is_shown_saved_and_applied():
    Path("d.svm").write_text("=1+1 0:1\n-1 1:1\nb 2:1\n" * 5)
    printed = run_umbel("cocoa", "d.svm", "--out", "model.json", check=True).stdout
    assert "the accuracy is 100.0%. Always giving the commonest class has 33.3%" in printed
    table = [line.split() for line in printed.splitlines()[4:8]]
    assert [table[0], [row[0] for row in table[1:]]] == [["Feature", "-1", "=1+1", "b"], [*"012"]]
    rows = run_umbel("predict", "model.json", "d.svm", check=True).stdout.splitlines()
    assert [row.rpartition(",")[0] for row in rows[:3]] == ["line,prediction", "1,'=1+1", "2,-1"]
