"""Does what the two tutorials say, with the commands that are on their pages."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import umbel
from tests.apps import command, events


def steps_of(name):
    page = (Path(__file__).parents[1] / "docs" / name).read_text(encoding="utf-8")
    return re.findall(r"^## \d\. .*?(?=^## )", page, re.MULTILINE | re.DOTALL)


def run_step(step):
    """Run a step's commands. They must print each line that the page shows, figures aside."""
    (commands,) = re.findall(r"```sh\n(.*?)```", step, re.DOTALL)
    # A shell would start a fresh interpreter for `umbel`, so it gets only the other commands.
    pieces = re.split(r"^umbel (.*)\n", commands.replace("\\\n", ""), flags=re.MULTILINE)
    printed = ""
    for index, piece in enumerate(pieces):
        line = command(*shlex.split(piece, comments=True)) if index % 2 else ["sh", "-ec", piece]
        done = subprocess.run(
            line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        )
        assert done.returncode == 0, done.stdout
        printed += done.stdout
    assert not re.search("warning|Traceback|not known well", printed), printed
    for shown in re.findall(r"```text\n(.*?)```", step, re.DOTALL):
        assert outline(shown) <= outline(printed), printed
    return printed


def outline(text):
    figures = r"\b[0-9a-f]{16}\b|\d[\d.,]*(e-\d+)?( ?(ms|s|kB|MB|GB)\b)?|\N{FULL BLOCK}|#"
    # Which run wins the race rests on the clock.
    lines = (line for line in text.splitlines() if "wall time" not in line and line != "...")
    return {" ".join(re.sub(figures, "", line).split()) for line in lines}


def weights_in(printed):
    return re.search(r"SHA-256 (\w+)", printed)[1]


def rounds_to(accuracy, cluster):
    rounds = events(f"{cluster}/lab/runs/default", "round")
    return next(r["round"] for r in rounds if r["metrics"]["server"]["accuracy"] >= accuracy)


def test_tutorial_ends_with_a_table():
    _, extended, _, more_seeds, _ = map(run_step, steps_of("tutorial.md"))
    assert "resuming after round 10" in extended
    assert "the folder has 12 already" in more_seeds
    assert Path("table.tex").read_text().count("5 of 5") == 4
    assert Path("speed/report.html").exists()


def test_cluster_tutorial_closes_the_loop(etcd):
    steps = steps_of("cluster-tutorial.md")
    _, first, _, simulated, plan, _, report = map(run_step, steps)

    written, measured = umbel.describe_fleet("sites.csv"), umbel.describe_fleet("fleet.toml")
    assert measured.nodes == written.nodes
    for delays, round_trips in zip(written.latency_ms, measured.latency_ms, strict=True):
        assert all(ms >= delay for delay, ms in zip(delays, round_trips, strict=True))
    fleet = tomllib.loads(Path("fleet.toml").read_text())
    assert all({"compute", "overhead"} <= set(device) for device in fleet["device"])
    assert measured.server_seconds > 0
    assert measured.commit_seconds >= 2 * 0.02  # the blobs and the store's write, each to `office`

    assert weights_in(simulated) == weights_in(first)
    advice = re.search(r"give the strategy fraction_train=(\d\.\d+)", plan)[1]
    assert f"fraction-train={advice}'" in steps[5]
    target, planned = re.search(r">= (\S+) in about .*, and (\d+) rounds", plan).groups()
    assert rounds_to(float(target), "second") == int(planned) < rounds_to(float(target), "first")
    assert re.search(r"reached .* first: after .* of wall time", report)
    assert "second/lab" in Path("report.html").read_text(encoding="utf-8")
