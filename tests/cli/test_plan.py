import json
import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import umbel
from tests.apps import run_umbel
from umbel.extras import require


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


def test_plan_prints_the_advice_and_says_that_the_rounds_are_a_worst_case():
    printed = run_umbel("plan", "--deadline", "1min", check=True).stdout
    for part in (
        "Use 7 devices: 9 min 44 s (584.7 s) for 1,004 rounds, and within 9 min 46 s in 95%",
        "Uploading updates",
        "The bottleneck is handing out the examples",
        "Within 5% of the best time: 5 to 11 devices.",
        "No count of devices meets the deadline",
        "worst case",
    ):
        assert part in printed


def test_plan_as_json_takes_units():
    flags = ["--channel", "jensen", "--snr", "-3dB", "--snr-down=20", "--update-size", "25kB"]
    plan = json.loads(run_umbel("plan", *flags, "--json", check=True).stdout)
    same = umbel.plan(channel="jensen", snr_up=-3, snr_down=20, update_size=2e5)
    assert (plan["best"]["devices"], plan["best"]["seconds"]) == (
        same.best.devices,
        same.best.seconds,
    )
    assert [point["devices"] for point in plan["curve"]] == list(range(1, 101))


def test_sweep_prints_a_row_for_each_value_on_any_terminal():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    printed = run_umbel(
        "plan", "--sweep", "bandwidth=1MHz,100MHz", "--channel=jensen", check=True
    ).stdout
    assert [line.split()[:2] for line in printed.splitlines()[1:3]] == [
        ["1MHz", "3"],
        ["100MHz", "16"],
    ]
    assert "##### best" in run_umbel("plan", check=True, env=environment).stdout


def test_figures_are_drawn_once_and_never_overwritten():
    run_umbel("plan", "--figures", "paper.html", check=True)
    page = Path("paper.html").read_text()
    assert all(f"<h2>Fig. {number}:" in page for number in (2, 3, 4, 5))
    assert "<script src" not in page
    assert "exists already" in run_umbel("plan", "--plot", "paper.html").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bandwidth", "-5MHz"], '--bandwidth is "-5MHz"; give a bandwidth above zero'),
        (["--target", "a>1"], "--target has no use without --app"),
        (["--app", "x", "--snr", "3"], "--snr has no use with --app"),
        (["--app", "x", "--fleet", "phones"], "--app needs --target"),
        (["--sweep", "snr"], "give --sweep from 1 to 1,000 values"),
    ],
)
def test_bad_flag_exits_2(arguments, message):
    finished = run_umbel("plan", *arguments)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert finished.stderr.startswith(f"error: {message}")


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


def test_third_label_is_shown_with_its_line_unless_one_is_picked():
    Path("d.csv").write_text("x,y\n1,fire\n2,calm\n3,Fire\n4,fire\n5,calm\n")
    with pytest.raises(umbel.InputError, match=r'3 different labels.*: "Fire" \(line 4\)'):
        umbel.train_cocoa("d.csv")
    assert umbel.train_cocoa("d.csv", positive="calm").positive == "calm"


def test_numeric_labels_sort_as_numbers():
    Path("d.csv").write_text("x,y\n1,10\n-1,9\n")
    training = umbel.train_cocoa("d.csv")
    assert (training.positive, training.weights[0] > 0) == ("10", True)
    with pytest.raises(umbel.InputError, match=r"--devices is 3, but d\.csv has only 2 examples"):
        umbel.train_cocoa("d.csv", 3)


def test_missing_extra_is_named_with_its_command():
    with pytest.raises(umbel.InputError, match=r'needs absent; .* pip install "\.\[plots\]"'):
        require("plots", "json", "absent")
