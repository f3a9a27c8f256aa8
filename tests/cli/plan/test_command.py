import json
import os
from pathlib import Path

import pytest

import umbel
from tests.apps import run_umbel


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
