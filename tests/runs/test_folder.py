import json
import shutil
from pathlib import Path

import pytest

from umbel import InputError, RunError
from umbel.runs.folder import RunFolder, to_json


def claim(out, app="app", **options):
    with RunFolder.claim(out, app, **options) as (folder, _):
        return folder


def test_runs_that_start_together_get_folders_of_their_own(tmp_path):
    paths = {claim(None, "../my app").path for _ in range(3)}
    assert len(paths) == 3
    assert {path.parent for path in paths} == {tmp_path / "umbel-runs"}


@pytest.mark.parametrize("out", ["mine", "mine/thesis.txt"])
def test_users_files_are_never_overwritten(out):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("draft")
    with pytest.raises(InputError, match="exists already"):
        claim(Path(out))
    assert [(p.name, p.read_text()) for p in Path("mine").iterdir()] == [("thesis.txt", "draft")]


@pytest.mark.parametrize(
    ("manifest", "message"), [('{"format": 99}', "has format 99.*upgrade"), ("{", "is damaged")]
)
def test_folder_that_cannot_be_understood_is_refused(tmp_path, manifest, message):
    (tmp_path / "run.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        RunFolder.open(tmp_path)


def test_full_disk_is_named(tmp_path):
    (tmp_path / "events.jsonl").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"cannot write .*events\.jsonl: No space left"):
        RunFolder(tmp_path).add_event("end", {})


def test_json_is_strict():
    assert to_json({"loss": [float("nan"), float("inf"), 1.5]}) == '{"loss": [null, null, 1.5]}'


@pytest.fixture
def run():
    stored = Path(__file__).parents[1] / "simulation/stored/format-1/run"
    return RunFolder.open(shutil.copytree(stored, Path("run"), copy_function=shutil.copyfile))


@pytest.mark.parametrize("line", ["// a note", "[]", json.dumps({"event": "round", "round": "1"})])
def test_edited_events_are_refused_and_not_cut_off(run, line):
    file = run.path / "events.jsonl"
    file.write_text(edited := f"{line}\n{file.read_text()}")
    with pytest.raises(InputError, match=r"events\.jsonl, line 1: .*mend or delete"):
        run.rewind(2, is_trained=False)
    assert file.read_text() == edited
