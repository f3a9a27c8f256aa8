import json
import shutil
from pathlib import Path

import pytest

import umbel
from tests.apps import events
from tests.report.folders import DONE, STORED, STORED_CLUSTER, call, read_csv, round_, write_run
from umbel.report.runs.readers.folders import read_runs
from umbel.report.runs.sections.lanes import lay_out_lanes
from umbel.runs.folder import RunFolder


def test_stored_runs_of_format_1_are_reported():
    folders = [STORED / "format-1" / "run", STORED_CLUSTER / "a"]
    report = umbel.write_report(folders, csv="all.csv")
    assert [(run.name, run.state, run.rounds) for run in report.runs] == [
        ("run", "failed", 2),
        ("a", "unfinished", 2),
    ]
    assert [row["participants"] for row in read_csv("all.csv")] == ["3", "3", "1", "1"]
    assert read_csv("all.csv")[1]["train.loss"] == "1.7126699074171357"


def test_node_tells_of_moves_links_and_missed_rounds_without_its_key():
    node = shutil.copytree(STORED_CLUSTER / "a", Path("a"), ignore=lambda *_: ["node.key"])
    home = RunFolder(node / "runs" / "default")
    home.add_event("term", {"node": "b", "reason": "b takes over from a", "at": 1798226800})
    home.add_event("round", round_(5, aggregator="b", at=1798226807.142))
    status = json.loads((home.path / "status.json").read_text())
    (home.path / "status.json").write_text(json.dumps(status | {"round": 5}))
    report = umbel.write_report(home.path, csv="a.csv")
    assert report.page == home.path.absolute() / "report.html"
    assert "The aggregator moved from a to b in round 3: b takes over from a." in report.findings
    assert "did not hear of 2 of 5 rounds" in report.findings[1]
    first, *_, last = read_csv("a.csv")
    assert float(first["elapsed_seconds"]) == pytest.approx(float(first["wall_seconds"]), abs=1e-5)
    assert float(last["elapsed_seconds"]) == pytest.approx(9.97, abs=0.001)


def test_run_is_reported_while_it_goes_on_and_after_it_is_resumed(make_app):
    app = make_app(
        main="""
        class Crashing(FedAvg):
            def configure_train(self, round, *arguments):
                if round == 3:
                    wait_until(lambda: notes("reported"))
                    crash_once("crash")
                return super().configure_train(round, *arguments)
        Crashing(fraction_evaluate=0.0).start(grid, model(), 4)
        """
    )
    seen = []

    class Reporter(umbel.Observer):
        def round_ended(self, finished):
            if finished.round == 2:
                seen.extend(umbel.write_report("run", csv="run.csv").runs)
                app.note("reported")

    options = {"fleet": "four-pis", "example_time": "1ms", "out": "run"}
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        umbel.simulate(app.path, observer=Reporter(), **options)
    app.simulate(resume=True, **options)
    seen.extend(umbel.write_report("run", csv="run.csv").runs)
    assert [(run.state, run.rounds) for run in seen] == [("running", 2), ("done", 4)]
    assert [row["aggregator"] for row in read_csv("run.csv")] == ["N1", "N2", "N2", "N2"]
    assert [event["round"] for event in events("run", "latency")] == [1, 2]
    starts = lay_out_lanes(read_runs([Path("run")])[0]).starts
    assert len(starts) == 16
    assert starts[:8].max() < starts[8:].min()


def test_killed_run_loses_only_its_torn_line_and_damage_is_told():
    run = write_run(
        "run", [round_(1), {"event": "later"}, round_(2, [-1]), round_(3)], [call(0, 0)]
    )
    for name in ("events.jsonl", "profiles.jsonl"):
        text = (run / name).read_text().replace("\n", "\r\n\r\n")
        (run / name).write_text(text + '{"event": "rou', encoding="utf-8-sig")
    report = umbel.write_report(run)
    assert report.runs[0].rounds == 2
    assert [text for text in report.findings if "killed" in text or "damaged" in text] == [
        "The run was killed, after 3 rounds.",
        '1 damaged line of events.jsonl had to be left out (line 5: "clients.0": input should be '
        "greater than or equal to 0).",
    ]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", "", "has not begun|is damaged"),
        ("run.json", '{"format": 2}', "upgrade Umbel"),
        ("run.json", '{"format": 1, "app": 3}', 'run.json is damaged: its "app"'),
        ("events.jsonl", "round,loss\n", "events.jsonl, line 1: this is not JSON"),
        ("events.jsonl", "{}\r{}", "events.jsonl, line 1: .* a JSON object a line"),
        ("profiles.jsonl", "{}\n", 'profiles.jsonl, line 1: "round": field required'),
    ],
)
def test_unreadable_file_is_named(file, content, message):
    (write_run("run", [DONE]) / file).write_text(content)
    with pytest.raises(umbel.InputError, match=message):
        umbel.write_report("run")
