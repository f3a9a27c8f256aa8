"""Resuming a run whose clients write files."""

import pytest

import umbel
from tests.scripts import run_script
from tests.simulation.resumes import assert_resumes, crash

MAIN = """
    def evaluate(number, arrays):
        if number == 3:
            crash_once("server")

    FedAvg(1.0, 0.0).start(grid, model(), 4, evaluate_fn=evaluate)
"""
# A client that is new in each round, as among very many, has not yet read its file.
COUNT = """
    file = Path({folder}, f"{{{name}}}.count")
    file.parent.mkdir(exist_ok=True)
    count = {load} + 1 if file.exists() else 1
    {save}
    weights = weights + count
"""
AS_TEXT = {"load": "int(file.read_text())", "save": "file.write_text(str(count))"}
WITH_TORCH = {"load": "torch.load(file)", "save": "torch.save(count, file)"}
BY_RENAMING = AS_TEXT | {
    "save": "(new := file.with_suffix('.new')).write_text(str(count)); new.replace(file)"
}


@pytest.mark.parametrize("way", [AS_TEXT, WITH_TORCH, BY_RENAMING], ids=["text", "torch", "rename"])
def test_resume_is_refused_and_leaves_the_files_if_clients_keep_state_there(make_app, way):
    train = COUNT.format(folder="'kept'", name="client", **way)
    app = make_app(top="import torch" if way is WITH_TORCH else "", train=train, main=MAIN)
    crash(app, 2)
    before = (app.path / "kept/0.count").read_bytes()
    with pytest.raises(umbel.InputError, match=r"keep state in files, such as .*kept/[01]\.count"):
        app.simulate(2, out="run", resume=True)
    assert (app.path / "kept/0.count").read_bytes() == before
    assert len(app.simulate(2, out="run", resume=True, force=True).rounds) == 4


def test_state_in_files_is_found_in_the_redo_if_no_client_had_read_its_own(make_app):
    app = make_app(train=COUNT.format(folder="'kept'", name="client, round", **AS_TEXT), main=MAIN)
    crash(app, 2)
    with pytest.raises(umbel.InputError, match="keep state in files"):
        app.simulate(2, out="run", resume=True)


def test_run_is_computed_again_if_its_clients_files_have_moved(make_app):
    train = COUNT.format(folder="FOLDER", name="client, round % 3", **AS_TEXT)
    app = make_app(top="FOLDER = os.urandom(8).hex()", train=train, main=MAIN)
    assert "may lack their earlier files" in assert_resumes(app, 2)


def test_logs_outputs_and_caches_do_not_keep_a_run_from_resuming(make_app):
    train = """
    import tempfile
    note("log", notes("log")[:1] == [0])
    Path(f"last {client}").write_text(str(round))
    if not (cache := Path(f"cache {client}")).exists():
        cache.write_text("1")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "part").write_text(cache.read_text() + Path(f"last {client}").read_text())
    """
    assert assert_resumes(make_app(train=train, main=MAIN), 2) == "resuming after round 2\n"


def test_finished_simulation_with_state_in_files_does_not_hold_up_the_rest_of_a_script(make_script):
    app = make_script("""
    def count(file):
        file.write_text(str(int(file.read_text()) + 1 if file.exists() else 1))
        return 1

    simulate(lambda cid: Site(lambda: count(NOTES / cid)))
    simulate(strategy=Strategy(crash_in=2))
    """)
    with pytest.raises(umbel.RunError, match="SIGKILL"):
        run_script(app, out="run")
    assert [len(result.rounds) for result in run_script(app, out="run", resume=True)] == [3, 3]
    assert (app.path / "notes/0").read_text() == "3"
