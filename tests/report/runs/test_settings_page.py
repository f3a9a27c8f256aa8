import json
from pathlib import Path

import pytest

import umbel
from tests.apps import App, run_umbel
from tests.report.folders import DONE, read_csv, scores
from tests.report.folders import write_run as write_any_run

INITIAL = {"initial_metrics": {"accuracy": 0.1}}


def write_run(folder, seed, values, seconds=2, /, sources=None, **config):
    rounds = [
        line | INITIAL if line["round"] == 1 else line
        for line in scores("accuracy", values, seconds)
    ]
    folder = write_any_run(folder, [*rounds, DONE])
    manifest = json.loads((folder / "run.json").read_text())
    manifest["settings"]["seed"] = seed
    manifest["app"] |= {"run_config": config, "sources": sources or {}}
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture
def runs():
    slow = [write_run(f"slow{s}", s, [0.2, 0.5 + s / 10], lr=-0.1, rounds=2) for s in range(3)]
    quick = [write_run(f"quick{s}", s, [0.6, 0.9], 1 + s / 10, lr=1, rounds=2) for s in range(3)]
    return slow + quick


def test_runs_that_differ_only_by_seed_have_a_mean_and_no_winner():
    runs = [write_run("lucky", 0, [0.9]), write_run("unlucky", 1, [0.7])]
    assert umbel.write_report(runs).findings == (
        "The last server accuracy is 0.8000 ± 0.1414, over 2 seeds.",
    )


def test_apps_own_seed_is_a_seed_but_a_repeat_or_other_code_is_no_further_sample():
    runs = [write_run(f"own{n}", 0, [0.5]) for n in range(2)]
    assert [each.runs for each in umbel.write_report(runs).summary] == [1, 1]
    runs = [write_run(f"code{n}", n, [0.5], sources={"a.py": str(n)}) for n in range(2)]
    assert [each.runs for each in umbel.write_report(runs).summary] == [1, 1]
    runs = [write_run(f"seed{n}", 0, [0.5], seed=n) for n in range(2)]
    assert [each.runs for each in umbel.write_report(runs).summary] == [2]


def test_table_is_exported_in_three_formats(runs):
    tables = [f"--table=table.{suffix}" for suffix in ("csv", "md", "tex")]
    output = run_umbel("report", *runs, "--target=accuracy>=0.6", *tables).stdout
    assert "0.6000 ± 0.1000" in output
    assert "Some runs ended short of the target: 1 of 3 with lr=-0.1." in output
    slow, quick = read_csv("table.csv")
    assert (slow["lr"], slow["reached"], quick["reached"]) == ("-0.1", "2", "3")
    assert float(slow["server.accuracy.std"]) == pytest.approx(0.1)
    assert float(quick["seconds_to_target.mean"]) == pytest.approx(1.1)
    row = "| 1 | 3 | 0.9000 ± 0.0000 | 3 of 3 | 1.0 ± 0.0 | 1.10 ± 0.10 s |"
    assert row in Path("table.md").read_text("utf-8")
    assert r"1 & 3 & 0.9000 $\pm$ 0.0000 & 3 of 3 &" in Path("table.tex").read_text("ascii")


def test_text_stays_text_in_each_table():
    texts = ["=1+1", r"[a]\input{x}_50% & $", "a|b\n<i>*c*"]
    runs = [write_run(f"run{n}", 0, [0.5], name=text) for n, text in enumerate(texts)]
    umbel.write_report(runs, table=["t.csv", "t.md", "t.tex"])
    assert [row["name"] for row in read_csv("t.csv")] == ["'=1+1", *texts[1:]]
    assert r"| a\|b \<i\>\*c\* | 1 |" in Path("t.md").read_text("utf-8")
    assert r"{[}a{]}\textbackslash{}input\{x\}\_50\% \& \$ & 1 &" in Path("t.tex").read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"table": "mine.md"}, "exists already"),
        ({"table": "t.xlsx"}, r"ends in \.csv or \.md or \.tex"),
        ({"table": "t.csv", "csv": "t.csv"}, "a file of its own"),
        ({"target": "acuracy>=1"}, 'did you mean "accuracy"'),
    ],
)
def test_bad_request_writes_nothing(runs, options, expected):
    Path("mine.md").write_text("notes")
    with pytest.raises(umbel.InputError, match=expected):
        umbel.write_report(runs, **options)
    assert [path.name for path in Path().glob("*.*")] == ["mine.md"]


def test_csv_has_the_seed_the_settings_and_round_0(runs):
    umbel.write_report(runs, csv="rounds.csv")
    keys = ("round", "elapsed_seconds", "seed", "lr", "rounds", "server.accuracy")
    rows = [[row[key] for key in keys] for row in read_csv("rounds.csv")]
    assert rows[3:5] == [["0", "0", "1", "-0.1", "2", "0.1"], ["1", "2.0", "1", "-0.1", "2", "0.2"]]


def test_page_draws_each_settings_mean_in_a_band(runs, visit):
    page = visit(umbel.write_report(runs).page)
    charts = page.locator("section:has(> h2:text('Curves')) .drawing")
    by_round, by_time = charts.evaluate_all("all => all.map(chart => chart.data)")
    band, _, line, _ = by_round
    assert (line["name"], line["x"]) == ("lr=-0.1", [0, 1, 2])
    assert line["y"] == pytest.approx([0.1, 0.2, 0.6])
    assert band["y"] == pytest.approx([0.1, 0.2, 0.7, 0.5, 0.2, 0.1])
    assert by_time[3]["x"][-1] == 2  # where the first of its runs ends
    assert charts.first.locator(".js-fill").count() == 2


def test_sweeps_report_hides_a_varied_secret(visit, tmp_path):
    app = App(tmp_path / "app", main="pass")
    with (app.path / "pyproject.toml").open("a") as file:
        file.write('api-key = ""\nname = ""\n')
    vary = {"api-key": ["hunter2"], "name": ["<img src=x onerror=alert(1)>"]}
    report = umbel.write_report(
        umbel.sweep(app.path, 1, vary=vary).folder, csv="r.csv", table="t.md"
    )
    assert "<img src=x" in visit(report.page).inner_text("main")
    assert not any("hunter2" in file.read_text("utf-8") for file in (report.page, *report.tables))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("{", "is damaged"),
        ('{"format": 2}', "format"),
        ('{"format": 1, "base": {}, "runs": []}', "runs of"),
        (
            '{"format": 1, "base": {}, '
            '"runs": [{"settings": {}, "seed": 0, "folder": "../seed-0"}]}',
            "runs.0.folder of",
        ),
    ],
)
def test_damaged_record_of_a_sweep_is_refused(record, expected):
    Path("sweep.json").write_text(record)
    with pytest.raises(umbel.InputError, match=expected):
        umbel.write_report(".")
