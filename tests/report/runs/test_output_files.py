from pathlib import Path

import pytest

import umbel
from tests.report.folders import DONE, STORED_CLUSTER, round_, write_run


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "no run to report"),
        ("absent", {}, "there is no folder absent"),
        ("mine.csv", {}, "mine.csv is a file"),
        ("all", {}, "give one or more of all/run"),
        (STORED_CLUSTER, {}, "give one or more of .*/a$"),
        ("all/run", {"out": "mine.html"}, "mine.html exists already, and is not a report"),
        ("all/run", {"out": "all/run/run.json"}, "ends in .html"),
        ("all/run", {"csv": "mine.csv"}, "mine.csv exists already"),
        ("all/run", {"csv": "absent/new.csv"}, "there is no folder absent"),
    ],
)
def test_refused_report_changes_no_file(runs, options, message):
    write_run("all/run", [round_(1), DONE])
    for name in ("mine.html", "mine.csv"):
        Path(name).write_text("my own work")
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    with pytest.raises(umbel.InputError, match=message):
        umbel.write_report(runs, **options)
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before
