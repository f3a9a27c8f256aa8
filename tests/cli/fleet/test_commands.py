import json
from pathlib import Path

from typer.testing import CliRunner

from umbel.cli.main import app


def fleet(*arguments):
    return CliRunner().invoke(app, ["fleet", *arguments], catch_exceptions=False)


def test_show_prints_the_table_and_the_best_aggregator():
    shown = fleet("show", "four-pis").stdout
    assert ["N2", "229", "43", "51", "108"] in [line.split() for line in shown.splitlines()]
    assert "Best aggregator: N2" in shown


def test_json_has_null_for_a_gap_and_the_guessed_unit_goes_to_standard_error():
    Path("rtt").write_text("0 0.1 0\n0.1 0 0.02\n0.3 0.02 0\n")
    finished = fleet("show", "rtt", "--json")
    shown = json.loads(finished.stdout)
    assert shown["nodes"] == ["node-0", "node-1", "node-2"]
    assert shown["latency_ms"] == [[0, 100, None], [100, 0, 20], [300, 20, 0]]
    assert shown["best_aggregator"] == "node-1"
    assert "names no unit" in finished.stderr
    as_ms = fleet("show", "rtt", "--json", "--unit", "ms")
    assert (json.loads(as_ms.stdout)["latency_ms"][0][1], as_ms.stderr) == (0.1, "")


def test_names_stay_text():
    Path("rtt.csv").write_text(",[red]a,\x1b[2Jb\n[red]a,0,5\n\x1b[2Jb,5,0\n")
    shown = fleet("show", "rtt.csv").stdout
    assert "[red]a" in shown
    assert "\x1b" not in shown


def test_import_writes_a_new_file_and_overwrites_none():
    Path("ping.txt").write_text("PING b (192.0.2.2): 56 data bytes\n64 bytes: seq=0 time=7 ms\n")
    command = "import", "a=ping.txt", "--out", "fleet.toml"
    assert fleet(*command).exit_code == 0
    shown = json.loads(fleet("show", "fleet.toml", "--json").stdout)
    assert (shown["nodes"], shown["latency_ms"]) == (["a", "b"], [[0, 7], [7, 0]])
    again = fleet(*command)
    assert again.exit_code == 2
    assert "exists already" in again.stderr


def test_preset_can_be_saved_to_start_from():
    assert "four-pis" in fleet("presets").stdout
    Path("mine.toml").write_text(fleet("presets", "phones").stdout)
    assert "27 Mbit/s" in fleet("show", "mine.toml").stdout
