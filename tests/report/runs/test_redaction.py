import umbel
from tests.report.folders import failure, round_, write_run
from umbel.runs.folder import RunFolder

TOKEN, PASSWORD = "hf_Zq81xxKd72", "pW9z"


def run_with(name, token):
    config = {"hf-token": token, "store": f"https://ann:{PASSWORD}@db", "max-tokens": 87654321}
    told = f"refused {token} at {config['store']}"
    events = [
        failure(1, 0, reason=told, traceback=f"Traceback\n{told}"),
        {"event": "notice", "round": 1, "text": told},
        round_(1),
        {"event": "end", "status": "failed", "error": told},
    ]
    folder = RunFolder(write_run(name, events))
    app = {"name": "trial", "run_config": config}
    folder.write_manifest({"app": app, "settings": {"clients": 4}})
    return folder.path


def test_secrets_of_the_run_config_are_in_no_part_of_a_report():
    report = umbel.write_report(run_with("run", TOKEN))
    told = report.page.read_text(encoding="utf-8") + str(report.findings)
    assert TOKEN not in told
    assert f":{PASSWORD}@" not in told
    assert "refused (hidden 1) at https://ann:(hidden 2)@db" in told
    assert "87654321" in told


def test_comparison_tells_that_hidden_settings_differ():
    report = umbel.write_report([run_with("a", TOKEN), run_with("b", TOKEN[::-1])])
    assert "The settings differ in run config: hf-token." in report.findings
    assert TOKEN[::-1] not in report.page.read_text(encoding="utf-8")
