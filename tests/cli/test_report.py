import json

from tests.apps import run_umbel
from tests.report.folders import DONE, failure, round_, write_run


def test_command_prints_text_as_text_or_one_json_object():
    write_run("run", [round_(1), failure(1, 0, reason="\x1b[2J[bold]x\n- forged"), DONE])
    lines = run_umbel("report", "run", check=True).stdout.splitlines()
    assert lines[-1].endswith(r"In round 1: \x1b[2J[bold]x - forged")
    printed = json.loads(run_umbel("report", "run", "--json", "--csv", "m.csv", check=True).stdout)
    assert (printed["page"], printed["csv"]) == ("run/report.html", "m.csv")
    assert len(printed["findings"]) == len(lines)
    refused = run_umbel("report", "absent")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
